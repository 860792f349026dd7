"""Messages that are added on the device, by NCCL. The host never waits, so the device checks the header."""

import time
import weakref
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm import _compat
from syncnorm.comm import shutdown
from syncnorm.comm.channel import HEADER, Channel, Stop
from syncnorm.comm.environment import order_nccl_launches
from syncnorm.comm.errors import explain_divergence
from syncnorm.kernels.cuda.message import COMPLETED, CULPRIT, checker
from syncnorm.kernels.cuda.runtime import lasting_zeros, load_cupy

# Every exchange starts with an allreduce of this many doubles, which hold a forward of 1,024 channels. A
# predicted length would not do: one rank may replay a CUDA graph while another runs the same layers eagerly.
FRAME = HEADER + 4100


class NcclLink:
    """A communicator of our own. A torch process group spends longer on each call than a layer does."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, patience: timedelta
    ) -> None:
        order_nccl_launches()
        load_cupy()
        from cupy.cuda import nccl  # finds the library that torch has loaded

        if rank == 0:
            store.set("id", nccl.get_unique_id())
        store.wait(["id"], patience)
        self._index, self._operation = device.index, (nccl.NCCL_FLOAT64, nccl.NCCL_SUM)
        with torch.cuda.device(device):
            self.communicator = nccl.NcclCommunicator(size, store.get("id"), rank)
            shutdown.keep_past_exit(self.communicator)  # its teardown would wait for every CUDA graph
            # NCCL connects the ranks at a first allreduce, which must not fall among DDP's kernels.
            self(torch.zeros(FRAME, dtype=torch.float64, device=device))
            torch.cuda.current_stream().synchronize()

    def __call__(self, values: Tensor) -> None:
        """Adds in place, in the order of the current stream."""
        address, stream = values.data_ptr(), _compat.current_raw_stream(self._index)
        self.communicator.allReduce(address, address, values.numel(), *self._operation, stream)


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class DeviceChannel(Channel):
    """The device writes its verdicts to pinned memory.

    The watchdog reads them with no CUDA call, which another thread's graph capture would not survive.
    """

    def __init__(self, members: tuple[int, ...], rank: int, device: torch.device) -> None:
        super().__init__(members, rank)
        self.device = device
        self.captured: set[DeviceMessage] = set()  # a CUDA graph may replay these at any time
        self._stops: weakref.WeakValueDictionary[int, Stop] = weakref.WeakValueDictionary()
        self._unfinished: deque[tuple[int, Stop]] = deque()
        self.on_gpu = device.type == "cuda"
        self._stream: torch.cuda.Stream | None = None
        self.handle: int | None = None  # of that stream
        self._failed = lasting_zeros(1, torch.int64, device)
        self._verdicts = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=self.on_gpu)
        self._seen = self._verdicts.numpy().data

    def follow_stream(self) -> None:
        """The buffers and verdicts serve all streams, so one that takes over waits for the one before."""
        if not self.on_gpu or _compat.current_raw_stream(self.device.index) == self.handle:
            return
        current = torch.cuda.current_stream(self.device)
        previous, self._stream, self.handle = self._stream, current, current.cuda_stream
        # A capture cannot wait for work outside itself, and `torch.cuda.graph` has waited already.
        if previous is not None and _is_capturing(previous) == _is_capturing(current):
            current.wait_stream(previous)

    def checker(self, stop: Stop, message: Tensor) -> Callable[[int], None]:
        self._stops[stop.serial] = stop
        return checker(message, stop.header(), len(self.members), stop.serial, self._failed, self._verdicts)

    def expect(self, stop: Stop, message: "DeviceMessage") -> int:
        """The number that the device will report when it has finished this exchange, or 0 for none."""
        # A captured exchange runs whenever its graph does, so there is no moment to expect it by.
        if self.on_gpu and torch.cuda.is_current_stream_capturing():
            self.captured.add(message)
            return 0
        unfinished, completed = self._unfinished, self._seen[COMPLETED]
        # A culprit's stop stays, to be named even if its exchange has been dropped.
        while unfinished and unfinished[0][0] <= completed and not self._seen[CULPRIT]:
            unfinished.popleft()
        unfinished.append((self.count, stop))
        return self.count

    def close(self, reason: str) -> None:
        """Waits for the device's last verdict. If it is bad, the watchdog ends the job meanwhile."""
        while (self.progress()[1] or self._seen[CULPRIT]) and not shutdown.exit_code:
            time.sleep(0.01)
        super().close(reason)

    def progress(self) -> tuple[int, Stop | None]:
        completed = self._seen[COMPLETED]
        queued = (entry for entry in self._unfinished.copy() if entry[0] > completed)
        return next(queued, super().progress())

    def fault(self) -> str | None:
        """What the host does not wait to see."""
        if serial := self._seen[CULPRIT]:
            return explain_divergence({self.rank: self._stops[serial].describe()})
        try:
            if isinstance(self.link, NcclLink):
                self.link.communicator.check_async_error()
        except RuntimeError as error:
            stop = self.progress()[1]
            return f"NCCL failed{f' in {stop.place}' if stop else ''}: {error}. A rank or a link is down."
        return None


class DeviceMessage:
    def __init__(self, channel: DeviceChannel, stop: Stop, device: torch.device) -> None:
        if channel.device != device:
            raise ValueError(
                f"{stop.place} is on {device}, but this rank's earlier layers were on {channel.device}. "
                'NCCL serves one GPU for each rank; transport="mpi" serves any number.'
            )
        self._channel, self._stop = channel, stop
        channel.follow_stream()
        self._handle = channel.handle
        staged = torch.tensor(stop.header(), dtype=torch.float64, device="cpu", pin_memory=channel.on_gpu)
        with torch.inference_mode(False):
            self._buffer = lasting_zeros(max(stop.length, FRAME), torch.float64, channel.device)
            self._buffer[:HEADER].copy_(staged, non_blocking=True)
            self.values = self.sums = self._buffer[HEADER : stop.length]
        self._check = channel.checker(stop, self._buffer)
        self.local = self.total = self.values.data_ptr()

    def open(self) -> Self:
        self._channel.follow_stream()
        if self._channel.handle != self._handle:  # once dropped, the buffer must outlast this stream's work
            self._handle = self._channel.handle
            self._buffer.record_stream(torch.cuda.current_stream(self._channel.device))
        return self

    def allreduce(self) -> None:
        channel, stop = self._channel, self._stop
        channel.enter(stop)
        try:
            if stop.length > FRAME:  # the whole message would hang if the others are elsewhere
                channel.link(frame := self._buffer[:FRAME].clone())
                channel.checker(stop, frame)(0)
            channel.link(self._buffer)
            self._check(channel.expect(stop, self))
        finally:
            channel.waiting = None

    def first(self) -> float:
        return self.values[0].item()
