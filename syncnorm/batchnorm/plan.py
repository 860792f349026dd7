"""A checked kind of call, with its layout and kernels."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from syncnorm import kernels
from syncnorm.batchnorm.checks import Settings, check_call
from syncnorm.kernels.batchnorm import CUMULATIVE, Kernels, Variant
from syncnorm.layout import Layout


@dataclass(frozen=True, slots=True)
class Plan:
    settings: Settings
    variant: Variant
    layout: Layout
    kernels: Kernels
    device: torch.device
    input_kind: tuple[int, torch.dtype, int]  # size, dtype and device index
    shape: tuple[int, int, int]
    scalars: tuple[bool, float, float, float]  # the end of the forward record
    gate_words: int
    irregular: bool  # x has gaps or overlaps, or a parameter has
    # `torch.empty_like` is the quickest way to allocate.
    like_saved: Tensor
    like_parameter: Tensor


class Recent:
    """A layer's last plain eager call. Most calls repeat it, and one guard then stands for all the checks."""

    __slots__ = ("call",)

    def __init__(self) -> None:
        self.call: tuple[Any, Any, Any] = None, None, None  # its form, its guard and its plan


def gate_words(x: Tensor, residual: bool, slope: float | None) -> int:
    """The int64 words that backward needs to know where the activation closed."""
    return x.numel() // 64 + 2 if residual and slope is not None else 0


@lru_cache(maxsize=256)
def _template(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


def plan_for(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    batches: Tensor | None,
    settings: Settings,
) -> Plan:
    # The key holds all that the checks read. It is spelled out because it is built on every call.
    key = (
        settings, x.shape, x.stride(), x.dtype, x.device,
        weight is None or (weight.numel(), weight.stride(), weight.dtype, weight.get_device()),
        bias is None or (bias.numel(), bias.stride(), bias.dtype, bias.get_device()),
        mean is None or (mean.numel(), mean.stride(), mean.dtype, mean.get_device(), mean.requires_grad),
        var is None or (var.numel(), var.stride(), var.dtype, var.get_device(), var.requires_grad),
        batches is None or (batches.numel(), batches.dtype, batches.get_device()),
        residual is None or (residual.shape, residual.layout, residual.dtype, residual.device),
        mask is None or (mask.shape, mask.layout, mask.dtype, mask.device),
    )  # fmt: skip
    plan = kernels.plans.get(key)
    if plan is not None:
        return plan
    check_call(x, weight, bias, residual, mask, mean, var, batches, settings)
    usual = torch.float64 if x.dtype == torch.float64 else torch.float32
    parameters = [tensor for tensor in (weight, bias) if tensor is not None]
    layout = Layout.of(x)
    variant = Variant(
        dtype=x.dtype,
        parameter_dtype=parameters[0].dtype if parameters else usual,
        buffer_dtype=usual if mean is None else mean.dtype,
        activated=settings.slope is not None,
        leaky=bool(settings.slope),
        residual=residual is not None,
        masked=mask is not None and layout.outer > 0,
    )
    shape = layout.outer, layout.channels, layout.inner
    momentum = CUMULATIVE if settings.momentum is None else settings.momentum
    plan = Plan(
        settings,
        variant,
        layout,
        kernels.load("batchnorm", x.device).Kernels(variant, *shape, x.device),
        x.device,
        (x.numel(), x.dtype, x.get_device()),
        shape,
        (bool(settings.unbiased), settings.slope or 0.0, settings.eps, momentum),
        gate_words(x, variant.residual, settings.slope),
        x.stride() != layout.strides
        or any(tensor is not None and not tensor.is_contiguous() for tensor in (weight, bias, mean, var)),
        _template(1 + 4 * layout.channels, torch.float64, x.device),
        _template(layout.channels, variant.parameter_dtype, x.device),
    )
    return kernels.remember(key, plan)
