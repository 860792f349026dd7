"""s^b on vectors, as 2^(b·log₂ s). The C library's pow takes one element at a time."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from syncnorm.kernels.cpu.simd import LANES, as_vector, call_llvm, mangle

# log₂ m = u·Σ c·u²ⁱ with u = (m − 1)/(m + 1), and 2^r = Σ c·rⁱ.
_LOG2 = [2 / math.log(2) / (2 * i + 1) for i in range(11)]
_EXP2 = [math.log(2) ** i / math.factorial(i) for i in range(14)]
# By width, how many terms of each leave less than a rounding, for |u| < 0.172 and |r| ≤ 0.5.
_TERMS = {32: (5, 8), 64: (11, 14)}


class _Emitter:
    """The steps of the power, for one type of vector."""

    def __init__(self, builder: ir.IRBuilder, reals: ir.VectorType, width: int) -> None:
        self.builder, self.reals = builder, reals
        self.integers = ir.VectorType(ir.IntType(width), LANES)
        self.format = np.finfo(f"float{width}")
        self.log_terms, self.exp_terms = _TERMS[width]

    def call(self, name: str, *values: ir.Value) -> ir.Value:
        return call_llvm(self.builder, f"llvm.{name}.{mangle(self.reals)}", self.reals, *values)

    def polynomial(self, coefficients: list[float], x: ir.Value) -> ir.Value:
        total = self.reals(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.call("fma", total, x, self.reals(coefficient))
        return total

    def log2(self, s: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A whole part, and a fraction within ±0.5."""
        builder, shift, one = self.builder, self.integers(self.format.nmant), self.reals(1.0)
        bits = builder.bitcast(s, self.integers)
        lowest = builder.bitcast(self.reals(math.sqrt(0.5)), self.integers)
        whole = builder.ashr(builder.sub(bits, lowest), shift)
        m = builder.bitcast(builder.sub(bits, builder.shl(whole, shift)), self.reals)
        u = builder.fdiv(builder.fsub(m, one), builder.fadd(m, one))
        series = self.polynomial(_LOG2[: self.log_terms], builder.fmul(u, u))
        return builder.sitofp(whole, self.reals), builder.fmul(u, series)

    def exp2(self, whole: ir.Value, fraction: ir.Value) -> ir.Value:
        builder, top = self.builder, self.format.maxexp
        for symbol, limit in ("<", self.reals(float(top))), (">", self.reals(1.0 - top)):
            whole = builder.select(builder.fcmp_ordered(symbol, whole, limit), whole, limit)
        # Adding 2^nmant leaves the biased exponent in the low bits. The two limits become inf and 0.
        biased = builder.fadd(whole, self.reals(2.0**self.format.nmant + top - 1))
        bits = builder.shl(builder.bitcast(biased, self.integers), self.integers(self.format.nmant))
        return builder.fmul(
            self.polynomial(_EXP2[: self.exp_terms], fraction), builder.bitcast(bits, self.reals)
        )

    def power(self, s: ir.Value, high: ir.Value, low: ir.Value) -> ir.Value:
        builder = self.builder
        whole, fraction = self.log2(s)
        # b·log₂ s is never rounded as a whole, which would cost a large s its last digits.
        small = self.call("fma", high, fraction, builder.fmul(low, whole))
        nearest = self.call("roundeven", self.call("fma", high, whole, small))
        rest = builder.fadd(self.call("fma", high, whole, builder.fneg(nearest)), small)
        infinity, zero = self.reals(math.inf), self.reals(0.0)
        vanishes = builder.fcmp_ordered(
            ">", s, builder.select(builder.fcmp_ordered("<", high, zero), zero, infinity)
        )
        limit = builder.select(vanishes, zero, s)
        return builder.select(builder.fcmp_ordered("<", s, infinity), self.exp2(nearest, rest), limit)


@intrinsic
def power(_: Any, s: Any, exponent: Any) -> Any:
    """s^exponent, for a scalar exponent that is not 0. Each lane of s is positive and normal, inf or NaN."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        high = context.cast(builder, args[1], types.float64, s.element)
        low = builder.fsub(args[1], context.cast(builder, high, s.element, types.float64))
        parts = (
            as_vector(context, builder, high, s.element, s),
            as_vector(context, builder, low, types.float64, s),
        )
        return _Emitter(builder, args[0].type, s.element.bitwidth).power(args[0], *parts)

    return s(s, types.float64), lower
