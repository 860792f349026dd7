"""Messages that are added in host memory, by MPI or Gloo."""

import struct
from collections.abc import Callable
from typing import NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor

from syncnorm.comm import shutdown
from syncnorm.comm.channel import HEADER, Channel, Stop
from syncnorm.comm.errors import DivergenceError, explain_divergence
from syncnorm.kernels.cuda import runtime

_PLACE_BYTES = 240
_read_header = struct.Struct(f"{HEADER * 8}sd").unpack_from


class HostLink(Protocol):
    def bind(self, local: np.ndarray, total: np.ndarray) -> Callable[[], object]:
        """A call that adds all ranks' `local` into `total` and returns when it is there."""


class HostMessage:
    """Owns its buffers, so the header is written once and a steady exchange copies and allocates nothing."""

    def __init__(self, channel: Channel[HostLink], stop: Stop, pinned: bool = False) -> None:
        self._channel, self._stop = channel, stop
        # Rows are padded to a cache line, and start where the payload falls on one.
        row = -(-(HEADER + stop.length) // 8) * 8
        with torch.inference_mode(False):
            memory = torch.zeros(2, row, dtype=torch.float64, device="cpu", pin_memory=pinned)
            memory = memory[:, HEADER : HEADER + stop.length]
            self.local_values, self.total_values = memory[0, HEADER:], memory[1, HEADER:]
        self.local, self.total = self.local_values.data_ptr(), self.total_values.data_ptr()
        self._local, self._total = memory.numpy()
        self._local[:HEADER] = stop.header()
        self._received = self._total.data
        self._expected = np.array(stop.header(len(channel.members))).tobytes()
        self._add = channel.link.bind(self._local, self._total)
        self._wait_for_device: Callable[[], None] | None = None

    def allreduce(self) -> float:
        channel, stop = self._channel, self._stop
        length = channel.enter(stop)
        try:
            if self._wait_for_device:
                self._wait_for_device()
            if length == stop.length or self._send_resized(length):
                self._add()
            header, first = _read_header(self._received)
            if header != self._expected:
                self._diverge()
        except BaseException as error:
            channel.close(f"This group is unusable: {stop.place} was cut short by {error!r}.")
            raise
        finally:
            channel.waiting = None
        return first

    def first(self) -> float:
        return float(self._total[HEADER])

    def sum(self, values: Tensor) -> Tensor:
        self.local_values.copy_(values)
        self.allreduce()
        return self.total_values.clone()

    def _send_resized(self, length: int) -> bool:
        """Sends `length` doubles, as all ranks do. True if the whole message must still follow."""
        local, total = np.zeros(length), np.empty(length)
        shared = min(length, self._stop.length)
        local[:shared] = self._local[:shared]
        self._channel.link.bind(local, total)()
        self._total[:shared] = total[:shared]
        return shared < self._stop.length and total[:HEADER].tobytes() == self._expected

    def _diverge(self) -> NoReturn:
        """Every rank gets here in the same exchange, so they can tell each other where they are."""
        channel = self._channel
        self._total[:] = np.nan
        texts = np.zeros((len(channel.members), _PLACE_BYTES))
        mine = self._stop.describe().encode(errors="replace")[-_PLACE_BYTES:]
        texts[channel.members.index(channel.rank), : len(mine)] = list(mine)
        gathered = np.empty_like(texts)
        channel.link.bind(texts.ravel(), gathered.ravel())()
        places = (row.astype(np.uint8).tobytes().rstrip(b"\0").decode(errors="replace") for row in gathered)
        channel.failure = DivergenceError(explain_divergence(dict(zip(channel.members, places, strict=True))))
        shutdown.fail_at_exit(str(channel.failure))
        raise channel.failure


class StagedMessage(HostMessage):
    """For one CUDA stream. Kernels write straight into pinned memory, and the sums are copied back.

    The next use waits for the same stream before the host writes, so it cannot overtake that copy.
    """

    def __init__(self, channel: Channel[HostLink], stop: Stop, stream: torch.cuda.Stream) -> None:
        super().__init__(channel, stop, pinned=stream.device.type == "cuda")
        self._wait_for_device, self._pinned_total = stream.synchronize, self.total_values
        with torch.inference_mode(False):
            # This copy also tells torch not to reuse the pinned memory until the stream is done with it.
            self.total_values = self._pinned_total.to(stream.device, non_blocking=True, copy=True)
        self.total = self.total_values.data_ptr()
        self._upload = runtime.uploader(self.total_values, self._pinned_total, stream.cuda_stream)

    def allreduce(self) -> float:
        first = HostMessage.allreduce(self)
        self._upload()
        return first
