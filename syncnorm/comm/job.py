"""What the two transports have in common."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from syncnorm.comm.board import Board
from syncnorm.comm.channel import Channel
from syncnorm.comm.device import DeviceChannel, DeviceLink
from syncnorm.comm.exchange import RankGroup
from syncnorm.comm.host import HostLink
from syncnorm.comm.status import Status


class Job(ABC):
    """Ranks that can reach each other. Beside their channels they share a board, for the watchdogs."""

    transport: str
    board: Board

    def __init__(self, rank: int, ranks: Sequence[int]) -> None:
        self.rank, self.ranks = rank, tuple(ranks)
        self.thread = threading.main_thread()  # the one that trains
        self.channels: dict[str, Channel] = {}
        self._groups: dict[tuple[int, ...], RankGroup] = {}

    def group(self, members: Sequence[int]) -> RankGroup:
        """One group for each set of ranks, however it was spelt, so communicators do not pile up."""
        ordered = tuple(sorted(members))
        if ordered not in self._groups:
            self._groups[ordered] = RankGroup(self, ordered, self.transport)
        return self._groups[ordered]

    def host_channel(self, members: tuple[int, ...], place: str) -> Channel[HostLink]:
        key = _key("host", members)
        if key not in self.channels:
            channel = self.channels[key] = Channel(key, members, self.rank)
            channel.connect(lambda: self.host_link(key, members), place)
        return self.channels[key].usable()

    def device_channel(self, members: tuple[int, ...], place: str, device: torch.device) -> DeviceChannel:
        key = _key("device", members)
        if key not in self.channels:
            self.channels[key] = DeviceChannel(key, members, self.rank, device)
            self.channels[key].connect(lambda: self.device_link(key, members, device), place)
        channel = self.channels[key].usable()
        assert isinstance(channel, DeviceChannel)
        if channel.device != device:
            raise ValueError(
                f"{place} is on {device}, but this rank's earlier layers were on {channel.device}. "
                'NCCL serves one GPU for each rank; transport="mpi" serves any number.'
            )
        return channel

    def reports(self) -> dict[int, Status]:
        """What this rank has heard from the others."""
        return self.board.reports

    def adds_on(self, device: torch.device) -> bool:
        """Whether sums stay on `device`, as opposed to passing through the host."""
        return False

    def device_link(self, key: str, members: tuple[int, ...], device: torch.device) -> DeviceLink:
        raise NotImplementedError

    @abstractmethod
    def host_link(self, key: str, members: tuple[int, ...]) -> HostLink:
        """Collective over `members`."""

    @abstractmethod
    def node(self) -> tuple[int, ...]:
        """The ranks on this machine. May be collective over the job."""

    @abstractmethod
    def leave(self) -> None:
        """Called once, when this process ends in good order."""


def _key(kind: str, members: tuple[int, ...]) -> str:
    return f"{kind}-{hashlib.blake2b(repr(members).encode(), digest_size=8).hexdigest()}"
