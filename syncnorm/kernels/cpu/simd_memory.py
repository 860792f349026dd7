"""Moves vectors to and from tensors. Every dtype but float64 is float32 once loaded.

Numba has no half types, so a pointer to uint16 means bfloat16 and a pointer to int16 means float16.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from syncnorm.kernels.cpu.simd import (
    ALL,
    LANES,
    Vector,
    as_vector,
    call_llvm,
    has_feature,
    lane_flags,
    lane_set,
    mangle,
)

STORAGE: dict[torch.dtype, type] = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.bfloat16: np.uint16,
    torch.float16: np.int16,
    torch.int8: np.int8,
}

Pointer = Any  # for annotations: a pointer exists only inside compiled code

_I32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_WORDS = ir.VectorType(_I32, LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def _loaded(pointer: types.CPointer) -> Vector:
    return Vector(types.float64 if pointer.dtype == types.float64 else types.float32)


def _decode(builder: ir.IRBuilder, stored: ir.Value, dtype: Any) -> ir.Value:
    if dtype == types.uint16:
        # Each value becomes the upper half of a word, in one shuffle.
        places = [place for lane in range(LANES) for place in (LANES, lane)]
        order = ir.VectorType(_I32, 2 * LANES)(places)
        return builder.bitcast(builder.shuffle_vector(stored, _SHORTS(None), order), _FLOATS)
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(stored, _HALVES), _FLOATS)
    return builder.sitofp(stored, _FLOATS) if dtype == types.int8 else stored


def _encode_bfloat(context: Any, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    if has_feature(context, "avx512bf16"):
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        return builder.bitcast(call_llvm(builder, name, ir.VectorType(_BFloat(), LANES), value), _SHORTS)
    bits = builder.bitcast(value, _WORDS)
    odd = builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1))
    nearest = builder.lshr(builder.add(builder.add(bits, odd), _WORDS(0x7FFF)), _WORDS(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _WORDS(0x7FC0), nearest), _SHORTS)


def _encode_int8(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    value = builder.select(builder.fcmp_unordered("uno", value, value), _FLOATS(0.0), value)
    for symbol, limit in ("<", _FLOATS(127.0)), (">", _FLOATS(-128.0)):
        value = builder.select(builder.fcmp_ordered(symbol, value, limit), value, limit)
    nearest = call_llvm(builder, f"llvm.roundeven.{mangle(_FLOATS)}", _FLOATS, value)
    return builder.trunc(builder.fptosi(nearest, _WORDS), ir.VectorType(ir.IntType(8), LANES))


def _encode(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: Any, pointer: Any) -> ir.Value:
    value = as_vector(context, builder, value, kind, _loaded(pointer))
    if pointer.dtype == types.uint16:
        return _encode_bfloat(context, builder, value)
    if pointer.dtype == types.int16:
        return builder.bitcast(builder.fptrunc(value, _HALVES), _SHORTS)
    return _encode_int8(builder, value) if pointer.dtype == types.int8 else value


def _place(context: Any, builder: ir.IRBuilder, pointer: Any, base: ir.Value, index: ir.Value) -> Any:
    stored = ir.VectorType(context.get_data_type(pointer.dtype), LANES)
    return stored, builder.bitcast(builder.gep(base, [index]), stored.as_pointer())


def _load_stored(context: Any, builder: ir.IRBuilder, pointer: Any, args: Any) -> ir.Value:
    stored, place = _place(context, builder, pointer, args[0], args[1])
    # Masked access is slow without AVX-512, so whole vectors avoid it.
    with builder.if_else(builder.icmp_signed("==", args[2], args[2].type(ALL))) as (whole, partial):
        with whole:
            results = [(builder.load(place, align=1, typ=stored), builder.block)]
        with partial:
            name, flags = f"llvm.masked.load.{mangle(stored)}.p0", lane_flags(builder, args[2])
            results.append(
                (call_llvm(builder, name, stored, place, _I32(1), flags, stored(None)), builder.block)
            )
    merged = builder.phi(stored)
    for result in results:
        merged.add_incoming(*result)
    return merged


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """An address as a pointer to one of the `STORAGE` types, or to any other NumPy scalar type."""
    kind = types.CPointer(dtype.dtype)
    return kind(types.int64, dtype), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@intrinsic
def load(_: Any, source: Any, index: Any, lanes: Any) -> Any:
    """`source[index + lane]` in the given lanes. The others are 0, and their memory is not touched."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return _decode(builder, _load_stored(context, builder, source, args), source.dtype)

    return _loaded(source)(source, types.int64, types.int64), lower


@intrinsic
def load_flags(_: Any, source: Any, index: Any, lanes: Any) -> Any:
    """Those of the given lanes in which the integer `source[index + lane]` is not 0."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        stored = _load_stored(context, builder, source, args)
        return lane_set(builder, builder.icmp_unsigned("!=", stored, stored.type(None)))

    return types.int64(source, types.int64, types.int64), lower


@intrinsic
def load_bits(_: Any, address: Any, index: Any) -> Any:
    """The set of lanes given by bits `index` onwards of a bit array. Reads up to 3 bytes past its end."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        base, bit = args
        place = builder.inttoptr(builder.add(base, builder.lshr(bit, bit.type(3))), _I32.as_pointer())
        word = builder.zext(builder.load(place, align=1, typ=_I32), bit.type)
        return builder.and_(builder.lshr(word, builder.and_(bit, bit.type(7))), bit.type(ALL))

    return types.int64(types.int64, types.int64), lower


@intrinsic
def read(_: Any, source: Any, index: Any) -> Any:
    """The scalar `source[index]`, decoded."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        stored, _ = _place(context, builder, source, *args)
        single = builder.insert_element(stored(None), builder.load(builder.gep(args[0], [args[1]])), _I32(0))
        return builder.extract_element(_decode(builder, single, source.dtype), _I32(0))

    return _loaded(source).element(source, types.int64), lower


@intrinsic
def rounded(_: Any, value: Any, target: Any) -> Any:
    """What `load` would give after storing `value` in `target`."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return _decode(builder, _encode(context, builder, args[0], value, target), target.dtype)

    return _loaded(target)(value, target), lower


@intrinsic
def store(_: Any, target: Any, index: Any, value: Any, lanes: Any) -> Any:
    """Writes the given lanes of a vector or scalar, rounding to nearest even."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        stored, place = _place(context, builder, target, args[0], args[1])
        encoded = _encode(context, builder, args[2], value, target)
        with builder.if_else(builder.icmp_signed("==", args[3], args[3].type(ALL))) as (whole, partial):
            with whole:
                builder.store(encoded, place, align=1)
            with partial:
                name = f"llvm.masked.store.{mangle(stored)}.p0"
                call_llvm(builder, name, ir.VoidType(), encoded, place, _I32(1), lane_flags(builder, args[3]))

    return types.void(target, types.int64, value, types.int64), lower


@intrinsic
def stream(_: Any, target: Any, index: Any, value: Any) -> Any:
    """Writes all lanes past the cache, at an index that is a multiple of 16 in a fresh tensor."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        _, place = _place(context, builder, target, args[0], args[1])
        alignment = min(64, LANES * target.dtype.bitwidth // 8)
        written = builder.store(_encode(context, builder, args[2], value, target), place, align=alignment)
        written.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(target, types.int64, value), lower


@intrinsic
def fence(_: Any) -> Any:
    """Makes streamed writes visible to other threads."""
    return types.void(), lambda context, builder, _, args: builder.fence("seq_cst") and None


@intrinsic
def prefetch(_: Any, source: Any, index: Any) -> Any:
    """Starts fetching `source[index]`, which need not exist."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        place = builder.bitcast(builder.gep(args[0], [args[1]]), ir.IntType(8).as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(3), _I32(1))

    return types.void(source, types.int64), lower
