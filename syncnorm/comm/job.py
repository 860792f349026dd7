"""What the transports have in common, and the stand-in for a job that cannot be reached."""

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

    def __init__(self, rank: int, ranks: Sequence[int]) -> None:
        self.rank, self.ranks = rank, tuple(ranks)
        self.channels: dict[str, Channel] = {}  # by a key that is the same on every member
        self.groups: dict[tuple[int, ...], Any] = {}  # one for each set of ranks, however it was spelt

    def channel(self, members: tuple[int, ...], place: str, device: torch.device | None = None) -> Any:
        """The channel on `device`, or else on the host. Its first use is collective over `members`."""
        key = hashlib.blake2b(repr((members, device is None)).encode(), digest_size=8).hexdigest()
        if key not in self.channels:
            channel = DeviceChannel(members, self.rank, device) if device else Channel(members, self.rank)
            channel.waiting, self.channels[key] = Stop(place), channel
            try:
                channel.link = self.link(key, members, device)
            except BaseException as error:
                channel.failure = JobError(
                    f"This group is unusable: connecting it was cut short by {error!r}."
                )
                raise
            finally:
                channel.waiting = None
        if failure := self.channels[key].failure:
            raise type(failure)(*failure.args)
        return self.channels[key]

    def adds_on(self, device: torch.device) -> bool:
        """Whether sums stay on `device`, as opposed to passing through the host."""
        return False

    def link(self, key: str, members: tuple[int, ...], device: torch.device | None) -> Any:
        """A `HostLink`, or for a `device` a `DeviceLink`."""
        raise NotImplementedError

    def node(self) -> tuple[int, ...]:
        """The ranks on this machine. May be collective over the job."""
        return self.ranks


class UnreachableJob(Job):
    """A few forwards alone do no harm, and use this process's own statistics. Training is an error."""

    def __init__(self, reason: str) -> None:
        super().__init__(0, [0])
        self._reason = reason

    def link(self, key: str, members: tuple[int, ...], device: torch.device | None) -> Any:
        def bind(local: np.ndarray, total: np.ndarray) -> Callable[[], None]:
            calls = itertools.count(1)

            def copy() -> None:
                stop = self.channels[key].waiting
                if stop and ("forward" not in stop.identity[0] or next(calls) > HARMLESS_FORWARDS):
                    raise JobError(
                        f"Training cannot synchronize, in {stop.place}. {self._reason} {RUN_ALONE}"
                    )
                total[:] = local

            return copy

        return bind
