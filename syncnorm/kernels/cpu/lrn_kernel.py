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

from syncnorm.kernels.cpu.lrn_blocks import (
    BLOCK,
    Block,
    load_first,
    load_whole,
    multiply_add,
    over,
    prefetch_block,
    store_first,
    store_whole,
    times,
)
from syncnorm.kernels.cpu.lrn_power import power, power_minus_three_quarters
from syncnorm.kernels.cpu.lrn_sums import CHUNK, STAGE, sum_windows, wrap_ring
from syncnorm.kernels.cpu.runtime import helper, share, thread_index, unpack
from syncnorm.kernels.cpu.simd import vector
from syncnorm.kernels.cpu.simd_memory import pointer
from syncnorm.kernels.lrn import CALL
from syncnorm.kernels.record import Record

# The stream takes the tensor as (outer, rows, inner): each strip of CHUNK columns in turn, row by row.
# `lead` chunks come before a thread's first result. `direct` is the ring of dy·s^−β, and `places` that
# of each chunk's index and length in the tensor. `stages` STAGE records follow this one.
STREAM = Record(
    "Stream",
    "scratch scratch_bytes chunks rows inner strips lead axes stages direct direct_mask places places_mask",
)
PREFETCH_CHUNKS = 4

_CALL, _STREAM, _STAGE = CALL.dtype, STREAM.dtype, STAGE.dtype
_STREAM_AT, _STAGES_AT, _STAGE_BYTES = _CALL.itemsize, _CALL.itemsize + _STREAM.itemsize, _STAGE.itemsize


@intrinsic
def _advance(_: Any, record: Any, size: Any) -> Any:
    """The record that starts `size` bytes on."""
    return record(record, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@helper
def _stage(record: Any, index: int) -> Any:
    return unpack(_advance(record, _STAGES_AT + index * _STAGE_BYTES), _STAGE)


@helper
def _locate(stream: Any, chunk: int) -> tuple[int, int]:
    strip, row = divmod(chunk, stream.rows)
    outer, strip = divmod(strip, stream.strips)
    column = strip * CHUNK
    return (outer * stream.rows + row) * stream.inner + column, min(CHUNK, stream.inner - column)


@helper
def _filled(value: float, real: Any) -> Block:
    each = vector(value, real)
    return each, each, each, each


def local_response_norm(stored: type, real: type) -> Callable[[Any], None]:
    per_line = 64 // np.dtype(stored).itemsize

    def kernel(record: Any) -> None:
        call, stream = unpack(record, _CALL), unpack(_advance(record, _STREAM_AT), _STREAM)
        x, dy, result = pointer(call.x, stored), pointer(call.dy, stored), pointer(call.result, stored)
        address = stream.scratch + thread_index() * stream.scratch_bytes
        scratch, places = pointer(address, real), pointer(address + stream.places, np.int64)
        k, scale, beta = _filled(call.k, real), _filled(call.scale, real), call.beta
        gain = _filled(-2 * beta * call.scale, real)
        chunks, mask, powered, last = stream.chunks, stream.places_mask, stream.axes - 1, stream.stages - 1
        start, stop = share(chunks)
        begin = max(0, start - stream.lead)
        for step in range(begin - PREFETCH_CHUNKS, stop + _stage(record, last).lag):
            coming = 2 * (step + PREFETCH_CHUNKS) & mask
            places[coming], places[coming + 1] = _locate(stream, step + PREFETCH_CHUNKS)
            next_x = places[coming]
            if begin <= step < chunks:
                at, count = places[2 * step & mask], places[(2 * step & mask) + 1]
                ring = _stage(record, 0).source + (step * CHUNK & _stage(record, 0).source_mask)
                for i in range(0, count, BLOCK):
                    values = load_first(x, at + i, count - i)
                    store_whole(scratch, ring + i, times(values, values))
            for index in range(last + 1):
                stage = _stage(record, index)
                wrap_ring(stage, scratch)
                chunk = step - stage.lag
                if not (start if index == last else begin) <= chunk < chunks:
                    continue
                at, count = places[2 * chunk & mask], places[(2 * chunk & mask) + 1]
                next_own, place = places[2 * (chunk + PREFETCH_CHUNKS) & mask], chunk * CHUNK
                target, direct = (
                    stage.target + (place & stage.target_mask),
                    stream.direct + (place & stream.direct_mask),
                )
                phase = place % stage.period
                i = 0
                while i < count:
                    sums = sum_windows(stage, scratch, place + i, phase)
                    if index == powered:
                        prefetch_block(x, next_x + i, per_line)
                        prefetch_block(result if index == last else dy, next_own + i, per_line)
                        s = multiply_add(sums, scale, k)
                        factor = power_minus_three_quarters(s) if beta == 0.75 else power(s, -beta)
                        y = times(load_first(x, at + i, count - i), factor)
                        if index == last:
                            store_first(result, at + i, y, count - i)
                        else:
                            gradient = load_first(dy, at + i, count - i)
                            store_whole(scratch, direct + i, times(gradient, factor))
                            store_whole(scratch, target + i, over(times(gradient, y), s))
                    elif index == last:
                        prefetch_block(result, next_own + i, per_line)
                        values, own = load_first(x, at + i, count - i), load_whole(scratch, direct + i)
                        store_first(result, at + i, multiply_add(values, times(sums, gain), own), count - i)
                    else:
                        store_whole(scratch, target + i, sums)
                    i, phase = i + BLOCK, phase + stage.turn
                    phase -= stage.period if phase >= stage.period else 0

    return kernel
