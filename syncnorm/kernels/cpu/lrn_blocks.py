"""Four vectors as one. Indexing the rings for each single vector would make the kernel 1.6 times slower."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from syncnorm.kernels.cpu.runtime import helper
from syncnorm.kernels.cpu.simd import LANES, Vec, Vector, first
from syncnorm.kernels.cpu.simd_memory import Pointer, load, prefetch, store

BLOCK = 4 * LANES  # one integer has a bit for each lane


class _Block(Vector):
    """Takes a vector's arithmetic, but not its comparisons or `select`."""


@register_model(_Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: _Block) -> None:
        super().__init__(manager, block, ir.VectorType(manager[block.element].get_value_type(), BLOCK))


def _pick(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, start: int, count: int) -> ir.Value:
    lanes = ir.VectorType(ir.IntType(32), count)(list(range(start, start + count)))
    return builder.shuffle_vector(left, right, lanes)


@intrinsic
def _join(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        left, right = (_pick(builder, args[at], args[at + 1], 0, 2 * LANES) for at in (0, 2))
        return _pick(builder, left, right, 0, BLOCK)

    return _Block(a.element)(a, b, c, d), lower


@intrinsic
def _split(_: Any, block: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        parts = [_pick(builder, args[0], args[0], start, LANES) for start in range(0, BLOCK, LANES)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(Vector(block.element), 4)(block), lower


@intrinsic
def add_outside(_: Any, lanes: Any, a: Any, b: Any) -> Any:
    """a in the given lanes, and a + b in the rest."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        flags = builder.bitcast(args[0], ir.VectorType(ir.IntType(1), BLOCK))
        return builder.select(flags, args[1], builder.fadd(args[1], args[2]))

    return a(types.int64, a, b), lower


@helper
def _lanes(count: int, part: int) -> int:
    return first(max(count - part * LANES, 0))


@helper
def load_block(source: Pointer, at: int, count: int) -> Vec:
    """The first `count` lanes, and 0 in the rest."""
    return _join(
        load(source, at, _lanes(count, 0)),
        load(source, at + LANES, _lanes(count, 1)),
        load(source, at + 2 * LANES, _lanes(count, 2)),
        load(source, at + 3 * LANES, _lanes(count, 3)),
    )


@helper
def store_block(target: Pointer, at: int, block: Vec, count: int) -> None:
    parts = _split(block)
    for part in range(4):
        store(target, at + part * LANES, parts[part], _lanes(count, part))


@helper
def prefetch_block(source: Pointer, at: int) -> None:
    for part in range(4):
        prefetch(source, at + part * LANES)
