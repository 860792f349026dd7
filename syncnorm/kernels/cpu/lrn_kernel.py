"""The one CPU kernel: a pipeline that reads and writes each tensor once, a chunk at a time.

    x² → a sum along each axis → y                                              forward
    x² → a sum along each axis → dy·y/s → a mirrored sum along each axis → dx   backward

Each stage trails the one before by as far as its window looks ahead.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from syncnorm.kernels.cpu.lrn_power import power
from syncnorm.kernels.cpu.lrn_sums import CHUNK, STAGE, sum_windows, wrap_ring
from syncnorm.kernels.cpu.runtime import helper, share, thread_index, unpack
from syncnorm.kernels.cpu.simd import ALL, LANES, Vec, first, fma, sqrt
from syncnorm.kernels.cpu.simd_memory import Pointer, load, pointer, prefetch, store
from syncnorm.kernels.lrn import CALL
from syncnorm.kernels.record import Record

# The stream takes the tensor as (outer, rows, inner): each strip of CHUNK columns in turn, row by row.
# `lead` chunks come before a thread's first result. `direct` is the ring of dy·s^−β, and `places` that
# of each chunk's index and length in the tensor; they hold `slots` chunks. STAGE records follow.
STREAM = Record(
    "Stream", "scratch scratch_bytes chunks rows inner strips lead axes stages direct places slots"
)
PREFETCH_CHUNKS = 4

_CALL, _STREAM, _STAGE = CALL.dtype, STREAM.dtype, STAGE.dtype
_STREAM_AT, _STAGES_AT, _STAGE_BYTES = _CALL.itemsize, _CALL.itemsize + _STREAM.itemsize, _STAGE.itemsize


@intrinsic
def advance(_: Any, record: Any, size: Any) -> Any:
    """The record that starts `size` bytes on."""
    return record(record, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@helper
def _locate(stream: Any, chunk: int) -> tuple[int, int]:
    strip, row = divmod(chunk, stream.rows)
    outer, strip = divmod(strip, stream.strips)
    column = strip * CHUNK
    return (outer * stream.rows + row) * stream.inner + column, min(CHUNK, stream.inner - column)


@helper
def _power(s: Vec, beta: float) -> Vec:
    if beta == 0.75:
        root = sqrt(1 / s)
        return root * sqrt(root)
    return power(s, -beta)


def local_response_norm(stored: type, real: type) -> Callable[[Any], None]:
    def kernel(record: Any) -> None:
        call, stream = unpack(record, _CALL), unpack(advance(record, _STREAM_AT), _STREAM)
        x, dy, result = pointer(call.x, stored), pointer(call.dy, stored), pointer(call.result, stored)
        address = stream.scratch + thread_index() * stream.scratch_bytes
        scratch, places = pointer(address, real), pointer(address + stream.places, np.int64)
        k, scale, beta, gain = real(call.k), real(call.scale), call.beta, real(-2 * call.beta * call.scale)
        chunks, slot_mask, last = stream.chunks, stream.slots - 1, stream.stages - 1
        start, stop = share(chunks)
        begin = max(0, start - stream.lead)
        squares = unpack(advance(record, _STAGES_AT), _STAGE)
        lag = unpack(advance(record, _STAGES_AT + last * _STAGE_BYTES), _STAGE).lag
        for step in range(begin - PREFETCH_CHUNKS, stop + lag):
            coming = step + PREFETCH_CHUNKS
            places[2 * (coming & slot_mask)], places[2 * (coming & slot_mask) + 1] = _locate(stream, coming)
            if begin <= step < chunks:
                at, count = places[2 * (step & slot_mask)], places[2 * (step & slot_mask) + 1]
                ring = squares.source + (step * CHUNK & squares.source_mask)
                for i in range(0, count, LANES):
                    value = load(x, at + i, first(count - i))
                    store(scratch, ring + i, value * value, ALL)
            for index in range(last + 1):
                stage = unpack(advance(record, _STAGES_AT + index * _STAGE_BYTES), _STAGE)
                chunk = step - stage.lag
                wrap_ring(stage, scratch)
                if not (start if index == last else begin) <= chunk < chunks:
                    continue
                slot = chunk & slot_mask
                at, count = places[2 * slot], places[2 * slot + 1]
                sum_windows(stage, scratch, chunk, count)
                sums, direct = (
                    stage.target + (chunk * CHUNK & stage.target_mask),
                    stream.direct + slot * CHUNK,
                )
                next_x, next_own = (
                    places[2 * (coming & slot_mask)],
                    places[2 * (chunk + PREFETCH_CHUNKS & slot_mask)],
                )
                if index == last and not call.dy:
                    for i in range(0, count, LANES):
                        lanes = first(count - i)
                        prefetch(x, next_x + i)
                        prefetch(result, next_own + i)
                        s = fma(load(scratch, sums + i, ALL), scale, k)
                        store(result, at + i, load(x, at + i, lanes) * _power(s, beta), lanes)
                elif index == last:
                    for i in range(0, count, LANES):
                        lanes = first(count - i)
                        prefetch(result, next_own + i)
                        shared = load(scratch, sums + i, ALL) * gain
                        store(
                            result,
                            at + i,
                            fma(load(x, at + i, lanes), shared, load(scratch, direct + i, ALL)),
                            lanes,
                        )
                elif index == stream.axes - 1:
                    for i in range(0, count, LANES):
                        lanes = first(count - i)
                        prefetch(x, next_x + i)
                        prefetch(dy, next_own + i)
                        s = fma(load(scratch, sums + i, ALL), scale, k)
                        own = load(dy, at + i, lanes) * _power(s, beta)
                        store(scratch, direct + i, own, ALL)
                        store(scratch, sums + i, own * load(x, at + i, lanes) * (1 / s), ALL)

    return kernel
