"""Local response normalization on a GPU: chooses one of three kernels for a box, and its launch.

Most windows along one or two axes are compiled in, and stay in registers. The rest take the tiles kernel.
"""

from typing import NamedTuple

import torch

from syncnorm.kernels.cuda import runtime
from syncnorm.kernels.cuda.geometry import parts
from syncnorm.kernels.lrn import CALL, MOST_AXES, Axis, Box
from syncnorm.kernels.record import Record

ROWS = Record("Rows", "elements length halo")
COLUMNS = Record("Columns", "outer rows width inner strip strips segment halo")
TILES = Record("Tiles", "rows inner tile_rows strips tiles axes")
SCRATCH = Record("Scratch", "scratch")
SIDE = Record("Side", " ".join(Axis._fields))

_THREADS, _TILE_THREADS, _WARP = 256, 512, 32
_LONGEST_LINE = 128  # bytes of neighbours in a window that stays in registers, along one axis
_LONGEST_SIDE = 9  # elements, along two
_LONGEST_WIDE = 7  # with several columns to a thread
_LONGEST_AXIS = 1 << 30  # that a thread counts along in 32 bits
_SHARED_BYTES = 48 << 10
_SECTOR_BYTES = 32


class Launch(NamedTuple):
    code: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    fields: bytes  # those that follow the call's
    shared_bytes: int = 0
    scratch_bytes: int | None = None  # None where the kernel takes no scratch argument


def _size(axis: Axis) -> int:
    return axis.before + 1 + axis.after


def _rows(dtype: torch.dtype, box: Box, backward: bool) -> Launch:
    (axis,), lanes = box.axes, 16 // dtype.itemsize
    halo = parts(axis.before + axis.after if backward else max(axis.before, axis.after), lanes)
    code = runtime.source(
        "lrn.cuh lrn_rows.cu", CALL, ROWS,
        ELEMENT=dtype, LANES=lanes, BEFORE=axis.before, AFTER=axis.after, THREADS=_THREADS,
        WHOLE=axis.length % lanes == 0,
    )  # fmt: skip
    blocks = parts(box.elements, _THREADS // _WARP * (_WARP - 2 * halo) * lanes)
    return Launch(code, (blocks,), (_THREADS,), ROWS.pack(box.elements, axis.length, halo))


def _columns(dtype: torch.dtype, box: Box, backward: bool, multiprocessors: int) -> Launch:
    down, planar, inner = box.axes[-1], len(box.axes) == 2, box.inner
    width, outer = down.stride // inner, box.elements // down.period
    lanes = 2 if dtype == torch.float64 else 4
    if inner % lanes or _size(down) > _LONGEST_WIDE:
        lanes = 1
    # Rows that a thread asks for at once: enough bytes in flight to cover the memory's latency. A long
    # window's registers leave room for fewer threads.
    depth = min(16 if _size(down) > 16 else 8, 32 // (lanes * dtype.itemsize))
    code = runtime.source(
        "lrn.cuh lrn_columns.cu", CALL, COLUMNS,
        ELEMENT=dtype, LANES=lanes, BEFORE=down.before, AFTER=down.after, PLANAR=planar, THREADS=_THREADS,
        FORWARD_DEPTH=depth, BACKWARD_DEPTH=depth if lanes == 1 else 2,
    )  # fmt: skip
    strip, halo = inner // lanes, 0
    if planar:
        strip = min(strip, 4 if lanes * dtype.itemsize == 16 else 8)
        halo = strip * (down.before + down.after if backward else max(down.before, down.after))
    strips = parts(inner // lanes, strip)
    blocks = parts(outer * strips * width * strip, _THREADS - 2 * halo)
    # Each segment reads a window's worth of rows again, so there are only as many as fill the GPU twice.
    segment = max(8, 2 * (_size(down) - 1), parts(down.length, parts(8 * multiprocessors, blocks)))
    fields = COLUMNS.pack(outer, down.length, width, inner, strip, strips, segment, halo)
    return Launch(code, (blocks, parts(down.length, segment)), (_THREADS,), fields)


def _tiles(dtype: torch.dtype, box: Box, backward: bool, multiprocessors: int) -> Launch:
    inner, rows = box.inner, box.elements // box.inner
    cell_bytes = (3 if backward else 2) * max(4, dtype.itemsize)
    cells = _SHARED_BYTES // cell_bytes
    width = min(_WARP, 1 << (inner - 1).bit_length())
    while width * box.rows > cells and width * dtype.itemsize > _SECTOR_BYTES:
        width //= 2
    # Small tiles are stacked, to give each thread a few elements.
    tile_rows = min(rows, box.rows * max(1, 4 * _TILE_THREADS // (width * box.rows)))
    strips = parts(inner, width)
    tiles, tile_bytes = parts(rows, tile_rows) * strips, tile_rows * width * cell_bytes
    fits = tile_bytes <= _SHARED_BYTES
    blocks = min(tiles, (32 if fits else 2) * multiprocessors)
    sides = [SIDE.pack(axis.stride // inner, *axis[1:]) for axis in box.axes]
    fields = TILES.pack(rows, inner, tile_rows, strips, tiles, len(sides))
    fields += b"".join((sides * MOST_AXES)[:MOST_AXES])
    code = runtime.source(
        "lrn.cuh lrn_tiles.cu", CALL, SCRATCH, TILES, SIDE,
        ELEMENT=dtype, MOST_AXES=MOST_AXES, THREADS=_TILE_THREADS,
    )  # fmt: skip
    memory = (tile_bytes, 0) if fits else (0, blocks * tile_bytes)
    return Launch(code, (blocks,), (width, _TILE_THREADS // width), fields, *memory)


def plan(dtype: torch.dtype, box: Box, backward: bool, multiprocessors: int) -> Launch:
    first, last = box.axes[0], box.axes[-1]
    line = len(box.axes) == 1 and _size(last) - 1 <= _LONGEST_LINE // max(4, dtype.itemsize)
    square = len(box.axes) == 2 and (first.before, first.after) == (last.before, last.after)
    small_square = square and first.period == last.stride and _size(last) <= _LONGEST_SIDE
    if max(first.length, last.length) > _LONGEST_AXIS or not (line or small_square):
        return _tiles(dtype, box, backward, multiprocessors)
    if line and box.inner == 1:
        return _rows(dtype, box, backward)
    return _columns(dtype, box, backward, multiprocessors)


class Kernel:
    """See `syncnorm.kernels.lrn.Kernel`."""

    alignment = 16

    def __init__(self, dtype: torch.dtype, box: Box, device: torch.device, backward: bool) -> None:
        multiprocessors = runtime.card(device).multiprocessors
        code, grid, block, fields, shared, self._scratch_bytes = plan(dtype, box, backward, multiprocessors)
        name, self._device = "backward" if backward else "forward", device
        self._launch = runtime.launcher(code, name, device, grid, block, fields, shared)

    def __call__(self, call: bytes) -> None:
        if self._scratch_bytes is None:
            self._launch(call)
        else:
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
            self._launch(call + SCRATCH.pack(scratch.data_ptr()))
