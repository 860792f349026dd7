"""What a backend provides for local response normalization.

With Σ the sum over an element's window, and Σ' the sum over its mirror image:

    s = k + scale·Σx²        y = x·s^−β        dx = dy·s^−β − 2β·scale·x·Σ'(dy·y/s)

Tensors are dense and not empty, and those of one call share a dtype and a layout. Arithmetic is in
float64 for float64 and otherwise in float32, where k is a normal positive number and β is not 0.

Sums only ever add, and skip what lies outside the window instead of multiplying it by zero. So a
large value costs its neighbours no digits, and a NaN reaches only the windows that hold it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from syncnorm.kernels.record import Record

# `result` is y, or dx where there is a `dy`. A backend appends its own fields to these.
CALL = Record("Call", "x dy result", "k scale beta")

MOST_AXES = 3


class Axis(NamedTuple):
    """One side of the window: `before` steps back and `after` steps on, each less than `length`."""

    stride: int
    length: int
    before: int
    after: int

    @property
    def period(self) -> int:
        return self.stride * self.length

    def mirrored(self) -> "Axis":
        return self._replace(before=self.after, after=self.before)


@dataclass(frozen=True)
class Box:
    """A window in a flat tensor of `elements`. Both modes and every layout come down to this."""

    elements: int
    axes: tuple[Axis, ...]  # one to MOST_AXES, by rising stride

    @property
    def inner(self) -> int:
        """This many neighbours in memory never share a window."""
        return self.axes[0].stride

    @property
    def rows(self) -> int:
        """Seen as (outer, rows, inner), windows run along the rows alone."""
        return self.axes[-1].period // self.inner


class Kernel(Protocol):
    """One direction, for one dtype and box, in a single launch."""

    alignment: int  # bytes that every tensor's address must be a multiple of

    def __init__(self, dtype: torch.dtype, box: Box, device: torch.device, backward: bool) -> None: ...

    def __call__(self, call: bytes) -> None:
        """Writes all of `result`. `call` is a packed `CALL`."""
