"""The group and the exchange that layers hold, for every transport."""

import itertools
import threading
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from syncnorm.comm.channel import HEADER, Stop
from syncnorm.comm.device import DeviceMessage
from syncnorm.comm.errors import JobError
from syncnorm.comm.host import HostMessage, StagedMessage

if TYPE_CHECKING:
    from syncnorm.comm.job import Job

_CPU = torch.device("cpu")


class RankGroup:
    """Some of a job's ranks. It connects them when the first message is opened."""

    def __init__(self, job: "Job", members: tuple[int, ...], transport: str) -> None:
        self.job, self.members, self.transport = job, members, transport
        self.rank, self.size = members.index(job.rank), len(members)
        self._serials = itertools.count(1)

    def exchange(self, name: str, phase: str, width: int, shown: str | None = None) -> "GroupExchange":
        if width < 1:
            raise ValueError(f"an exchange needs at least one double, not {width}")
        if not threading.current_thread().daemon:  # autograd's own threads count as daemons
            self.job.thread = threading.current_thread()
        stop = Stop(f"the {phase} of {shown or name}", HEADER + width, next(self._serials), f"{phase} {name}")
        return GroupExchange(self, stop)


class GroupExchange:
    def __init__(self, group: RankGroup, stop: Stop) -> None:
        self._group, self._stop = group, stop
        self._host: HostMessage | None = None
        self._staged: dict[tuple[int, int], StagedMessage] = {}  # by device and stream
        self._device: dict[torch.device, DeviceMessage] = {}

    def open(self, device: torch.device) -> HostMessage | DeviceMessage:
        if self._host is not None and device == _CPU:
            return self._host
        if message := self._device.get(device):
            return message.open()
        if self._staged and device != _CPU and not torch.cuda.is_current_stream_capturing():
            index = device.index
            if staged := self._staged.get((index, torch._C._cuda_getCurrentRawStream(index))):
                return staged
        job, members, place = self._group.job, self._group.members, self._stop.place
        on_device = job.adds_on(device)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise JobError(_refuse_capture(place, on_device))
        if on_device:
            self._device[device] = DeviceMessage(job.device_channel(members, place, device), self._stop)
            return self._device[device].open()
        if device.type == "cpu":
            self._host = self._host or HostMessage(job.host_channel(members, place), self._stop)
            return self._host
        stream = torch.cuda.current_stream(device)
        key = stream.device.index, stream.cuda_stream
        if key not in self._staged:
            self._staged[key] = StagedMessage(job.host_channel(members, place), self._stop, stream)
        return self._staged[key]

    def sum(self, values: Tensor) -> Tensor:
        width = self._stop.length - HEADER
        if values.dtype != torch.float64 or values.numel() != width:
            raise ValueError(
                f"{self._stop.place} adds {width} float64 values, not {values.numel()} of {values.dtype}"
            )
        return self.open(values.device).sum(values.detach().reshape(-1)).view(values.shape)


def _refuse_capture(place: str, on_device: bool) -> str:
    if on_device:
        return f"A CUDA graph is capturing {place} on its first use. Run a warm-up step before the capture."
    return (
        f"A CUDA graph cannot capture {place}: MPI and Gloo add on the host, between two kernels. Use "
        'syncnorm.init(transport="torch") with one GPU for each rank, which adds with NCCL, or capture in '
        "eval mode."
    )
