"""Messages that are added on the device, by NCCL. The host never waits, so the device checks the header."""

import time
from collections import deque
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from syncnorm.comm import shutdown
from syncnorm.comm.channel import HEADER, Channel, Stop

DeviceLink = Callable[[Tensor], object]  # adds in place, in the order of the current stream

_HEALTHY, _CULPRIT, _COMPLETED = range(3)


def _upload(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    staged = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True, copy=True)


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class DeviceChannel(Channel[DeviceLink]):
    """Keeps its verdicts on the device and mirrors them in pinned memory.

    The watchdog reads the mirror with no CUDA call, which another thread's graph capture would not survive.
    """

    def __init__(self, key: str, members: tuple[int, ...], rank: int, device: torch.device) -> None:
        super().__init__(key, members, rank)
        self.device = device
        self.stops: dict[int, Stop] = {}
        self._unfinished: deque[tuple[int, Stop]] = deque()
        self._on_gpu = device.type == "cuda"
        self._stream: torch.cuda.Stream | None = None
        start = (1, 0, 1)  # connecting counts as the first exchange
        with torch.inference_mode(False):
            self._state = _upload(start, torch.int64, device)
            self._mirror = torch.tensor(start, device="cpu", pin_memory=self._on_gpu)
            self._healthy = self._state.view(torch.bool)[_HEALTHY]
            self._culprit, self._completed = self._state[_CULPRIT], self._state[_COMPLETED]
            self._nan = torch.full((), torch.nan, dtype=torch.float64, device=device)
        self._seen = self._mirror.numpy()

    def follow_stream(self) -> None:
        """The buffers and verdicts serve all streams, so one that takes over waits for the one before."""
        if not self._on_gpu:
            return
        current = torch.cuda.current_stream(self.device)
        previous, self._stream = self._stream or current, current
        # A capture cannot wait for work outside itself, and `torch.cuda.graph` has waited already.
        if previous != current and _is_capturing(previous) == _is_capturing(current):
            current.wait_stream(previous)

    def verify(self, stop: Stop, header: Tensor, expected: Tensor) -> None:
        """Queues the check. The culprit stays at the first stop that fails it."""
        self._culprit.masked_fill_(self._healthy, stop.serial)
        self._healthy.logical_and_(header.eq(expected).all())

    def complete(self, stop: Stop, total: Tensor) -> None:
        """From the first mismatch on, every total is NaN."""
        torch.where(self._healthy, total, self._nan, out=total)
        while self._unfinished and self._unfinished[0][0] <= self._seen[_COMPLETED]:
            self._unfinished.popleft()
        # A captured exchange runs whenever its graph does, so there is no moment to expect it by.
        if not (self._on_gpu and torch.cuda.is_current_stream_capturing()):
            self._completed.fill_(self.count)
            self._unfinished.append((self.count, stop))
        self.publish()

    def publish(self) -> None:
        self._mirror.copy_(self._state, non_blocking=True)

    def close(self, reason: str) -> None:
        """Waits for the device's last verdict. If it is bad, the watchdog ends the job meanwhile."""
        while (self.progress()[1] or self.late_mismatch()) and not shutdown.failing():
            time.sleep(0.01)
        super().close(reason)

    def progress(self) -> tuple[int, Stop | None]:
        completed = self._seen[_COMPLETED]
        queued = (entry for entry in self._unfinished.copy() if entry[0] > completed)
        return next(queued, super().progress())

    def late_mismatch(self) -> Stop | None:
        return None if self._seen[_HEALTHY] else self.stops[int(self._seen[_CULPRIT])]


class DeviceMessage:
    def __init__(self, channel: DeviceChannel, stop: Stop) -> None:
        self._channel, self._stop = channel, stop
        channel.stops[stop.serial] = stop
        with torch.inference_mode(False):
            self._own_header = _upload(stop.header(), torch.float64, channel.device)
            self._expected = _upload(stop.header(len(channel.members)), torch.float64, channel.device)
            self._buffer = torch.zeros(stop.length, dtype=torch.float64, device=channel.device)
            self._header, self._values = self._buffer[:HEADER], self._buffer[HEADER:]
        self.local = self.total = self._values.data_ptr()

    def open(self) -> Self:
        self._channel.follow_stream()
        return self

    def allreduce(self) -> None:
        channel, stop = self._channel, self._stop
        length = channel.enter(stop)
        try:
            self._header.copy_(self._own_header)
            if length != stop.length:
                self._send_resized(length)
            if length <= stop.length:
                channel.link(self._buffer)
            channel.verify(stop, self._header, self._expected)
            channel.complete(stop, self._values)
        finally:
            channel.waiting = None

    def first(self) -> float:
        return self._values[0].item()

    def sum(self, values: Tensor) -> Tensor:
        self._values.copy_(values)
        self.allreduce()
        return self._values.clone()

    def _send_resized(self, length: int) -> None:
        resized = torch.nn.functional.pad(self._buffer, (0, length - self._stop.length))
        self._channel.link(resized)
        if length > self._stop.length:
            self._buffer.copy_(resized[: self._stop.length])
        else:
            # Published now, because the full message hangs if the others are elsewhere.
            self._channel.verify(self._stop, resized[:HEADER], self._expected)
            self._channel.publish()
