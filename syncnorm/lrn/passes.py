"""Folds a call's window and layout into a box, and runs a kernel on it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from syncnorm import kernels
from syncnorm.kernels.lrn import CALL, Axis, Box, Kernel
from syncnorm.layout import Layout
from syncnorm.lrn.checks import Settings, check_input


@dataclass(frozen=True, slots=True)
class _Plan:
    layout: Layout
    kernel: Kernel | None  # None for an empty input
    reals: tuple[float, float, float]


def _box(x: Tensor, layout: Layout, settings: Settings) -> Box:
    axes = []
    for axis in settings.axes(x):
        length = x.shape[axis]
        before, after = min(settings.before, length - 1), min(settings.after, length - 1)
        if before or after:
            axes.append(Axis(layout.strides[axis], length, before, after))
    return Box(x.numel(), tuple(sorted(axes)) or (Axis(1, 1, 0, 0),))


def _plan(x: Tensor, settings: Settings, backward: bool) -> _Plan:
    check_input(x, settings)
    layout, backend = Layout.of(x), kernels.load("lrn", x.device)
    kernel = backend.Kernel(x.dtype, _box(x, layout, settings), x.device, backward) if x.numel() else None
    return _Plan(layout, kernel, (settings.k, settings.scale(x), settings.beta))


def run(x: Tensor, dy: Tensor | None, settings: Settings) -> Tensor:
    """y, or dx if there is a `dy`. Either has the strides of `torch.empty_like(x)`."""
    key = settings, x.shape, x.stride(), x.dtype, x.device, dy is None
    plan = kernels.plans.get(key) or kernels.remember(key, _plan(x, settings, dy is not None))
    if dy is not None and (dy.shape != x.shape or dy.dtype is not x.dtype or dy.device != x.device):
        raise RuntimeError(
            "the input that local response norm saved came back with another shape, dtype or device"
        )
    result, kernel = torch.empty_like(x), plan.kernel
    if kernel is not None:
        x = plan.layout.conform(x, kernel.alignment)
        dy = None if dy is None else plan.layout.conform(dy, kernel.alignment)
        kernel(CALL.pack(x.data_ptr(), 0 if dy is None else dy.data_ptr(), result.data_ptr(), *plan.reals))
    return result
