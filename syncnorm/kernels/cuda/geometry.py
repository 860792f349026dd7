"""How a batch norm launch spreads an (outer, C, inner) tensor over threads. walk.cuh follows it."""

from math import gcd, lcm
from typing import NamedTuple

from syncnorm.kernels.cuda.runtime import TICKETS, Card
from syncnorm.kernels.record import Record

THREADS = 256  # in a block, at most
DEPTH = 4  # packets of each input that a thread asks for before it uses the first
CHUNK = 8  # elements that share a byte of mask or gate bits
STRIP = 8  # packets that a block takes of each row, at most, in the column layout
STRETCH = 128  # neighbouring packets that a block should have, in the planar layouts
SMALLEST_TEAM = 8  # threads that share a channel, at least, in the planar layouts
FAN_IN = 32  # blocks whose sums one block adds
SETUP_ROUNDS = 4  # what starting a block and passing on its sums costs
FEWEST_ROWS = 4096  # to leave when rows are joined: one block adds up all the columns' sums
FULL_WAVE = 1.7  # blocks to a multiprocessor that keep the memory busy
NARROW_REACH = 2**31  # offsets below this are worked out in 32 bits
MOST_BLOCKS = TICKETS // 4  # in a wave, so that every level of the sum has its tickets

WALK = Record("Geometry", "channels inner size pitch span rounds start row_step step step_along")


class Layout(NamedTuple):
    """The walk that a kernel is compiled for. walk.cuh explains each flag."""

    columns: bool
    ragged: bool
    any_size: bool


class Geometry(NamedTuple):
    layout: Layout
    grid: tuple[int, int]  # groups of cells (columns or channels), and blocks that share each group
    block: tuple[int, int]
    partial_sums: int  # pairs that blocks pass to each other through scratch
    packed: bytes  # a WALK record


def lanes(itemsize: int) -> int:
    """Elements in a packet: 16 bytes' worth, and never more than a chunk."""
    return min(16 // itemsize, CHUNK)


def most_cells(layout: Layout, width: int) -> int:
    """The channels that a block can meet: its own, and the one that a ragged plane spills into."""
    return STRIP * width if layout.columns else THREADS // SMALLEST_TEAM + 1


def resident_blocks(layout: Layout, *, forward: bool) -> int:
    """Blocks to a multiprocessor: as many as leave a kernel enough registers to spill none."""
    return 3 if forward and not layout.any_size else 2


def shared_bytes(layout: Layout, width: int, *, sums: bool) -> int:
    """A block's shared memory, at most: each thread's sums, a table by cell, and the driver's own KiB."""
    return sums * 16 * THREADS * (width if layout.columns else 1) + 40 * most_cells(layout, width) + 1088


def plan(
    shape: tuple[int, int, int], width: int, card: Card, *, sums: bool, forward: bool, wide: bool = False
) -> Geometry:
    """Blocks over packets of `width` elements, for a kernel that writes sums or outputs."""
    outer, channels, inner = shape if shape[0] else (0, shape[1], CHUNK)
    size, pitch = outer * channels * inner, channels * inner
    columns, any_size = inner < CHUNK, wide or size % CHUNK != 0
    layout = Layout(columns, not columns and (any_size or inner % (width if sums else CHUNK) != 0), any_size)
    # Every card has the threads and registers for that many blocks, but some lack the shared memory.
    room = card.shared_memory // shared_bytes(layout, width, sums=sums)
    blocks = min(card.multiprocessors * min(resident_blocks(layout, forward=forward), room), MOST_BLOCKS)
    busy = min(FULL_WAVE * card.multiprocessors, blocks)

    # Each of the `rows` has a `span` of elements for a `team` of threads to share.
    if columns:
        # Several rows count as one, so that each starts on a chunk. In a large tensor they start on a whole
        # strip, since the memory reads and writes more than is asked of it around a misaligned one.
        pitch, strip = lcm(pitch, CHUNK), STRIP * width
        while pitch > strip and pitch % strip and size >= 2 * pitch * FEWEST_ROWS:
            pitch *= 2
        rows, span, groups = parts(size, pitch), width, parts(pitch, strip)
        cells = _round_up(parts(pitch, groups), gcd(pitch, strip))
        team = THREADS // (cells // width)
        block = (cells // width, team)
    else:
        # A sum reads every packet that its plane touches; an output takes the chunks that start in it.
        span = _round_up(inner + width - gcd(inner, width), width) if sums else _round_up(inner, CHUNK)
        rows, team, enough = outer, THREADS, parts(outer * span, width * DEPTH)
        while team > SMALLEST_TEAM and (team // 2 >= enough or parts(channels, THREADS // team) > blocks):
            team //= 2
        # Smaller teams make fewer groups, which divide a wave more finely and have fewer edges between them,
        # where two blocks fetch the same memory. Less than a warp loses more than it gains.
        while team > 32 and team * SETUP_ROUNDS < enough:
            groups = parts(channels, THREADS // team)
            if blocks // groups * groups >= busy and THREADS // team * inner >= STRETCH * width:
                break
            team //= 2
        cells = THREADS // team
        block, groups = (team, cells), parts(channels, cells)

    unsplit = parts(rows * span, team * width * DEPTH)
    splits = 1 if sums and unsplit <= SETUP_ROUNDS else _fastest_splits(groups, unsplit, blocks, busy)
    rounds = parts(unsplit, splits)
    splits = parts(unsplit, rounds) if rounds else 1
    stride = splits * team * width
    reach = (parts(rounds * DEPTH * stride, span) + 1) * pitch  # threads run on past the last row
    if reach >= NARROW_REACH and not any_size:
        return plan(shape, width, card, sums=sums, forward=forward, wide=True)

    # Sums go from the last row to the first and outputs the other way, so that each pass begins with
    # what the one before left in the L2 cache.
    start, row_step = ((rows - 1) * pitch, -pitch) if sums else (0, pitch)
    step, step_along = stride // span * row_step, stride % span
    packed = WALK.pack(channels, inner, size, pitch, span, rounds, start, row_step, step, step_along)
    passes_sums = sums and (splits > 1 or (columns and pitch != channels))
    return Geometry(layout, (groups, splits), block, passes_sums * groups * splits * cells, packed)


def _fastest_splits(groups: int, rounds: int, blocks: int, busy: float) -> int:
    """One wave of `blocks`, unless the groups fit that so badly that several shorter waves are faster."""

    def time(splits: int) -> float:
        last_wave = (groups * splits - 1) % blocks + 1  # takes no less time than `busy` blocks would
        return (parts(rounds, splits) + SETUP_ROUNDS) * (groups * splits + max(0, busy - last_wave))

    one_wave = max(1, blocks // groups)
    return min(range(one_wave, min(one_wave + 8, TICKETS // 2 // groups)), key=time, default=one_wave)


def parts(count: int, unit: int) -> int:
    return -(-count // unit)


def _round_up(count: int, unit: int) -> int:
    return parts(count, unit) * unit
