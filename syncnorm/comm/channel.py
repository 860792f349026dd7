"""The sequence of exchanges on one communicator, and the messages that MPI or Gloo adds in host memory.

Allreduces of different lengths hang or crash MPI, Gloo and NCCL, so ranks that have diverged must still
send the same length. They take it from the history that they share: it is the longest message that has ever
followed the previous exchange. A shorter message is padded to it. A longer one first sends that much, header
included, and follows in full once the header has matched.
"""

import copy
import hashlib
import os
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any, NoReturn

import numpy as np
import torch

from syncnorm.comm import shutdown
from syncnorm.comm.errors import DivergenceError, JobError, explain_divergence
from syncnorm.kernels.cuda import runtime

HEADER = 4  # doubles in front of every payload
FIRST_GUESS = HEADER + 8200  # a forward of 2,048 channels fits, so even a first step needs no second round
_PLACE_BYTES = 240
_read_header = struct.Struct(f"{HEADER * 8}sd").unpack_from


@dataclass(eq=False)
class Stop:
    """An exchange as its channel sees it: a place that all ranks must reach together."""

    place: str  # for messages
    length: int = 0
    serial: int = 0
    identity: tuple[str, str] = ("", "")  # the phase and the name, which the ranks compare
    next_length: int = 0  # 0 until something has followed it

    def describe(self) -> str:
        """Tells apart even layers of one name."""
        return f"{self.place} ({self.length - HEADER} sums; number {self.serial} in order of first use)"

    def header(self, ranks: int = 1) -> tuple[float, ...]:
        """The header summed over `ranks` ranks that are all here.

        It holds two 18-bit hashes t with their squares. Σt = n·t and Σt² = n·t² hold on one rank only if
        every t is the same, so all ranks see a mismatch at once. The sums are exact up to 2¹⁷ ranks.
        """
        digest = hashlib.blake2b(ascii((self.identity, self.length, self.serial)).encode(), digest_size=8)
        first, second = divmod(int.from_bytes(digest.digest()) % 2**36, 2**18)
        return tuple(float(ranks * term) for term in (first, first**2, second, second**2))


class Channel:
    """A healthy exchange does nothing for the watchdog but set `count`, `waiting` and `thread`."""

    link: Any = None  # from `local` and `total`, makes a call that adds all ranks' `local` into `total`

    def __init__(self, members: tuple[int, ...], rank: int) -> None:
        self.members, self.rank = members, rank  # as the job numbers them
        self.count, self.thread = 1, get_ident()  # exchanges entered, counting the connection, and by whom
        self.waiting: Stop | None = None
        self.failure: JobError | None = None
        self._previous = Stop("the start")

    def enter(self, stop: Stop) -> int:
        """The length that every rank sends next, wherever it is. The caller clears `waiting` afterwards."""
        if self.failure is not None:
            raise copy.copy(self.failure)
        if self.waiting is not None:
            raise JobError(
                f"Two threads are in one group at once, in {self.waiting.place} and in {stop.place}. "
                "Their order would differ between ranks: run synchronized layers from one thread at a time."
            )
        previous, self._previous = self._previous, stop
        self.count, self.waiting, self.thread = self.count + 1, stop, get_ident()
        predicted = previous.next_length or FIRST_GUESS
        previous.next_length = max(previous.next_length, stop.length)
        return predicted

    def close(self, reason: str) -> None:
        self.failure = self.failure or JobError(reason)

    def progress(self) -> tuple[int, Stop | None]:
        """The number of the latest exchange that this rank has reached, and its stop if it is still there."""
        return self.count, self.waiting


class HostMessage:
    """Owns its buffers, so the header is written once and a steady exchange copies and allocates nothing.

    With a CUDA `stream`, kernels write straight into pinned memory, and the sums are copied back. The next
    use waits for the same stream before the host writes, so it cannot overtake that copy.
    """

    def __init__(self, channel: Channel, stop: Stop, stream: torch.cuda.Stream | None = None) -> None:
        self._channel, self._stop, self._stream = channel, stop, stream
        # Rows are padded to a cache line, and start where the payload falls on one.
        row = -(-(HEADER + stop.length) // 8) * 8
        pinned = stream is not None and stream.device.type == "cuda"
        with torch.inference_mode(False):
            memory = torch.zeros(2, row, dtype=torch.float64, device="cpu", pin_memory=pinned)
            memory = memory[:, HEADER : HEADER + stop.length]
            self.values, self.sums = memory[:, HEADER:]
            if stream is not None:
                # This copy also tells torch not to reuse the pinned memory until the stream is done with it.
                self.sums = self.sums.to(stream.device, non_blocking=True, copy=True)
                self._upload = runtime.uploader(self.sums, memory[1, HEADER:], stream.cuda_stream)
        self.local, self.total = self.values.data_ptr(), self.sums.data_ptr()
        self._local, self._total = memory.numpy()
        self._local[:HEADER] = stop.header()
        self._received = self._total.data
        self._expected = np.array(stop.header(len(channel.members))).tobytes()
        self._add = channel.link(self._local, self._total)

    def allreduce(self) -> float:
        channel, stop, stream = self._channel, self._stop, self._stream
        length = channel.enter(stop)
        try:
            if stream is not None:
                stream.synchronize()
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
        if stream is not None:
            self._upload()
        return first

    def first(self) -> float:
        return float(self._total[HEADER])

    def _send_resized(self, length: int) -> bool:
        """Sends `length` doubles, as all ranks do. True if the whole message must still follow."""
        local, total = np.zeros((2, length))
        shared = min(length, self._stop.length)
        local[:shared] = self._local[:shared]
        self._channel.link(local, total)()
        self._total[:shared] = total[:shared]
        return shared < self._stop.length and total[:HEADER].tobytes() == self._expected

    def _diverge(self) -> NoReturn:
        """Every rank gets here in the same exchange, so they can tell each other where they are."""
        channel = self._channel
        self._total[:] = np.nan
        texts, gathered = np.zeros((2, len(channel.members), _PLACE_BYTES))
        mine = self._stop.describe().encode(errors="replace")[-_PLACE_BYTES:]
        texts[channel.members.index(channel.rank), : len(mine)] = list(mine)
        channel.link(texts.ravel(), gathered.ravel())()
        places = (row.astype(np.uint8).tobytes().rstrip(b"\0").decode(errors="replace") for row in gathered)
        channel.failure = DivergenceError(explain_divergence(dict(zip(channel.members, places, strict=True))))
        shutdown.caught = shutdown.caught or str(channel.failure)
        raise channel.failure


def wait_yielding(start: Callable[..., Any], *buffers: object) -> None:
    """Starts an MPI request and waits. Unlike MPI's own wait, this gives the core to the other ranks."""
    done, sleep_from = start(*buffers).Test, time.monotonic() + 0.02
    while not done():
        if time.monotonic() < sleep_from:
            os.sched_yield()
        else:
            time.sleep(0.0005)
