"""Folds a call's window and layout into a box, and runs a kernel on it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from syncnorm import kernels
from syncnorm.kernels import Reader
from syncnorm.kernels.lrn import CALL, Axis, Box, Kernel
from syncnorm.layout import Layout
from syncnorm.lrn.checks import Settings, check_input


@dataclass(frozen=True, slots=True)
class _Plan:
    layout: Layout
    kernel: Kernel | None  # None for an empty input
    record: Reader
    irregular: bool  # a tensor must be copied before the kernel can read it
    types: tuple[type, type]  # kept alive, since the plan's key holds their addresses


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
    record = CALL.blank(k=settings.k, scale=settings.scale(x), beta=settings.beta)
    regular = kernel is None or all(layout.fits(one, kernel.alignment) for one in (x, dy) if one is not None)
    return _Plan(layout, kernel, kernels.dlpack().fill_in(record), not regular, (type(x), type(dy)))


def run(x: Tensor, dy: Tensor | None, settings: Settings) -> Tensor:
    """y, or dx if there is a `dy`. Either has the strides of `torch.empty_like(x)`."""
    key = kernels.dlpack().describe(x, dy), settings
    plan = kernels.plans.get(key) or kernels.remember(key, _plan(x, dy, settings))
    result, kernel = torch.empty_like(x), plan.kernel
    if kernel is not None:
        if plan.irregular:
            x = plan.layout.conform(x, kernel.alignment)
            dy = None if dy is None else plan.layout.conform(dy, kernel.alignment)
        kernel(plan.record(x, dy, result))
    return result
