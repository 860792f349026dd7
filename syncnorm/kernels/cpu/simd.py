"""Sixteen-lane vectors for Numba kernels. LLVM maps them onto whatever the processor has.

Numba's own vectorizer gives up on reductions, half types and short runs, which is most of our work.
Vectors hold float32 or float64 and take + − * / with each other or with scalars. A set of lanes is a
plain integer with one bit per lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
ALL = (1 << LANES) - 1

Vec = Any  # for annotations: a vector exists only inside compiled code


class Vector(types.Type):
    def __init__(self, element: types.Float) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.element].get_value_type(), LANES))


def mangle(kind: ir.Type) -> str:
    """A vector type as LLVM spells it in an intrinsic's name."""
    return f"v{kind.count}{kind.element.intrinsic_name}"


def has_feature(context: Any, name: str) -> bool:
    """Whether the processor that is being compiled for has it."""
    return f"+{name}" in context.codegen().magic_tuple()[2].split(",")


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def lane_flags(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
    return builder.bitcast(builder.trunc(lanes, ir.IntType(LANES)), ir.VectorType(ir.IntType(1), LANES))


def lane_set(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))


def _widest(kinds: Any) -> Vector | None:
    vectors = [kind for kind in kinds if isinstance(kind, Vector)]
    return max(vectors, key=lambda vector: vector.element.bitwidth, default=None)


def as_vector(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: Any, wanted: Vector) -> ir.Value:
    """A scalar or vector as `wanted`."""
    target = context.get_value_type(wanted)
    if kind == wanted:
        return value
    if isinstance(kind, Vector):
        return (builder.fpext if wanted.element == types.float64 else builder.fptrunc)(value, target)
    scalar = context.cast(builder, value, kind, wanted.element)
    single = builder.insert_element(target(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), target.count)(None))


def _lowering(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        wanted = _widest(signature.args)
        assert wanted is not None
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(as_vector(context, builder, value, kind, wanted) for value, kind in pairs))

    return lower


def _define_operator(function: Any, emit: Callable[..., ir.Value], result: Any = None) -> None:
    def typer(left: Any, right: Any) -> Any:
        vector = _widest((left, right))
        return vector and (result or vector)

    type_callable(function)(lambda _: typer)
    for pair in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *pair)(_lowering(emit))


def _comparison(symbol: str) -> Callable[..., ir.Value]:
    return lambda builder, left, right: lane_set(builder, builder.fcmp_ordered(symbol, left, right))


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    for _prefix in "", "i":
        _define_operator(getattr(operator, _prefix + _name), getattr(ir.IRBuilder, _instruction))
# A comparison gives the set of lanes where it holds, which never includes a NaN.
for _name, _symbol in ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="):
    _define_operator(getattr(operator, _name), _comparison(_symbol), types.int64)


def _elementwise(name: str, *kinds: Any) -> Any:
    def emit(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        return call_llvm(builder, f"llvm.{name}.{mangle(values[0].type)}", values[0].type, *values)

    vector = _widest(kinds)
    return vector and (vector(*kinds), _lowering(emit))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c, rounded once."""
    return _elementwise("fma", a, b, c)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _elementwise("sqrt", a)


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return _elementwise("fabs", a)


@intrinsic
def vector(_: Any, value: Any, dtype: Any) -> Any:
    """A scalar in every lane, or a vector converted, as `np.float32` or `np.float64`."""
    wanted = Vector(dtype.dtype)
    return wanted(value, dtype), lambda context, builder, _, args: as_vector(
        context, builder, args[0], value, wanted
    )


@intrinsic
def select(_: Any, lanes: Any, inside: Any, outside: Any) -> Any:
    """`inside` in the given lanes and `outside` in the rest. Either may be a scalar."""
    wanted = _widest((inside, outside))

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        assert wanted is not None
        chosen = as_vector(context, builder, args[1], inside, wanted)
        return builder.select(
            lane_flags(builder, args[0]), chosen, as_vector(context, builder, args[2], outside, wanted)
        )

    return wanted and (wanted(types.int64, inside, outside), lower)


@intrinsic
def first(_: Any, count: Any) -> Any:
    """The first `count` ≥ 0 lanes."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        whole = args[0].type
        width = call_llvm(builder, "llvm.smin.i64", whole, args[0], whole(LANES))
        return builder.sub(builder.shl(whole(1), width), whole(1))

    return types.int64(types.int64), lower


@intrinsic
def lane(_: Any, value: Any, index: Any) -> Any:
    return value.element(value, types.int64), lambda context, builder, _, args: builder.extract_element(*args)


@intrinsic
def add_lanes(_: Any, value: Any) -> Any:
    """The sum of all lanes, in a fixed order."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        rest = args[0]
        while (half := rest.type.count // 2) > 0:
            picks = ir.VectorType(ir.IntType(32), half)
            halves = (
                builder.shuffle_vector(rest, rest, picks(list(range(at, at + half)))) for at in (0, half)
            )
            rest = builder.fadd(*halves)
        return builder.extract_element(rest, ir.IntType(32)(0))

    return value.element(value), lower
