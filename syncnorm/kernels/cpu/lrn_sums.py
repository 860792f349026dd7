"""Window sums along one axis of a stream of values, read from a ring buffer.

A stream is cut into chunks, and a ring holds the last few of them. Places in the stream are counted
flat, so short rows and odd sizes fill the vectors as well as any other.
"""

from typing import Any

from syncnorm.kernels.cpu.lrn_blocks import BLOCK, Block, load_whole, lowest, plus, plus_in, store_whole
from syncnorm.kernels.cpu.runtime import helper
from syncnorm.kernels.cpu.simd_memory import Pointer
from syncnorm.kernels.record import Record

CHUNK = 256

# A stage's window reaches `back` and `on` places, in steps of `stride`, but never out of its `period`.
# It runs `lag` chunks behind the input. `source` and `target` are where its two rings start in the scratch
# memory, and each mask is a ring's length less 1. `repeat` has every `period`th bit set, and `turn` is
# BLOCK modulo the period.
STAGE = Record("Stage", "stride period back on repeat turn lag source source_mask target target_mask")


@helper
def _outside(stage: Any, width: int, into: int) -> int:
    """A block's lanes that lie in runs of `width`, a period apart, of which the last began `into` ago."""
    gap = stage.period - into
    return lowest(width - into) | ((lowest(width) * stage.repeat) << gap if gap < BLOCK else 0)


@helper
def wrap_ring(stage: Any, scratch: Pointer) -> None:
    """Repeats the source ring's first block past its end, so that no load has to wrap around."""
    store_whole(scratch, stage.source + stage.source_mask + 1, load_whole(scratch, stage.source))


@helper
def sum_windows(stage: Any, scratch: Pointer, place: int, phase: int) -> Block:
    """The sums of the block at `place` in the stream, which is `phase` into a period."""
    stride, period, source, mask = stage.stride, stage.period, stage.source, stage.source_mask
    total = load_whole(scratch, source + (place & mask))
    distance = stride
    while distance <= stage.back:
        values = load_whole(scratch, source + (place - distance & mask))
        if distance <= phase <= period - BLOCK:
            total = plus(total, values)
        else:
            total = plus_in(~_outside(stage, distance, phase), total, values)
        distance += stride
    distance = stride
    while distance <= stage.on:
        values, into = load_whole(scratch, source + (place + distance & mask)), phase + distance
        if into <= period - BLOCK:
            total = plus(total, values)
        else:
            into -= period if into >= period else 0
            total = plus_in(~_outside(stage, distance, into), total, values)
        distance += stride
    return total
