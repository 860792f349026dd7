"""What a layer needs from a transport. Transports add doubles and never see an activation."""

from typing import Protocol

import torch
from torch import Tensor


class Message(Protocol):
    """The memory for one allreduce, valid until its exchange is opened again."""

    local: int  # where a kernel on the current stream writes this rank's doubles
    total: int  # where a kernel on the current stream finds the sums after `allreduce`

    def allreduce(self) -> float | None:
        """Adds all ranks' doubles. Returns the first sum, or None where the host does not wait."""

    def first(self) -> float:
        """The first sum, waiting for the device if need be."""


class Exchange(Protocol):
    """One phase of one layer. Ranks that meet in different exchanges fail; their doubles never mix."""

    def open(self, device: torch.device) -> Message:
        """The message for the current stream. For the CPU it is always the same one."""

    def sum(self, values: Tensor) -> Tensor:
        """All ranks' float64 `values` added, as a new tensor on the same device."""


class Group(Protocol):
    rank: int
    size: int
    transport: str  # "mpi" or "torch"

    def exchange(self, name: str, phase: str, width: int, shown: str | None = None) -> Exchange:
        """A new exchange of `width` doubles, made just before its first use. Does not communicate.

        The ranks compare `name`. Messages use `shown` in its place, which may differ between ranks.
        Dropping the exchange frees its memory, except for what a CUDA graph has captured.
        """
