"""The arguments of a call, and everything that must be true of them before a kernel sees it."""

import math
import operator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from syncnorm.kernels.lrn import MOST_AXES

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (int, np.integer, torch.SymInt)
_NUMBERS = (float, np.floating, torch.SymFloat, *_INTEGERS)
_LARGEST_BETA = 1e6


class Settings(NamedTuple):
    before: int  # the window runs from this many places back
    after: int  # to this many places on
    alpha: float
    beta: float
    k: float
    within: bool

    def axes(self, x: Tensor) -> list[int]:
        return list(range(2, x.dim())) if self.within else [1]

    def scale(self, x: Tensor) -> float:
        """α over the number of places in a window, padding included."""
        return self.alpha / (self.before + 1 + self.after) ** len(self.axes(x))


def settings_of(size: int, alpha: float, beta: float, k: float, mode: str, window: str) -> Settings:
    for name, value in ("alpha", alpha), ("beta", beta), ("k", k):
        if not isinstance(value, _NUMBERS):
            raise TypeError(f"{name} must be a number, not {value!r}")
    if not isinstance(size, _INTEGERS):
        raise TypeError(f"size must be an integer, not {size!r}")
    size = operator.index(size)
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    if not (0 < k < math.inf and 0 <= alpha < math.inf):
        raise ValueError(
            "k must be positive, alpha must not be negative and both must be finite, so that the divisor "
            f"(k + alpha·mean(x²))^beta is positive for every input, but k={k} and alpha={alpha}"
        )
    if not -_LARGEST_BETA <= beta <= _LARGEST_BETA:
        raise ValueError(f"beta must lie within ±{_LARGEST_BETA:g}, not {beta}")
    if mode not in ("across", "within"):
        raise ValueError(f"mode must be 'across' or 'within', not {mode!r}")
    if window not in ("torch", "caffe"):
        raise ValueError(f"window must be 'torch' or 'caffe', not {window!r}")
    before = size // 2 if window == "torch" else (size - 1) // 2
    return Settings(before, size - 1 - before, float(alpha), float(beta), float(k), mode == "within")


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """What arithmetic on `dtype` is done in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_input(x: Tensor, settings: Settings) -> None:
    if x.is_nested or x.layout != torch.strided:
        raise TypeError("local response norm needs an ordinary dense tensor, not a sparse or nested one")
    if x.dtype not in _FLOATS:
        raise TypeError(f"the input must be float32, float64, float16 or bfloat16, not {x.dtype}")
    if x.dim() < 3:
        raise ValueError(f"expected an input (N, C, ...) of 3 or more dimensions, not {tuple(x.shape)}")
    if settings.within and x.dim() > 2 + MOST_AXES:
        raise ValueError(f"mode='within' takes at most {MOST_AXES} spatial axes, not {tuple(x.shape)}")
    real = torch.finfo(real_dtype(x.dtype))
    k, alpha, beta = settings.k, settings.alpha, settings.beta
    fits = real.tiny <= k <= real.max and 2 * alpha * max(1.0, abs(beta)) <= real.max
    if not fits or -beta * math.log2(k) >= math.log2(real.max) - 1:
        raise ValueError(
            f"k={k}, alpha={alpha} and beta={beta} put the divisor outside the range of {real.dtype}, "
            f"in which {x.dtype} input is normalized"
        )
