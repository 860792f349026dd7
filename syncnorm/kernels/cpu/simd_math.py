"""Exponentials and the normal distribution on vectors. The C library takes one element at a time."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from syncnorm.kernels.cpu.simd import call_llvm, has_feature, mangle

_LN2 = math.log(2)
_TAIL_SCALE, _TAIL_MIDDLE, _TAIL_END = 4.0, 0.625, 12.0
_TAIL_DEGREE = {32: 8, 64: 18}


def _exp2_numerator(width: int) -> list[float]:
    """The monic P for which 2^r = P(r)/P(−r) within ±0.5, to 5·10⁻⁷ in float32 and 10⁻¹⁵ in float64."""
    if width == 64:  # Padé's
        return [
            math.factorial(10 - i) / math.factorial(i) / math.factorial(5 - i) * _LN2 ** (i - 5)
            for i in range(6)
        ]
    # It is exact where c₀ + r² = c₁·r·coth(r·ln 2/2): at the Chebyshev nodes, which spreads the error evenly.
    a, b = (0.5 * math.cos(tenths * math.pi / 10) for tenths in (1, 3))
    at_a, at_b = (r / math.tanh(r * _LN2 / 2) for r in (a, b))
    linear = (a * a - b * b) / (at_a - at_b)
    return [linear * at_a - a * a, linear, 1.0]


def _tail_series(degree: int) -> list[float]:
    """Φ(−a)·exp(a²/2) = t·Σ c·(t − middle)ⁱ, with t = scale/(scale + a), which makes it nearly straight."""

    def exact(offset: float) -> float:
        t = offset + _TAIL_MIDDLE
        z = _TAIL_SCALE * (1 / t - 1) / math.sqrt(2)
        return math.erfc(z) * math.exp(z * z) / (2 * t)

    domain = _TAIL_SCALE / (_TAIL_SCALE + _TAIL_END) - _TAIL_MIDDLE, 1 - _TAIL_MIDDLE
    return list(Chebyshev.interpolate(np.vectorize(exact), degree, domain).convert(kind=Polynomial).coef)


class Emitter:
    """Writes arithmetic on LLVM vectors of one `kind`, whose elements have `width` bits."""

    def __init__(self, builder: ir.IRBuilder, kind: ir.VectorType, width: int) -> None:
        self.builder, self.kind, self.width = builder, kind, width
        self.integers = ir.VectorType(ir.IntType(width), kind.count)
        self.format = np.finfo(f"float{width}")
        # Adding this rounds a number to a whole one, and leaves that in the low bits as an exponent.
        self.bias = kind(2.0**self.format.nmant + self.format.maxexp - 1)

    def call(self, name: str, *values: ir.Value) -> ir.Value:
        return call_llvm(self.builder, f"llvm.{name}.{mangle(self.kind)}", self.kind, *values)

    def polynomial(self, coefficients: list[float], x: ir.Value) -> ir.Value:
        total = self.kind(float(coefficients[-1]))
        for coefficient in reversed(coefficients[:-1]):
            total = self.call("fma", total, x, self.kind(float(coefficient)))
        return total

    def limit_exponent(self, value: ir.Value) -> ir.Value:
        """Within the range of `power_of_two`, even if it was NaN."""
        top = self.format.maxexp
        for symbol, limit in ("<", self.kind(float(top))), (">", self.kind(1.0 - top)):
            value = self.builder.select(self.builder.fcmp_ordered(symbol, value, limit), value, limit)
        return value

    def power_of_two(self, biased: ir.Value) -> ir.Value:
        """2^(biased − bias). The extreme exponents give 0 and inf."""
        bits = self.builder.shl(self.builder.bitcast(biased, self.integers), self.integers(self.format.nmant))
        return self.builder.bitcast(bits, self.kind)

    def exp2_ratio(self, t: ir.Value, has_avx512: bool) -> tuple[ir.Value, ir.Value]:
        builder, series = self.builder, _exp2_numerator(self.width)
        if has_avx512 and self.width == 32:  # takes a tenth off SiLU's kernels
            name, word = "llvm.x86.avx512.mask.{}.ps.512", ir.IntType(32)
            nearest, unmasked = word(8), (t, ir.IntType(16)(-1), word(4))
            rest = call_llvm(builder, name.format("reduce"), self.kind, t, nearest, *unmasked)
            parts = self.polynomial(series, rest), builder.fsub(t, rest)
            top = call_llvm(builder, name.format("scalef"), self.kind, *parts, *unmasked)
        else:
            t = self.limit_exponent(t)
            biased = builder.fadd(t, self.bias)
            rest = builder.fsub(t, builder.fsub(biased, self.bias))
            top = builder.fmul(self.polynomial(series, rest), self.power_of_two(biased))
        return top, self.polynomial(series, builder.fneg(rest))


@intrinsic
def exp2_ratio(_: Any, t: Any) -> Any:
    """2^t as a numerator and a moderate denominator. A caller that divides anyway saves half the products.

    The numerator may be 0 or inf a few octaves before 2^t is, and anything for NaN.
    """
    pair = types.UniTuple(t, 2)

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        emitter = Emitter(builder, args[0].type, t.element.bitwidth)
        return context.make_tuple(
            builder, pair, emitter.exp2_ratio(args[0], has_feature(context, "avx512dq"))
        )

    return pair(t), lower


@intrinsic
def tail_ratio(_: Any, a: Any) -> Any:
    """Φ(−a)·exp(a²/2) for a ≥ 0, where Φ is the normal distribution function."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        emitter = Emitter(builder, args[0].type, a.element.bitwidth)
        scale, series = emitter.kind(_TAIL_SCALE), _tail_series(_TAIL_DEGREE[emitter.width])
        t = builder.fdiv(scale, builder.fadd(scale, args[0]))
        return builder.fmul(t, emitter.polynomial(series, builder.fsub(t, emitter.kind(_TAIL_MIDDLE))))

    return a(a), lower
