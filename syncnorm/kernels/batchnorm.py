"""What a backend provides for batch normalization.

Tensors are dense and folded to (outer, C, inner); channels-last is inner = 1. All those of
one call share a dtype and a layout, and none is empty. `real` below is float64 for float64 input and
float32 otherwise. Everything per channel is worked out in float64.

Forward sums: the count n, then rows of C doubles that add across ranks. They are taken about `centre`,
C doubles close to the mean, or about 0 where there is none. float64 input always has one. Where n is 0
all sums are 0, and where the global count N is 0 so are the mean and variance. A backend sums
s1 = Σ(x−k) and s2 = Σ(x−k)² about some k near its own data, and then keeps a large mean from cancelling
the variance in one of two ways:

- Two rows, Σx and Σx². If there is no centre and a channel's mean² exceeds 2²⁶·(variance + eps), n is
  written as infinity, and the caller starts again with a centre. The host must wait to see that.
- Four rows, with cut() keeping a double's top 26 significant bits:

      low1 = fma(n, k, −high1) + s1                 high1 = cut(n·k)
      low2 = fma(n, k², −high2) + 2k·s1 + s2        high2 = cut(n·k²)

  in the order low1, low2, high1, high2. The high parts add without rounding, so the totals carry Σx and
  Σx² to about 79 bits. With a centre, k is the centre itself and counts as 0. From the totals:

      m = cut((high1 + low1)/N)   d1 = fma(−N, m, high1) + low1   d2 = fma(−N, m², high2) + low2 − 2m·d1
      mean = m + d1/N             variance = d2/N − (d1/N)²

A negative variance is raised to 0, and one that overflowed is NaN.

Saved state, 4C + 1 doubles: C each of mean, invstd = 1/√(variance + eps), gain = γ·invstd and
offset = β − (mean − real(mean))·gain; then N. Both directions compute the result before the activation
as s = fma(x − real(mean), real(gain), real(offset)) + residual, so that they agree on it to the bit.

Activations are torch's, at their kinks and for NaN and inf too. A gate is closed where s ≤ 0, and for
relu6 also where s ≥ 6; there dy is multiplied by `slope`, or is exactly 0 if that is 0. The records'
`slope` is 0 for all but leaky_relu. With a residual, backward reads a gate from its bit in `gates`, but a
curve needs the `residual` again.

Backward sums, 2C doubles: Σg and Σg·(x − mean), where g is dy after the activation and the mask.
"""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from syncnorm.kernels.record import Record

# The addresses come first, since they alone change between the calls of one plan.
FORWARD = Record(
    "Forward",
    "scratch local total mask gates saved x residual y weight bias running_mean running_var batches centre "
    "outer channels inner unbiased",
    "slope eps momentum",
)
BACKWARD = Record(
    "Backward",
    "scratch local total mask gates saved x dy dx dresidual dweight dbias residual outer channels inner",
    "slope",
)

# A `momentum` that asks for the cumulative average, 1/(batches + 1).
CUMULATIVE = math.inf

# The activations with two slopes, which a bit tells apart, and the others.
GATED = ("relu", "leaky_relu", "relu6")
CURVED = ("silu", "gelu", "gelu_tanh", "hardswish", "mish")


@dataclass(frozen=True)
class Variant:
    """What a backend may specialise its code on."""

    dtype: torch.dtype  # int8 reaches `normalize` alone, with supplied statistics
    parameter_dtype: torch.dtype  # of weight, bias and their gradients
    buffer_dtype: torch.dtype  # of running_mean and running_var
    activation: str | None  # one of GATED or CURVED
    residual: bool
    masked: bool

    @property
    def gate(self) -> Literal["none", "recomputed", "stored"]:
        """How backward learns the activation's slope: from s worked out again, or from `gates`."""
        if self.activation is None:
            return "none"
        return "stored" if self.residual and self.activation in GATED else "recomputed"


class Kernels(Protocol):
    """The primitives for one variant and folded shape. Each `call` is a packed record."""

    alignment: int  # bytes that every activation's address must be a multiple of
    sum_rows: int  # 2 or 4, in the forward sums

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
        whatever x holds where `total` is 0. Masked positions get 0. `dresidual` is given only where g
        differs from dy, and for a curve only with a residual.
        """
