"""Folds a call's window and layout into a box, and runs a kernel on it."""

from typing import NamedTuple

import torch
from torch import Tensor

from syncnorm import kernels
from syncnorm.inputs import describe
from syncnorm.kernels.lrn import CALL, Axis, Box, Kernel
from syncnorm.layout import Layout
from syncnorm.lrn.checks import Settings, check_input


class _Plan(NamedTuple):
    layout: Layout
    kernel: Kernel | None  # None for an empty input
    constants: tuple[float, float, float]
    needs_copies: bool


def _box(x: Tensor, layout: Layout, settings: Settings) -> Box:
    axes = []
    for axis in settings.axes(x):
        length = x.shape[axis]
        before, after = min(settings.before, length - 1), min(settings.after, length - 1)
        if before or after:
            axes.append(Axis(layout.strides[axis], length, before, after))
    return Box(x.numel(), tuple(sorted(axes)) or (Axis(1, 1, 0, 0),))


def _plan(x: Tensor, dy: Tensor | None, settings: Settings) -> _Plan:
    check_input(x, settings)
    if dy is not None and (dy.shape, dy.dtype, dy.device) != (x.shape, x.dtype, x.device):
        raise RuntimeError(
            "the input that local response norm saved came back with another shape, dtype or device"
        )
    layout, backend = Layout.of(x), kernels.load("lrn", x.device)
    kernel = (
        backend.Kernel(x.dtype, _box(x, layout, settings), x.device, dy is not None) if x.numel() else None
    )
    fits = kernel is None or all(layout.fits(one, kernel.alignment) for one in (x, dy) if one is not None)
    return _Plan(layout, kernel, (settings.k, settings.scale(x), settings.beta), not fits)


def run(x: Tensor, dy: Tensor | None, settings: Settings) -> Tensor:
    """y, or dx if there is a `dy`. Either has the strides of `torch.empty_like(x)`."""
    description, addresses = describe((x, dy))
    if description is None:
        raise TypeError("local response norm needs an ordinary dense tensor, not a sparse or nested one")
    key = description, settings
    layout, kernel, constants, needs_copies = kernels.plans.get(key) or kernels.remember(
        key, _plan(x, dy, settings)
    )
    result = torch.empty_strided(layout.shape, layout.strides, dtype=x.dtype, device=x.device)
    if kernel is not None:
        if needs_copies:
            copies = tuple(None if one is None else layout.conform(one, kernel.alignment) for one in (x, dy))
            addresses = describe(copies)[1]
        kernel(CALL.pack(*addresses, result.data_ptr(), *constants))
    return result
