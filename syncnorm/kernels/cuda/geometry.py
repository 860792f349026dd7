"""How a batch norm launch spreads an (outer, C, inner) tensor over threads. walk.cuh follows it."""

from dataclasses import dataclass
from math import gcd, lcm
from typing import NamedTuple

from syncnorm.kernels.cuda.runtime import TICKETS
from syncnorm.kernels.record import Record

THREADS = 256  # in a block, at most
DEPTH = 4  # packets of each input that a thread asks for before it uses the first
CHUNK = 8  # elements that share a byte of mask or gate bits
STRIP = 8  # packets that a block takes of each row, at most, in the column layout
SMALLEST_TEAM = 8  # threads that share a channel, at least, in the planar layouts
FAN_IN = 32  # blocks whose sums one block adds
UNSPLIT_ROUNDS = 4  # a sum this short is not worth the tickets that sharing it would cost
FULL_WAVE = 1.7  # blocks to a multiprocessor that keep the memory busy
NARROW_REACH = 2**31  # offsets below this are worked out in 32 bits
MOST_BLOCKS = TICKETS // 4  # to split a tensor into, so that every level of the sum has its tickets

WALK = Record("Geometry", "channels inner size pitch span rounds start row_step step step_along")


class Layout(NamedTuple):
    """The walk that a kernel is compiled for. walk.cuh explains each flag."""

    columns: bool
    ragged: bool
    any_size: bool


LAYOUTS = [
    Layout(columns=False, ragged=False, any_size=False),
    Layout(columns=False, ragged=True, any_size=False),
    Layout(columns=False, ragged=True, any_size=True),
    Layout(columns=True, ragged=False, any_size=False),
    Layout(columns=True, ragged=False, any_size=True),
]


@dataclass(frozen=True)
class Geometry:
    layout: Layout
    grid: tuple[int, int]  # groups of cells, and blocks that share each group
    block: tuple[int, int]
    cells: int  # columns or channels in a group
    packed: bytes  # a WALK record


def lanes(itemsize: int) -> int:
    """Elements in a packet: 16 bytes' worth, and never more than a chunk."""
    return min(16 // itemsize, CHUNK)


def most_cells(layout: Layout, width: int) -> int:
    """The channels that a block can meet: its own, and the one that a ragged plane spills into."""
    return STRIP * width if layout.columns else THREADS // SMALLEST_TEAM + 1


def resident_blocks(layout: Layout, *, sums: bool, forward: bool) -> int:
    """Blocks to a multiprocessor: as many as leave a kernel enough registers to spill none."""
    return 3 if forward and not layout.any_size and (sums or not layout.ragged) else 2


def shared_bytes(layout: Layout, width: int, *, sums: bool) -> int:
    """A block's shared memory, at most: each thread's sums, a table by cell, and the driver's own KiB."""
    return sums * 16 * THREADS * (width if layout.columns else 1) + 40 * most_cells(layout, width) + 1088


def plan(
    shape: tuple[int, int, int],
    width: int,
    multiprocessors: int,
    *,
    sums: bool,
    forward: bool,
    shared_memory: int = 228 << 10,  # of a multiprocessor
    wide: bool = False,
) -> Geometry:
    """One wave of blocks over packets of `width` elements, for a kernel that writes sums or outputs."""
    outer, channels, inner = shape if shape[0] else (0, shape[1], CHUNK)
    size, pitch = outer * channels * inner, channels * inner
    columns, any_size = inner < CHUNK, wide or size % CHUNK != 0
    layout = Layout(columns, not columns and (any_size or inner % (width if sums else CHUNK) != 0), any_size)
    # Every card has the threads and registers for that many blocks, but some lack the shared memory.
    room = shared_memory // shared_bytes(layout, width, sums=sums)
    blocks = min(
        multiprocessors * min(resident_blocks(layout, sums=sums, forward=forward), room), MOST_BLOCKS
    )

    # Each of the `rows` has a `span` of elements for a `team` of threads to share.
    if columns:
        pitch = lcm(pitch, CHUNK)  # several rows as one, so that every row starts on a chunk
        rows, span, groups = _ceil(size, pitch), width, _ceil(pitch, STRIP * width)
        cells = _round_up(_ceil(pitch, groups), CHUNK)
        team = THREADS // (cells // width)
        block = (cells // width, team)
    else:
        # A sum reads every packet that its plane touches; an output takes the chunks that start in it.
        span = _round_up(inner + width - gcd(inner, width), width) if sums else _round_up(inner, CHUNK)
        rows, team, enough = outer, THREADS, _ceil(outer * span, width * DEPTH)
        while team > SMALLEST_TEAM and (team // 2 >= enough or _ceil(channels, THREADS // team) > blocks):
            team //= 2
        # Smaller teams make fewer groups, which divide a wave more finely. Less than a warp loses more.
        while team > 32 and team * UNSPLIT_ROUNDS < enough:
            groups = _ceil(channels, THREADS // team)
            if blocks // groups * groups >= FULL_WAVE * multiprocessors:
                break
            team //= 2
        cells = THREADS // team
        block, groups = (team, cells), _ceil(channels, cells)

    unsplit = _ceil(rows * span, team * width * DEPTH)
    splits = 1 if sums and unsplit <= UNSPLIT_ROUNDS else max(1, blocks // groups)
    rounds = _ceil(unsplit, splits)
    splits = _ceil(unsplit, rounds) if rounds else 1
    stride = splits * team * width
    reach = (_ceil(rounds * DEPTH * stride, span) + 1) * pitch  # threads run on past the last row
    if reach >= NARROW_REACH and not any_size:
        return plan(
            shape, width, multiprocessors, sums=sums, forward=forward, shared_memory=shared_memory, wide=True
        )

    # Sums go from the last row to the first and outputs the other way, so that each pass begins with
    # what the one before left in the L2 cache.
    start, row_step = ((rows - 1) * pitch, -pitch) if sums else (0, pitch)
    step, step_along = stride // span * row_step, stride % span
    packed = WALK.pack(channels, inner, size, pitch, span, rounds, start, row_step, step, step_along)
    return Geometry(layout, (groups, splits), block, cells, packed)


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)


def _round_up(count: int, unit: int) -> int:
    return _ceil(count, unit) * unit
