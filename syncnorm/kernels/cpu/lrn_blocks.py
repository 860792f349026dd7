"""Four vectors at a time, as a tuple. One vector's chain of operations would leave the processor waiting."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from syncnorm.kernels.cpu.runtime import helper
from syncnorm.kernels.cpu.simd import ALL, LANES, call_llvm, fma, select
from syncnorm.kernels.cpu.simd_memory import Pointer, load, store

BLOCK = 4 * LANES  # one integer has a bit for each lane
_LINE_BYTES = 64

Block = Any  # for annotations


@helper
def lowest(count: int) -> int:
    """A block's first `count` lanes."""
    return -1 if count >= BLOCK else (1 << max(count, 0)) - 1


@helper
def load_whole(source: Pointer, at: int) -> Block:
    return (
        load(source, at, ALL),
        load(source, at + LANES, ALL),
        load(source, at + 2 * LANES, ALL),
        load(source, at + 3 * LANES, ALL),
    )


@helper
def store_whole(target: Pointer, at: int, block: Block) -> None:
    store(target, at, block[0], ALL)
    store(target, at + LANES, block[1], ALL)
    store(target, at + 2 * LANES, block[2], ALL)
    store(target, at + 3 * LANES, block[3], ALL)


@helper
def load_first(source: Pointer, at: int, count: int) -> Block:
    if count >= BLOCK:
        return load_whole(source, at)
    lanes = lowest(count)
    return (
        load(source, at, lanes),
        load(source, at + LANES, lanes >> LANES),
        load(source, at + 2 * LANES, lanes >> 2 * LANES),
        load(source, at + 3 * LANES, lanes >> 3 * LANES),
    )


@helper
def store_first(target: Pointer, at: int, block: Block, count: int) -> None:
    if count >= BLOCK:
        store_whole(target, at, block)
        return
    lanes = lowest(count)
    store(target, at, block[0], lanes)
    store(target, at + LANES, block[1], lanes >> LANES)
    store(target, at + 2 * LANES, block[2], lanes >> 2 * LANES)
    store(target, at + 3 * LANES, block[3], lanes >> 3 * LANES)


@intrinsic
def prefetch_block(_: Any, source: Any, at: Any) -> Any:
    """Starts fetching a block, which need not exist, into the second cache: the first is full of rings."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        start, word = (
            builder.bitcast(builder.gep(args[0], [args[1]]), ir.IntType(8).as_pointer()),
            ir.IntType(32),
        )
        for offset in range(0, BLOCK * source.dtype.bitwidth // 8, _LINE_BYTES):
            line = builder.gep(start, [word(offset)])
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, word(0), word(2), word(1))

    return types.void(source, types.int64), lower


@helper
def filled(value: float, like: Block) -> Block:
    each = select(0, like[0], value)
    return each, each, each, each


@helper
def plus(a: Block, b: Block) -> Block:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@helper
def plus_in(lanes: int, a: Block, b: Block) -> Block:
    """a + b in the given lanes, and a in the rest."""
    return (
        select(lanes, a[0] + b[0], a[0]),
        select(lanes >> LANES, a[1] + b[1], a[1]),
        select(lanes >> 2 * LANES, a[2] + b[2], a[2]),
        select(lanes >> 3 * LANES, a[3] + b[3], a[3]),
    )


@helper
def times(a: Block, b: Block) -> Block:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]


@helper
def over(a: Block, b: Block) -> Block:
    return a[0] / b[0], a[1] / b[1], a[2] / b[2], a[3] / b[3]


@helper
def multiply_add(a: Block, b: Block, c: Block) -> Block:
    return fma(a[0], b[0], c[0]), fma(a[1], b[1], c[1]), fma(a[2], b[2], c[2]), fma(a[3], b[3], c[3])
