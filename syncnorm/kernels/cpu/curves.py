"""The activations whose slope varies. Each takes s and dy, and gives y and dy·dy/ds.

A kernel uses one of the two results, and LLVM drops the other. Both are finite wherever s is.
"""

import math

from syncnorm.kernels.cpu.runtime import helper
from syncnorm.kernels.cpu.simd import Vec, absolute, fma, select
from syncnorm.kernels.cpu.simd_math import exp2_ratio, tail_ratio

_DECAY = -1 / math.log(2)  # exp(−x) = 2^(decay·x)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
# ½(1 + tanh u) = σ(2u), and in GELU's approximation 2u = linear·s + cubic·s³.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_FLAT_SQUARE = 1e4  # an s² at which σ has long been 0 or 1


@helper
def straight(s: Vec, dy: Vec) -> tuple[Vec, Vec]:
    return s, dy


@helper
def silu(s: Vec, dy: Vec) -> tuple[Vec, Vec]:
    top, bottom = exp2_ratio(s * _DECAY)
    share = bottom / (bottom + top)
    return s * share, dy * share * fma(s, 1.0 - share, 1.0)


@helper
def gelu(s: Vec, dy: Vec) -> tuple[Vec, Vec]:
    top, bottom = exp2_ratio(s * (_DECAY / 2) * s)
    bell = top / bottom
    tail = bell * tail_ratio(absolute(s))
    share = select(s < 0.0, tail, 1.0 - tail)
    return s * share, dy * fma(s * _NORMAL_PEAK, bell, share)


@helper
def gelu_tanh(s: Vec, dy: Vec) -> tuple[Vec, Vec]:
    square = select(s * s < _FLAT_SQUARE, s * s, _FLAT_SQUARE)
    top, bottom = exp2_ratio(s * fma(square, _CUBIC * _DECAY, _LINEAR * _DECAY))
    share = bottom / (bottom + top)
    # 1 − share would cancel, and the slope of the cubic would multiply the error.
    rest = select(s < 0.0, 1.0 - share, top / (bottom + top))
    return s * share, dy * fma(s * share * rest, fma(square, 3 * _CUBIC, _LINEAR), share)


@helper
def hardswish(s: Vec, dy: Vec) -> tuple[Vec, Vec]:
    low, high = s <= -3.0, s >= 3.0
    share = select(low, 0.0, select(high, 1.0, (s + 3.0) * (1 / 6)))
    return s * share, select(low, 0.0, select(s < 3.0, dy * fma(s, 1 / 3, 0.5), dy))


@helper
def mish(s: Vec, dy: Vec) -> tuple[Vec, Vec]:
    # With exp(s) = a/b, tanh(softplus(s)) = n/(n + 2b²), where n = a·(a + 2b).
    top, bottom = exp2_ratio(absolute(s) * _DECAY)
    a, b = select(s < 0.0, top, bottom), select(s < 0.0, bottom, top)
    n = a * fma(b, 2.0, a)
    whole = fma(b + b, b, n)
    share, ratio = n / whole, (b + b) / whole
    return s * share, dy * fma(s, a * (a + b) * (ratio * ratio), share)


BY_NAME = {curve.__name__: curve for curve in (silu, gelu, gelu_tanh, hardswish, mish)}
