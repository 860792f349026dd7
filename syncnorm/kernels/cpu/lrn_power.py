"""s^b on vectors, to within a few roundings. The C library's pow takes one element at a time.

Each lane of s is positive and normal, inf or NaN.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from syncnorm.kernels.cpu.simd import as_vector
from syncnorm.kernels.cpu.simd_math import Emitter


def _binomial(exponent: float, terms: int) -> list[float]:
    """The series of (1 − e)^exponent."""
    return [math.prod((j - exponent) / (j + 1) for j in range(i)) for i in range(terms)]


def _shortened(series: list[float], terms: int, low: float, high: float) -> list[float]:
    """The same function on [low, high] in fewer terms, with the error spread evenly and none at 0."""
    rest = Polynomial(series[1:]).convert(kind=Chebyshev, domain=(low, high)).truncate(terms - 1)
    return [series[0], *rest.convert(kind=Polynomial).coef.astype(float)]


# log₂ m = u·Σ c·u²ⁱ with u = (m − 1)/(m + 1), and 2^r = Σ c·rⁱ. Each table is by width.
_LOG2_SERIES = [2 / math.log(2) / (2 * i + 1) for i in range(11)]
_EXP2_SERIES = [math.log(2) ** i / math.factorial(i) for i in range(14)]
_LOG2 = {32: _shortened(_LOG2_SERIES, 4, 0, 0.03), 64: _LOG2_SERIES}
_EXP2 = {32: _shortened(_EXP2_SERIES, 7, -0.5, 0.5), 64: _EXP2_SERIES}
_THREE_QUARTERS = {32: _shortened(_binomial(-0.75, 12), 7, -0.122, 0.126), 64: _binomial(-0.75, 4)}


class _Emitter(Emitter):
    """The steps of a power."""

    def log2(self, s: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A whole part, and a fraction within ±0.5."""
        builder, shift, one = self.builder, self.integers(self.format.nmant), self.kind(1.0)
        bits = builder.bitcast(s, self.integers)
        lowest = builder.bitcast(self.kind(math.sqrt(0.5)), self.integers)
        whole = builder.ashr(builder.sub(bits, lowest), shift)
        m = builder.bitcast(builder.sub(bits, builder.shl(whole, shift)), self.kind)
        u = builder.fdiv(builder.fsub(m, one), builder.fadd(m, one))
        series = self.polynomial(_LOG2[self.width], builder.fmul(u, u))
        return builder.sitofp(whole, self.kind), builder.fmul(u, series)

    def exp2(self, whole: ir.Value, fraction: ir.Value) -> ir.Value:
        scale = self.power_of_two(self.builder.fadd(self.limit_exponent(whole), self.bias))
        return self.builder.fmul(self.polynomial(_EXP2[self.width], fraction), scale)

    def general(self, s: ir.Value, high: ir.Value, low: ir.Value) -> ir.Value:
        """s^(high + low), as 2^(b·log₂ s)."""
        builder, infinity, zero = self.builder, self.kind(math.inf), self.kind(0.0)
        whole, fraction = self.log2(s)
        # b·log₂ s is never rounded as a whole, which would cost a large s its last digits.
        small = self.call("fma", high, fraction, builder.fmul(low, whole))
        nearest = self.call("roundeven", self.call("fma", high, whole, small))
        rest = builder.fadd(self.call("fma", high, whole, builder.fneg(nearest)), small)
        at_infinity = builder.select(builder.fcmp_ordered("<", high, zero), zero, infinity)
        limit = builder.select(builder.fcmp_ordered("<", at_infinity, s), at_infinity, s)  # or NaN
        return builder.select(builder.fcmp_ordered("<", s, infinity), self.exp2(nearest, rest), limit)

    def three_quarters(self, s: ir.Value) -> ir.Value:
        """s^−0.75 = q³·(1 − e)^−0.75 with e = 1 − s·q⁴, for any q. Two square roots take twice as long."""
        builder = self.builder

        def error(q: ir.Value) -> tuple[ir.Value, ir.Value]:
            square = builder.fmul(q, q)
            return square, self.call("fma", builder.fneg(builder.fmul(s, square)), square, self.kind(1.0))

        # A float's bits are close to its logarithm. 1.05 centres the error: −0.122 < e < 0.126.
        offset = self.integers(int(1.25 * (self.format.maxexp - 1.05) * 2**self.format.nmant))
        quarter = builder.lshr(builder.bitcast(s, self.integers), self.integers(2))
        q = builder.bitcast(builder.sub(offset, quarter), self.kind)
        if self.width == 64:
            q = builder.fmul(q, self.polynomial(_binomial(-0.25, 5), error(q)[1]))
        square, e = error(q)
        result = builder.fmul(builder.fmul(square, q), self.polynomial(_THREE_QUARTERS[self.width], e))
        return builder.select(builder.fcmp_ordered("==", s, self.kind(math.inf)), self.kind(0.0), result)


@intrinsic
def power(_: Any, s: Any, exponent: Any) -> Any:
    """s^exponent, for a float64 exponent that is not 0."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        real = s.element
        high = context.cast(builder, context.cast(builder, args[1], types.float64, real), real, types.float64)
        parts = (
            as_vector(context, builder, part, types.float64, s)
            for part in (high, builder.fsub(args[1], high))
        )
        return _Emitter(builder, args[0].type, real.bitwidth).general(args[0], *parts)

    return s(s, types.float64), lower


@intrinsic
def power_minus_three_quarters(_: Any, s: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        return _Emitter(builder, args[0].type, s.element.bitwidth).three_quarters(args[0])

    return s(s), lower
