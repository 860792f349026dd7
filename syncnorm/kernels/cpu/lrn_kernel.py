"""The one CPU kernel: a pipeline that reads and writes each tensor once, a chunk at a time.

    x² → a sum along each axis → y                                              forward
    x² → a sum along each axis → dy·y/s → a mirrored sum along each axis → dx   backward

Each stage trails the one before by as far as its window looks ahead.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from syncnorm.kernels.cpu.lrn_blocks import (
    BLOCK,
    filled,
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
from syncnorm.kernels.cpu.runtime import advance, helper, pasted, share, thread_count, thread_index, unpack
from syncnorm.kernels.cpu.simd_memory import Pointer, pointer
from syncnorm.kernels.lrn import CALL
from syncnorm.kernels.record import Record

# The stream takes the tensor as (outer, rows, inner): each strip of `parts` chunks in turn, row by row.
# `lead` chunks come before a thread's first result. `direct` is the ring of dy·s^−β, and `places` that
# of each chunk's index and length in the tensor. `stages` STAGE records follow this one.
STREAM = Record(
    "Stream",
    "scratch scratch_bytes chunks rows inner strips parts lead axes stages "
    "direct direct_mask places places_mask",
)
PREFETCH_CHUNKS = 8

_CALL, _STREAM, _STAGE = CALL.dtype, STREAM.dtype, STAGE.dtype
_STREAM_AT, _STAGES_AT, _STAGE_BYTES = _CALL.itemsize, _CALL.itemsize + _STREAM.itemsize, _STAGE.itemsize


@helper
def _stream(record: Any) -> Any:
    return unpack(advance(record, _STREAM_AT), _STREAM)


@helper
def _stage(record: Any, index: int) -> Any:
    return unpack(advance(record, _STAGES_AT + index * _STAGE_BYTES), _STAGE)


@helper
def _locate(stream: Any, chunk: int) -> tuple[int, int]:
    """A chunk's index in the tensor, and its length, which is not positive past the end of a row."""
    if stream.rows == 1:
        return chunk * CHUNK, min(CHUNK, stream.inner - chunk * CHUNK)
    row, part = divmod(chunk, stream.parts)
    strip, row = divmod(row, stream.rows)
    outer, strip = divmod(strip, stream.strips)
    column = (strip * stream.parts + part) * CHUNK
    return (outer * stream.rows + row) * stream.inner + column, min(CHUNK, stream.inner - column)


@helper
def _place(stream: Any, places: Pointer, chunk: int) -> tuple[int, int]:
    """What `_locate` gave for a chunk that is in the pipeline."""
    slot = 2 * chunk & stream.places_mask
    return places[slot], places[slot + 1]


@helper
def _square(stage: Any, x: Pointer, scratch: Pointer, chunk: int, at: int, count: int) -> None:
    ring = stage.source + (chunk * CHUNK & stage.source_mask)
    for i in range(0, count, BLOCK):
        values = load_first(x, at + i, count - i)
        store_whole(scratch, ring + i, times(values, values))


@pasted
def _run_stage(record: Any, index: int, chunk: int, stored: Any, scratch: Pointer, places: Pointer) -> None:
    call, stream, stage = unpack(record, _CALL), _stream(record), _stage(record, index)
    x, dy, result = pointer(call.x, stored), pointer(call.dy, stored), pointer(call.result, stored)
    powered, last = index == stream.axes - 1, index == stream.stages - 1
    at, count = _place(stream, places, chunk)
    coming = _place(stream, places, chunk + PREFETCH_CHUNKS)[0]
    coming_x = _place(stream, places, chunk + stage.lag + PREFETCH_CHUNKS)[0]
    start = chunk * CHUNK
    target, direct = stage.target + (start & stage.target_mask), stream.direct + (start & stream.direct_mask)
    like, beta = load_whole(scratch, 0), call.beta
    k, scale, gain = filled(call.k, like), filled(call.scale, like), filled(-2 * beta * call.scale, like)
    i, phase = 0, start % stage.period
    while i < count:
        sums = sum_windows(stage, scratch, start + i, phase)
        if powered:
            # Asked for here, memory is fetched while the power is worked out.
            prefetch_block(x, coming_x + i)
            prefetch_block(result if last else dy, coming + i)
            s = multiply_add(sums, scale, k)
            factor = power_minus_three_quarters(s) if beta == 0.75 else power(s, -beta)
            y = times(load_first(x, at + i, count - i), factor)
            if last:
                store_first(result, at + i, y, count - i)
            else:
                gradient = load_first(dy, at + i, count - i)
                store_whole(scratch, direct + i, times(gradient, factor))
                store_whole(scratch, target + i, over(times(gradient, y), s))
        elif last:
            prefetch_block(result, coming + i)
            dx = multiply_add(
                load_first(x, at + i, count - i), times(sums, gain), load_whole(scratch, direct + i)
            )
            store_first(result, at + i, dx, count - i)
        else:
            store_whole(scratch, target + i, sums)
        i, phase = i + BLOCK, phase + stage.turn
        phase -= stage.period if phase >= stage.period else 0


def local_response_norm(stored: type, real: type) -> Callable[[Any], None]:
    def kernel(record: Any) -> None:
        if thread_index() >= thread_count():
            return
        stream, x = _stream(record), pointer(unpack(record, _CALL).x, stored)
        address = stream.scratch + thread_index() * stream.scratch_bytes
        scratch, places = pointer(address, real), pointer(address + stream.places, np.int64)
        start, stop = share(stream.chunks)
        begin, last = max(0, start - stream.lead), stream.stages - 1
        for step in range(begin - PREFETCH_CHUNKS, stop + _stage(record, last).lag):
            slot = 2 * (step + PREFETCH_CHUNKS) & stream.places_mask
            places[slot], places[slot + 1] = _locate(stream, step + PREFETCH_CHUNKS)
            if begin <= step < stream.chunks:
                at, count = _place(stream, places, step)
                _square(_stage(record, 0), x, scratch, step, at, count)
            for index in range(last + 1):
                stage = _stage(record, index)
                if stage.stride % BLOCK:
                    wrap_ring(stage, scratch)
                # A stage's first sums lack what came before `begin`, but no result depends on those.
                if (start if index == last else begin) <= step - stage.lag < stream.chunks:
                    _run_stage(record, index, step - stage.lag, stored, scratch, places)

    return kernel
