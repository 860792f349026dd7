"""The one CPU kernel: a pipeline that reads and writes each tensor once, a chunk at a time.

    x² → a sum along each axis → y                                              forward
    x² → a sum along each axis → dy·y/s → a mirrored sum along each axis → dx   backward

Each stage reads a ring buffer of the last few chunks, and trails the stage before by as far as its window
looks ahead. Places in the stream are counted flat, so short rows fill the vectors as well as long ones.
"""

from collections.abc import Callable
from typing import Any

from syncnorm.kernels.cpu.lrn_blocks import BLOCK, add_outside, load_block, prefetch_block, store_block
from syncnorm.kernels.cpu.lrn_power import power, power_minus_three_quarters
from syncnorm.kernels.cpu.runtime import advance, helper, pasted, share, thread_count, thread_index, unpack
from syncnorm.kernels.cpu.simd import Vec, fma
from syncnorm.kernels.cpu.simd_memory import Pointer, pointer
from syncnorm.kernels.lrn import CALL
from syncnorm.kernels.record import Record

CHUNK = 256
_PREFETCH = 8 * CHUNK  # how far ahead memory is fetched where the tensor is not taken row by row

# The stream takes the tensor as (outer, rows, inner): each strip of `parts` chunks in turn, row by row.
# `lead` chunks come before a thread's first result, and a window looks `reach` elements ahead in the tensor.
# A ring is given by its start in the scratch memory, and by a mask that is its length less 1. `direct` is the
# ring of dy·s^−β. `stages` STAGE records follow this one.
STREAM = Record(
    "Stream", "scratch scratch_bytes chunks rows inner strips parts lead reach axes stages direct direct_mask"
)
# A stage's window reaches `back` and `on` places, in steps of `stride`, but never out of its `period`.
# It runs `lag` chunks behind the input, from the ring `source` to the ring `target`. `repeat` has every
# `period`th bit set, and `turn` is BLOCK modulo the period.
STAGE = Record("Stage", "stride period back on repeat turn lag source source_mask target target_mask")

_CALL, _STREAM, _STAGE = CALL.dtype, STREAM.dtype, STAGE.dtype
_STREAM_AT, _STAGES_AT, _STAGE_BYTES = _CALL.itemsize, _CALL.itemsize + _STREAM.itemsize, _STAGE.itemsize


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
def _lowest(count: int) -> int:
    """A block's first `count` lanes."""
    return -1 if count >= BLOCK else (1 << max(count, 0)) - 1


@helper
def _outside(stage: Any, width: int, into: int) -> int:
    """A block's lanes that lie in runs of `width`, a period apart, of which the last began `into` ago."""
    gap = stage.period - into
    return _lowest(width - into) | ((_lowest(width) * stage.repeat) << gap if gap < BLOCK else 0)


@helper
def _sum_windows(stage: Any, scratch: Pointer, place: int, phase: int) -> Vec:
    """The sums of the block at `place` in the stream, which is `phase` into a period."""
    stride, period, source, mask = stage.stride, stage.period, stage.source, stage.source_mask
    total = load_block(scratch, source + (place & mask), BLOCK)
    distance = stride
    while distance <= stage.back:
        values = load_block(scratch, source + (place - distance & mask), BLOCK)
        if distance <= phase <= period - BLOCK:
            total += values
        else:
            total = add_outside(_outside(stage, distance, phase), total, values)
        distance += stride
    distance = stride
    while distance <= stage.on:
        values, into = load_block(scratch, source + (place + distance & mask), BLOCK), phase + distance
        if into <= period - BLOCK:
            total += values
        else:
            into -= period if into >= period else 0
            total = add_outside(_outside(stage, distance, into), total, values)
        distance += stride
    return total


@pasted
def _run_stage(record: Any, stream: Any, index: int, chunk: int, stored: Any, scratch: Pointer) -> None:
    call, stage = unpack(record, _CALL), _stage(record, index)
    x, dy, result = pointer(call.x, stored), pointer(call.dy, stored), pointer(call.result, stored)
    k, scale, beta = call.k, call.scale, call.beta
    powered, last = index == stream.axes - 1, index == stream.stages - 1
    start, (at, count) = chunk * CHUNK, _locate(stream, chunk)
    target, direct = stage.target + (start & stage.target_mask), stream.direct + (start & stream.direct_mask)
    phase = start % stage.period
    coming = at + (_PREFETCH if stream.rows == 1 else stream.inner)
    for i in range(0, count, BLOCK):
        sums, lanes = _sum_windows(stage, scratch, start + i, phase), count - i
        if powered:
            # Asked for here, memory is fetched while the power is worked out.
            prefetch_block(x, coming + stream.reach + i)
            prefetch_block(result if last else dy, coming + i)
            s = fma(sums, scale, k)
            factor = power_minus_three_quarters(s) if beta == 0.75 else power(s, -beta)
            y = load_block(x, at + i, lanes) * factor
            if last:
                store_block(result, at + i, y, lanes)
            else:
                gradient = load_block(dy, at + i, lanes)
                store_block(scratch, direct + i, gradient * factor, BLOCK)
                store_block(scratch, target + i, gradient * y / s, BLOCK)
        elif last:
            prefetch_block(result, coming + i)
            dx = fma(
                load_block(x, at + i, lanes),
                sums * (-2 * beta * scale),
                load_block(scratch, direct + i, BLOCK),
            )
            store_block(result, at + i, dx, lanes)
        else:
            store_block(scratch, target + i, sums, BLOCK)
        phase += stage.turn
        phase -= stage.period if phase >= stage.period else 0


def local_response_norm(stored: type, real: type) -> Callable[[Any], None]:
    def kernel(record: Any) -> None:
        if thread_index() >= thread_count():
            return
        stream, x = unpack(advance(record, _STREAM_AT), _STREAM), pointer(unpack(record, _CALL).x, stored)
        scratch = pointer(stream.scratch + thread_index() * stream.scratch_bytes, real)
        start, stop = share(stream.chunks)
        begin, last = max(0, start - stream.lead), stream.stages - 1
        for step in range(begin, stop + _stage(record, last).lag):
            if step < stream.chunks:
                at, count = _locate(stream, step)
                squares = step * CHUNK & _stage(record, 0).source_mask
                for i in range(0, count, BLOCK):
                    values = load_block(x, at + i, count - i)
                    store_block(scratch, squares + i, values * values, BLOCK)
            for index in range(last + 1):
                stage = _stage(record, index)
                # A ring's first block is repeated past its end, so that no load has to wrap around.
                store_block(
                    scratch,
                    stage.source + stage.source_mask + 1,
                    load_block(scratch, stage.source, BLOCK),
                    BLOCK,
                )
                # A stage's first sums lack what came before `begin`, but no result depends on those.
                if (start if index == last else begin) <= step - stage.lag < stream.chunks:
                    _run_stage(record, stream, index, step - stage.lag, stored, scratch)

    return kernel
