"""The two ways through an (outer, C, inner) tensor that all batch norm kernels share.

Each takes a `step` that handles one vector, and hands it that vector's per-channel coefficients. These
come from a table of five rows; whichever a step leaves unused cost nothing.
"""

from typing import Any, NamedTuple

import numpy as np

from syncnorm.kernels.cpu.runtime import barrier, helper, pasted, share, thread_count, thread_index
from syncnorm.kernels.cpu.simd import ALL, LANES, Vec, add_lanes, first, lane, select, vector
from syncnorm.kernels.cpu.simd_memory import Pointer, fence, load, pointer, store

TABLE_ROWS = 5

# About this many terms meet in one lane before they are folded into float64.
_RUN = 64
# Channels-last tensors are walked in this many far-apart places at once, each of them in memory order.
_STREAMS = 4
_FEW_ROWS = 8
_TILE = 1 << 21


class Table(NamedTuple):
    """Each row holds every channel's value `repeat` times over, and then starts again for one vector."""

    values: Pointer
    repeat: int
    period: int
    stride: int


@helper
def whole_vectors(count: int) -> int:
    return (count + LANES - 1) & -LANES


@helper
def scratch_size(channels: int, inner: int, threads: int) -> int:
    """Doubles for the caller's sums, then either a table and each thread's sums, or a sweep's table."""
    row = whole_vectors(channels * (inner if inner < LANES else 1)) + LANES
    return whole_vectors(1 + 4 * channels) + TABLE_ROWS * row + 4 * threads * whole_vectors(channels)


@helper
def open_table(call: Any, repeat: int, real: Any) -> Table:
    period = call.channels * repeat
    values = pointer(call.scratch + 8 * whole_vectors(1 + 4 * call.channels), real)
    return Table(values, repeat, period, whole_vectors(period) + LANES)


@helper
def team_flags(call: Any) -> Pointer:
    """Three words that all threads share. The CPU's own sums leave them free."""
    return pointer(call.scratch + 8 * (whole_vectors(1 + 4 * call.channels) - 3), np.int64)


@helper
def sweep_table(call: Any, real: Any) -> Table:
    # Planes shorter than a vector are swept as if each of their elements were a channel.
    return open_table(call, call.inner if call.inner < LANES else 1, real)


@helper
def own_channels(channels: int) -> range:
    """The first channel of each vector of channels that falls to this thread."""
    start, stop = share(whole_vectors(channels) // LANES)
    return range(start * LANES, stop * LANES, LANES)


@helper
def fill(table: Table, row: int, channel: int, count: int, values: Vec) -> None:
    """Sets a row for `count` channels, at most a vector's worth."""
    start = row * table.stride
    if table.repeat == 1:
        store(table.values, start + channel, values, first(count))
    else:
        for index in range(min(count, LANES)):
            place = start + (channel + index) * table.repeat
            store(table.values, place, lane(values, index), first(table.repeat))
    if channel == 0:
        for index in range(start, start + LANES):
            table.values[index + table.period] = table.values[index]


@helper
def _of_channel(table: Table, channel: int, real: Any) -> tuple[Vec, ...]:
    values, stride = table.values, table.stride
    return (
        vector(values[channel], real),
        vector(values[channel + stride], real),
        vector(values[channel + 2 * stride], real),
        vector(values[channel + 3 * stride], real),
        vector(values[channel + 4 * stride], real),
    )


@helper
def of_columns(table: Table, column: int) -> tuple[Vec, ...]:
    values, stride = table.values, table.stride
    return (
        load(values, column, ALL),
        load(values, column + stride, ALL),
        load(values, column + 2 * stride, ALL),
        load(values, column + 3 * stride, ALL),
        load(values, column + 4 * stride, ALL),
    )


@pasted
def _sweep_planes(step: Any, state: Any, call: Any, table: Table, at: int, stop: int, real: Any) -> None:
    channels, inner = call.channels, call.inner
    plane = at // inner
    channel, end = plane % channels, (plane + 1) * inner
    while at < stop:
        a = _of_channel(table, channel, real)
        last = min(end, stop) - LANES
        while at <= last:
            step(state, at, ALL, a)
            at += LANES
        channel = channel + 1 if channel + 1 < channels else 0
        if at < min(end, stop):
            # A vector that straddles two planes keeps every access aligned and whole.
            b, ours = _of_channel(table, channel, real), first(end - at)
            blended = (
                select(ours, a[0], b[0]),
                select(ours, a[1], b[1]),
                select(ours, a[2], b[2]),
                select(ours, a[3], b[3]),
                select(ours, a[4], b[4]),
            )
            step(state, at, ALL if stop - at >= LANES else first(stop - at), blended)
            at += LANES
        end += inner


@pasted
def _sweep_columns(step: Any, state: Any, table: Table, at: int, stop: int) -> None:
    column, advance = at % table.period, LANES % table.period
    # Streams a whole number of cycles apart share their coefficients.
    cycle = table.period * LANES // min(LANES, table.period & -table.period)
    gap = (stop - at) // (_STREAMS * cycle) * cycle
    for start in range(at, at + gap, LANES):
        coefficients = of_columns(table, column)
        for stream in range(_STREAMS):
            step(state, start + stream * gap, ALL, coefficients)
        column += advance - (table.period if column + advance >= table.period else 0)
    for start in range(at + _STREAMS * gap, stop, LANES):
        step(state, start, first(stop - start), of_columns(table, column))
        column += advance - (table.period if column + advance >= table.period else 0)


@helper
def sweep(step: Any, state: Any, call: Any, table: Table, real: Any) -> None:
    """Calls `step(state, index, lanes, coefficients)` on each aligned vector, once the table is full."""
    barrier()
    size = call.outer * call.channels * call.inner
    start, stop = share(whole_vectors(size) // LANES)
    start, stop = start * LANES, stop * LANES
    # Last tile first: the reduction just left the end of the tensor in the cache.
    while stop > start:
        at = max(start, stop - _TILE)
        if call.inner >= LANES:
            _sweep_planes(step, state, call, table, at, min(stop, size), real)
        else:
            _sweep_columns(step, state, table, at, min(stop, size))
        stop = at
    fence()


@pasted
def _reduce_planes(step: Any, state: Any, call: Any, table: Table, sums: Pointer, real: Any) -> None:
    outer, channels, inner = call.outer, call.channels, call.inner
    width, image = whole_vectors(channels), channels * inner
    for index in range(0, 2 * width, LANES):
        store(sums, index, 0.0, ALL)
    # A unit is one channel's piece of a long plane, or its short planes in a few images.
    piece = _RUN * LANES
    pieces, images = (inner + piece - 1) // piece, max(1, min(8, 256 // inner))
    start, stop = share((outer + images - 1) // images * channels * pieces)
    offset, channel = start % pieces * piece, start // pieces % channels
    row = start // pieces // channels * images
    for _ in range(start, stop):
        coefficients, length = _of_channel(table, channel, real), min(piece, inner - offset)
        tail = (1 << (length % LANES)) - 1
        plane = row * image + channel * inner + offset
        # Two pairs of sums, so that one addition need not wait for the last.
        a = b = c = d = vector(0.0, real)
        for _ in range(min(images, outer - row)):
            at, end = plane, plane + length
            while at + 2 * LANES <= end:
                a, b = step(state, at, ALL, coefficients, a, b)
                c, d = step(state, at + LANES, ALL, coefficients, c, d)
                at += 2 * LANES
            if at + LANES <= end:
                a, b = step(state, at, ALL, coefficients, a, b)
                at += LANES
            if at < end:
                c, d = step(state, at, tail, coefficients, c, d)
            plane += image
        sums[channel] += add_lanes(a + c)
        sums[width + channel] += add_lanes(b + d)
        offset += piece
        if offset >= inner:
            offset, channel = 0, channel + 1
            if channel == channels:
                channel, row = 0, row + images


@pasted
def _reduce_rows(
    step: Any, state: Any, call: Any, table: Table, sums: Pointer, runs: Pointer, real: Any
) -> None:
    channels, width = call.channels, whole_vectors(call.channels)
    start, stop = share(call.outer)
    gap, passes = (stop - start) // _STREAMS if stop - start > _FEW_ROWS else 0, _RUN // _STREAMS
    # The rows that the streams leave over start the sums, so a few wide rows take one pass.
    for column in range(0, width, LANES):
        coefficients, lanes = of_columns(table, column), first(channels - column)
        a = b = vector(0.0, real)
        for row in range(start + _STREAMS * gap, stop):
            a, b = step(state, row * channels + column, lanes, coefficients, a, b)
        store(sums, column, a, ALL)
        store(sums, width + column, b, ALL)
    for block in range(0, gap, passes):
        for index in range(0, 2 * width, LANES):
            store(runs, index, 0.0, ALL)
        for row in range(start + block, start + min(gap, block + passes)):
            for column in range(0, width, LANES):
                coefficients, lanes = of_columns(table, column), first(channels - column)
                a, b = load(runs, 2 * column, ALL), load(runs, 2 * column + LANES, ALL)
                for stream in range(_STREAMS):
                    a, b = step(state, (row + stream * gap) * channels + column, lanes, coefficients, a, b)
                store(runs, 2 * column, a, ALL)
                store(runs, 2 * column + LANES, b, ALL)
        for column in range(0, width, LANES):
            for part in range(2):
                place = part * width + column
                store(sums, place, load(sums, place, ALL) + load(runs, 2 * column + part * LANES, ALL), ALL)


@helper
def _thread_sums(call: Any, table: Table, thread: int) -> int:
    """The address of a thread's two rows of float64 sums, which two rows of running sums follow."""
    before = whole_vectors(1 + 4 * call.channels) + TABLE_ROWS * table.stride
    return call.scratch + 8 * (before + 4 * thread * whole_vectors(call.channels))


@helper
def reduce(step: Any, state: Any, call: Any, table: Table, real: Any) -> None:
    """Folds `a, b = step(state, index, lanes, coefficients, a, b)` over each channel."""
    address, width = _thread_sums(call, table, thread_index()), whole_vectors(call.channels)
    sums, working = pointer(address, np.float64), thread_index() < thread_count()
    barrier()
    if working and call.inner > 1:
        _reduce_planes(step, state, call, table, sums, real)
    elif working:
        _reduce_rows(step, state, call, table, sums, pointer(address + 16 * width, real), real)
    barrier()


@helper
def reduced(call: Any, table: Table, channel: int, threads: int) -> tuple[Vec, Vec]:
    """The two sums that `reduce` found for a vector of channels."""
    a = b = vector(0.0, np.float64)
    for thread in range(threads):
        sums = pointer(_thread_sums(call, table, thread), np.float64)
        a += load(sums, channel, ALL)
        b += load(sums, whole_vectors(call.channels) + channel, ALL)
    return a, b
