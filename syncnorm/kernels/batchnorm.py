"""What a backend provides for batch normalization.

Activations are dense and folded to (outer, C, inner); channels-last is inner = 1. All activations of
one call share a dtype and a layout, and none is empty. `real` below is float64 for float64 input and
float32 otherwise. Everything per channel is worked out in float64.

Forward sums, 1 + 4C doubles: the count n, then C each of high1, low1, high2, low2. With k the channel's
first unmasked element, s1 = Σ(x−k), s2 = Σ(x−k)², and cut() keeping a double's top 26 significant bits:

    high1 = cut(n·k)     low1 = fma(n, k, −high1) + s1
    high2 = cut(n·k²)    low2 = fma(n, k², −high2) + 2k·s1 + s2

The high parts add across ranks without rounding, so the totals carry Σx and Σx² to about 79 bits, and
a large mean cannot cancel the variance. From the totals, with N the global count:

    m = cut((high1 + low1)/N)    d1 = fma(−N, m, high1) + low1    d2 = fma(−N, m², high2) + low2 − 2m·d1
    mean = m + d1/N              variance = d2/N − (d1/N)², raised to 0 if negative; NaN stays NaN

float64 input has no bits to spare, so its caller supplies `centre`, C doubles close to the mean. Then
s1 and s2 are taken about the centre, k is 0 in the formulas, and the centre is added to the mean.
Where n is 0 all sums are 0. Where N is 0 the mean and variance are 0.

Saved state, 4C + 1 doubles: C each of mean, invstd = 1/√(variance + eps), gain = γ·invstd and
offset = β − (mean − real(mean))·gain; then N. Both directions compute the result before the activation
as s = fma(x − real(mean), real(gain), real(offset)), so that they agree on its sign.

Backward sums, 2C doubles: Σg and Σg·(x − mean), where g is dy after the activation and the mask.
"""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from syncnorm.kernels.record import Record

FORWARD = Record(
    "Forward",
    "outer channels inner scratch mask gates saved local total x "
    "residual y weight bias running_mean running_var batches centre unbiased",
    "slope eps momentum",
)
BACKWARD = Record(
    "Backward",
    "outer channels inner scratch mask gates saved local total x dy dx dresidual dweight dbias",
    "slope",
)

# A `momentum` that asks for the cumulative average, 1/(batches + 1).
CUMULATIVE = math.inf


@dataclass(frozen=True)
class Variant:
    """What a backend may specialise its code on."""

    dtype: torch.dtype  # int8 reaches `normalize` alone, with supplied statistics
    parameter_dtype: torch.dtype  # of weight, bias and their gradients
    buffer_dtype: torch.dtype  # of running_mean and running_var
    # A result s ≤ 0 becomes slope·s, or exactly 0 where slope is 0; its dy is treated alike.
    activated: bool
    residual: bool
    masked: bool

    @property
    def gate(self) -> Literal["none", "recomputed", "stored"]:
        """How backward learns where s ≤ 0: from x, or from the bits in `gates`."""
        if not self.activated:
            return "none"
        return "stored" if self.residual else "recomputed"


class Kernels(Protocol):
    """The primitives for one variant and folded shape. Each `call` is a packed record."""

    alignment: int  # bytes that every activation's address must be a multiple of

    def __init__(self, variant: Variant, outer: int, channels: int, inner: int, device: torch.device) -> None:
        """Compiles nothing. `outer` is 0 for an empty input, where only the per-channel work is done."""

    def scratch(self) -> Tensor:
        """float64 work space for one direction. Its first 1 + 4C values are the caller's."""

    def prepare_mask(self, mask: Tensor) -> Tensor:
        """The backend's own form of contiguous (outer, inner) booleans, for the records' `mask`."""

    def sum_input(self, call: bytes) -> None:
        """Writes the forward sums to `local`, which may be pinned host memory."""

    def normalize(self, call: bytes) -> None:
        """Writes `y` and, where given, `saved` and `gates` (a bit per element, and one spare int64).

        Statistics come from `total`, or from the running buffers where `total` is 0. With a `total`,
        `batches` (int64, optional) is incremented, and the running buffers (optional) are updated in
        each channel where N > 1 and both new values are finite in the buffers' dtype. Masked positions
        get 0. int8 is clamped and rounded half to even, with NaN as 0.
        """

    def sum_gradient(self, call: bytes) -> None:
        """Writes the backward sums to `local`; `dweight` and `dbias`, each optional, come from them."""

    def propagate(self, call: bytes) -> None:
        """Writes `dx` and `dresidual` = g, each optional.

        dx = gain·(g − Σg/N − (x − mean)·invstd²·Σg(x − mean)/N) with the sums in `total`, or gain·g
        whatever x holds where `total` is 0. Masked positions get 0.
        """
