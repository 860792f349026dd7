"""What the transports have in common, and the stand-in for a job that cannot be reached."""

import copy
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from syncnorm.comm.channel import Channel, Stop
from syncnorm.comm.device import DeviceChannel
from syncnorm.comm.errors import RUN_ALONE, JobError

HARMLESS_FORWARDS = 100  # of one layer; shape inference and FLOP counts take a few


class Job:
    """Ranks that can reach each other."""

    transport = "none"
    on_device: str | None = None
    link: Callable[..., Any]  # from a channel's key, members and device, makes its `link`
    node: tuple[int, ...]  # the ranks on this machine

    def __init__(self, rank: int, ranks: Sequence[int]) -> None:
        self.rank, self.ranks = rank, tuple(ranks)
        self.channels: dict[str, Channel] = {}  # by a key that is the same on every member
        self.groups: dict[tuple[int, ...], Any] = {}  # one for each set of ranks, however it was spelt

    def adds_on(self, device: torch.device) -> bool:
        """Whether sums stay on `device`, as opposed to passing through the host."""
        return device.type == self.on_device

    def channel(self, members: tuple[int, ...], place: str, device: torch.device | None = None) -> Any:
        """The channel on `device`, or else on the host. Its first use is collective over `members`."""
        key = hashlib.blake2b(repr((members, device is None)).encode(), digest_size=8).hexdigest()
        if key not in self.channels:
            channel = DeviceChannel(members, self.rank, device) if device else Channel(members, self.rank)
            channel.waiting, self.channels[key] = Stop(place), channel
            channel.failure = JobError("This group is unusable: connecting it was cut short.")
            try:
                channel.link, channel.failure = self.link(key, members, device), None
            finally:
                channel.waiting = None
        if failure := self.channels[key].failure:
            raise copy.copy(failure)
        return self.channels[key]


class UnreachableJob(Job):
    """A few forwards alone do no harm, and use this process's own statistics. Training is an error."""

    def __init__(self, reason: str) -> None:
        super().__init__(0, [0])
        self._reason = reason

    def link(self, key: str, members: tuple[int, ...], device: None) -> Any:
        def add(local: np.ndarray, total: np.ndarray, calls: itertools.count) -> None:
            stop = self.channels[key].waiting
            if stop and ("forward" not in stop.identity[0] or next(calls) > HARMLESS_FORWARDS):
                raise JobError(f"Training cannot synchronize, in {stop.place}. {self._reason} {RUN_ALONE}")
            total[:] = local

        return lambda local, total: functools.partial(add, local, total, itertools.count(1))
