"""The allreduce among a few ranks on one machine, through memory that they share.

MPI's own passes a message from core to core several times, which takes longer than a small layer does.
Here each rank posts its doubles once and adds everyone's in rank order, so all get the same bits.

A rank's area is its count of posts, then two slots that it fills in turn. By the time it comes back to a
slot, every other rank has posted again, and so has finished reading it.
"""

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from syncnorm.comm.channel import FIRST_GUESS
from syncnorm.kernels.cpu.runtime import compile_kernel, launcher, unpack
from syncnorm.kernels.cpu.simd import ALL, LANES, first, vector
from syncnorm.kernels.cpu.simd_memory import fence, load, pointer, poll, prefetch, store, stream
from syncnorm.kernels.record import Record

Wait = Callable[[Callable[[], bool]], None]  # calls its argument until that is true

FOLDER = "/dev/shm"
LONGEST = -(-FIRST_GUESS // LANES) * LANES  # doubles in a slot
_COUNT_BYTES = 128  # processors fetch cache lines in pairs
AREA_BYTES = _COUNT_BYTES + 2 * 8 * LONGEST
_AHEAD = 160  # doubles; a message is too short for the processor's own prefetching to get up to speed
_POLLS = 200_000  # about 0.1 ms of spinning, after which the caller decides how to wait

_CALL = Record("Exchange", "memory rank ranks polls pending length local total")
_FIELDS = _CALL.dtype


def exchange() -> Callable[[Any], None]:
    def kernel(record: Any) -> None:
        call = unpack(record, _FIELDS)
        local, total = pointer(call.local, np.float64), pointer(call.total, np.float64)
        own, pending = call.memory + call.rank * AREA_BYTES, pointer(call.pending, np.int64)
        number = poll(own) + 1 - pending[0]
        slot = _COUNT_BYTES + number % 2 * 8 * LONGEST
        if not pending[0]:
            # Past the cache: a line that another core has read is slow to take back, and slow to hand over.
            for at in range(0, call.length, LANES):
                stream(pointer(own + slot, np.float64), at, load(local, at, first(call.length - at)))
            fence()
            pointer(own, np.int64)[0], pending[0] = number, 1
        polls = call.polls
        for rank in range(call.ranks):
            while poll(call.memory + rank * AREA_BYTES) < number:
                polls -= 1
                if polls < 0:
                    return
        for at in range(0, call.length, LANES):
            lanes, sums = first(call.length - at), vector(0.0, np.float64)
            for rank in range(call.ranks):
                if rank == call.rank:
                    sums += load(local, at, lanes)
                else:
                    posted = pointer(call.memory + rank * AREA_BYTES + slot, np.float64)
                    prefetch(posted, at + _AHEAD)
                    prefetch(posted, at + _AHEAD + LANES // 2)
                    sums += load(posted, at, ALL)
            store(total, at, sums, lanes)
        pending[0] = 0

    return kernel


def map_together(comm: Any) -> mmap.mmap | None:
    """Zeroed memory that all of `comm` share, or None on all if one cannot have it, as in a container."""
    size, path, memory = comm.size * AREA_BYTES, None, None
    with contextlib.ExitStack() as cleanup:
        if comm.rank == 0:
            with contextlib.suppress(OSError):
                file = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="syncnorm-", dir=FOLDER))
                os.posix_fallocate(file.fileno(), 0, size)  # or a full folder would be a SIGBUS later
                path = file.name
        if path := comm.bcast(path):
            with contextlib.suppress(OSError), open(path, "r+b") as opened:
                memory = mmap.mmap(opened.fileno(), size)
        return memory if all(comm.allgather(memory is not None)) else None


class SharedLink:
    """For messages of up to `LONGEST` doubles. Only a rank with a core of its own should `spin`."""

    def __init__(self, memory: mmap.mmap, rank: int, ranks: int, spin: bool, wait: Wait) -> None:
        self._memory, self._wait = np.frombuffer(memory, np.uint8), wait
        self._pending = ctypes.c_int64()  # 1 from a post until its sum
        self._fields = self._memory.ctypes.data, rank, ranks, _POLLS * spin, ctypes.addressof(self._pending)
        self._kernel = launcher(compile_kernel(exchange), 1)

    def bind(self, local: np.ndarray, total: np.ndarray) -> Callable[[], object]:
        kernel, pending = self._kernel, self._pending
        call = _CALL.pack(*self._fields, len(local), local.ctypes.data, total.ctypes.data)

        def attempt(_alive: object = (local, total)) -> bool:
            kernel(call)
            return not pending.value

        def add() -> None:
            kernel(call)
            if pending.value:
                self._wait(attempt)

        return add
