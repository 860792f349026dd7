"""Window sums along one axis of a stream of values, from one ring buffer to the next.

A stream is cut into chunks, and a ring holds the last few of them. Places in the stream are counted
flat, so short rows and odd sizes fill the vectors as well as any other.
"""

from typing import Any

from syncnorm.kernels.cpu.runtime import helper
from syncnorm.kernels.cpu.simd import ALL, LANES, select
from syncnorm.kernels.cpu.simd_memory import Pointer, load, store
from syncnorm.kernels.record import Record

CHUNK = 256
# Four vectors are summed at a time, so that one integer holds a bit for each of their lanes.
BLOCK = 4 * LANES

# A stage runs `lag` chunks behind the input. `source` and `target` are where its two rings start in the
# scratch memory, and each mask is a ring's length less 1. `repeat` has every `period`th bit set.
STAGE = Record("Stage", "stride period before after repeat lag source source_mask target target_mask")


@helper
def _lowest(count: int) -> int:
    return -1 if count >= BLOCK else (1 << max(count, 0)) - 1


@helper
def _outside(stage: Any, phase: int, offset: int) -> int:
    """Those of the block's places, from `phase` in the period on, whose neighbour `offset` away is not on the axis."""
    period, width = stage.period, abs(offset)
    # They are runs of `width`, a period apart, and the last one began `into` places ago.
    into = phase + max(offset, 0)
    into -= period if into >= period else 0
    later = (_lowest(width) * stage.repeat) << (period - into) if period - into < BLOCK else 0
    return _lowest(width - into) | later


@helper
def wrap_ring(stage: Any, scratch: Pointer) -> None:
    """Repeats the source ring's first block past its end, so that no load has to wrap around."""
    for at in range(stage.source, stage.source + BLOCK, LANES):
        store(scratch, at + stage.source_mask + 1, load(scratch, at, ALL), ALL)


@helper
def sum_windows(stage: Any, scratch: Pointer, chunk: int, count: int) -> None:
    stride, period, source, mask = stage.stride, stage.period, stage.source, stage.source_mask
    back, on = stage.before * stride, stage.after * stride
    start = chunk * CHUNK
    target, phase, advance = stage.target + (start & stage.target_mask), start % period, BLOCK % period
    for block in range(0, count, BLOCK):
        a = b = c = d = load(scratch, 0, 0)
        offset = -back
        if back <= phase <= period - on - BLOCK:
            while offset <= on:
                at = source + (start + block + offset & mask)
                a += load(scratch, at, ALL)
                b += load(scratch, at + LANES, ALL)
                c += load(scratch, at + 2 * LANES, ALL)
                d += load(scratch, at + 3 * LANES, ALL)
                offset += stride
        else:
            while offset <= on:
                at, inside = source + (start + block + offset & mask), ~_outside(stage, phase, offset)
                a = select(inside, a + load(scratch, at, ALL), a)
                b = select(inside >> LANES, b + load(scratch, at + LANES, ALL), b)
                c = select(inside >> 2 * LANES, c + load(scratch, at + 2 * LANES, ALL), c)
                d = select(inside >> 3 * LANES, d + load(scratch, at + 3 * LANES, ALL), d)
                offset += stride
        store(scratch, target + block, a, ALL)
        store(scratch, target + block + LANES, b, ALL)
        store(scratch, target + block + 2 * LANES, c, ALL)
        store(scratch, target + block + 3 * LANES, d, ALL)
        phase += advance
        phase -= period if phase >= period else 0
