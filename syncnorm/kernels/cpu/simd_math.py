"""Exponentials and the normal distribution on vectors. The C library takes one element at a time."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from syncnorm.kernels.cpu.simd import call_llvm, mangle


def shortened(series: list[float], terms: int, low: float, high: float) -> list[float]:
    """The same function on [low, high] in fewer terms, with the error spread evenly and none at 0."""
    rest = Polynomial(series[1:]).convert(kind=Chebyshev, domain=(low, high)).truncate(terms - 1)
    return [series[0], *rest.convert(kind=Polynomial).coef.astype(float)]


# 2^r = Σ c·rⁱ, by width.
_EXP2_SERIES = [math.log(2) ** i / math.factorial(i) for i in range(14)]
_EXP2 = {32: shortened(_EXP2_SERIES, 7, -0.5, 0.5), 64: _EXP2_SERIES}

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

    def limit(self, value: ir.Value, symbol: str, bound: float) -> ir.Value:
        """`value` where it is "<" or ">" `bound`, and otherwise `bound`."""
        within = self.builder.fcmp_ordered(symbol, value, self.kind(bound))
        return self.builder.select(within, value, self.kind(bound))

    def polynomial(self, coefficients: list[float], x: ir.Value) -> ir.Value:
        total = self.kind(float(coefficients[-1]))
        for coefficient in reversed(coefficients[:-1]):
            total = self.call("fma", total, x, self.kind(float(coefficient)))
        return total

    def exp2(self, biased: ir.Value, fraction: ir.Value) -> ir.Value:
        """2^(biased − bias + fraction), for a fraction within ±0.5. The extreme exponents give 0 and inf."""
        builder = self.builder
        bits = builder.shl(builder.bitcast(biased, self.integers), self.integers(self.format.nmant))
        return builder.fmul(self.polynomial(_EXP2[self.width], fraction), builder.bitcast(bits, self.kind))

    def decay(self, x: ir.Value) -> ir.Value:
        rate = self.kind(-1 / math.log(2))
        x = self.limit(x, "<", (self.format.maxexp - 1) * math.log(2))
        biased = self.call("fma", x, rate, self.bias)
        return self.exp2(biased, self.call("fma", x, rate, self.builder.fsub(self.bias, biased)))

    def tail_ratio(self, a: ir.Value) -> ir.Value:
        builder, scale = self.builder, self.kind(_TAIL_SCALE)
        t, series = builder.fdiv(scale, builder.fadd(scale, a)), _tail_series(_TAIL_DEGREE[self.width])
        return builder.fmul(t, self.polynomial(series, builder.fsub(t, self.kind(_TAIL_MIDDLE))))


def _emitted(step: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, _, args: step(
        Emitter(builder, args[0].type, vector.element.bitwidth), args[0]
    )


@intrinsic
def decay(_: Any, x: Any) -> Any:
    """exp(−x) for x ≥ 0. It is exactly 0 where it would be far from normal, and for NaN."""
    return _emitted(Emitter.decay, x)


@intrinsic
def tail_ratio(_: Any, a: Any) -> Any:
    """Φ(−a)·exp(a²/2) for a ≥ 0, where Φ is the normal distribution function."""
    return _emitted(Emitter.tail_ratio, a)
