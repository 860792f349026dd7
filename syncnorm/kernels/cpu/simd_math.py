"""Exponentials and the normal distribution on vectors. The C library takes one element at a time."""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from syncnorm.kernels.cpu.simd import call_llvm, has_feature, mangle


def shortened(series: list[float], terms: int, low: float, high: float) -> list[float]:
    """The same function on [low, high] in fewer terms, with the error spread evenly and none at 0."""
    rest = Polynomial(series[1:]).convert(kind=Chebyshev, domain=(low, high)).truncate(terms - 1)
    return [series[0], *rest.convert(kind=Polynomial).coef.astype(float)]


# 2^r = Σ c·rⁱ. Each table is by width.
EXP2_SERIES = [math.log(2) ** i / math.factorial(i) for i in range(14)]
_QUICK_EXP2 = {32: shortened(EXP2_SERIES, 6, -0.5, 0.5), 64: EXP2_SERIES}

_TAIL_SCALE, _TAIL_MIDDLE, _TAIL_END = 4.0, 0.625, 12.0
_TAIL_DEGREE = {32: 8, 64: 18}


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

    def limit_exponent(self, value: ir.Value) -> ir.Value:
        """Within the range of `power_of_two`, even if it was NaN."""
        top = self.format.maxexp
        for symbol, limit in ("<", self.kind(float(top))), (">", self.kind(1.0 - top)):
            value = self.builder.select(self.builder.fcmp_ordered(symbol, value, limit), value, limit)
        return value

    def polynomial(self, coefficients: list[float], x: ir.Value) -> ir.Value:
        total = self.kind(float(coefficients[-1]))
        for coefficient in reversed(coefficients[:-1]):
            total = self.call("fma", total, x, self.kind(float(coefficient)))
        return total

    def power_of_two(self, biased: ir.Value) -> ir.Value:
        """2^(biased − bias). The extreme exponents give 0 and inf."""
        bits = self.builder.shl(self.builder.bitcast(biased, self.integers), self.integers(self.format.nmant))
        return self.builder.bitcast(bits, self.kind)

    def exp2(self, t: ir.Value, has_avx512: bool) -> ir.Value:
        builder = self.builder
        if has_avx512 and self.width == 32:  # takes a seventh off SiLU's kernels
            name, word = "llvm.x86.avx512.mask.{}.ps.512", ir.IntType(32)
            nearest, unmasked = word(8), (t, ir.IntType(16)(-1), word(4))
            rest = call_llvm(builder, name.format("reduce"), self.kind, t, nearest, *unmasked)
            parts = self._exp2_near_zero(rest), builder.fsub(t, rest)
            return call_llvm(builder, name.format("scalef"), self.kind, *parts, *unmasked)
        t = self.limit_exponent(t)
        biased = builder.fadd(t, self.bias)
        rest = builder.fsub(t, builder.fsub(biased, self.bias))
        return builder.fmul(self._exp2_near_zero(rest), self.power_of_two(biased))

    def _exp2_near_zero(self, r: ir.Value) -> ir.Value:
        """In pairs of terms, which halves the chain of steps that wait for each other."""
        series, square = _QUICK_EXP2[self.width], self.builder.fmul(r, r)
        pairs = [self.polynomial(series[at : at + 2], r) for at in range(0, len(series), 2)]
        return functools.reduce(lambda total, pair: self.call("fma", total, square, pair), reversed(pairs))


@intrinsic
def exp2(_: Any, t: Any) -> Any:
    """2^t, to within about three roundings. It may be 0 where it would be subnormal, and anything for NaN."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        emitter = Emitter(builder, args[0].type, t.element.bitwidth)
        return emitter.exp2(args[0], has_feature(context, "avx512dq"))

    return t(t), lower


@intrinsic
def tail_ratio(_: Any, a: Any) -> Any:
    """Φ(−a)·exp(a²/2) for a ≥ 0, where Φ is the normal distribution function."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        emitter = Emitter(builder, args[0].type, a.element.bitwidth)
        scale, middle = emitter.kind(_TAIL_SCALE), emitter.kind(_TAIL_MIDDLE)
        t, series = (
            builder.fdiv(scale, builder.fadd(scale, args[0])),
            _tail_series(_TAIL_DEGREE[emitter.width]),
        )
        return builder.fmul(t, emitter.polynomial(series, builder.fsub(t, middle)))

    return a(a), lower
