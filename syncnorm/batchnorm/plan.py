"""A checked kind of call, with its layout and kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from syncnorm import kernels, tracing
from syncnorm.batchnorm.checks import Settings, check_call
from syncnorm.batchnorm.peers import Route, route
from syncnorm.kernels.batchnorm import CUMULATIVE, Kernels, Variant
from syncnorm.layout import Layout

Allocator = Callable[[], Tensor]


@dataclass(frozen=True, slots=True)
class Plan:
    """What the passes read on every call is repeated at the top level, since each hop misses the cache."""

    settings: Settings
    variant: Variant
    layout: Layout
    kernels: Kernels
    device: torch.device
    input_kind: tuple[int, torch.dtype, int]  # size, dtype and device index
    shape: tuple[int, int, int]
    strides: tuple[int, ...]
    alignment: int
    irregular: bool  # x has gaps or overlaps, or a parameter has
    differentiable: bool
    batch_statistics: bool
    centred: bool  # the sums are always taken about the mean
    unbiased: bool
    slope: float
    eps: float
    momentum: float
    gate_words: int
    forward_route: Route
    backward_route: Route
    new_activation: Allocator | None  # None where it takes `torch.empty_like(x)`
    new_saved: Allocator
    new_parameter: Allocator


class Recent:
    """A layer's last eager call. Most calls repeat it, and one guard then stands for all the checks."""

    __slots__ = ("call",)

    def __init__(self) -> None:
        self.call: tuple[Any, Any, Any] = None, None, None  # its form, its guard and its plan


@lru_cache(maxsize=256)
def recent_like(*kind: Any) -> Recent:
    """For calls that belong to no layer."""
    return Recent()


def gate_words(x: Tensor) -> int:
    """The int64 words that tell backward where the activation closed, if a residual was added."""
    return x.numel() // 64 + 2


@lru_cache(maxsize=256)
def _template(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


def _vector_allocator(size: int, dtype: torch.dtype, device: torch.device) -> Allocator:
    quick = tracing.quick_allocator((size,), (1,), dtype, device)
    return quick or partial(torch.empty_like, _template(size, dtype, device))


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
    try:
        key = (
            settings, type(x), x.shape, x.stride(), x.dtype, x.device,
            weight is None or (weight.numel(), weight.stride(), weight.dtype, weight.get_device()),
            bias is None or (bias.numel(), bias.stride(), bias.dtype, bias.get_device()),
            mean is None or (mean.numel(), mean.stride(), mean.dtype, mean.get_device(), mean.requires_grad),
            var is None or (var.numel(), var.stride(), var.dtype, var.get_device(), var.requires_grad),
            batches is None or (batches.numel(), batches.dtype, batches.get_device()),
            residual is None or (residual.shape, residual.layout, residual.dtype, residual.device),
            mask is None or (mask.shape, mask.layout, mask.dtype, mask.device),
        )  # fmt: skip
    except (AttributeError, RuntimeError):  # not a dense tensor, which the checks say more plainly
        check_call(x, weight, bias, residual, mask, mean, var, batches, settings)
        raise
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
    backend: Kernels = kernels.load("batchnorm", x.device).Kernels(variant, *shape, x.device)
    quick = tracing.quick_allocator(x.shape, layout.strides, x.dtype, x.device)
    plan = Plan(
        settings,
        variant,
        layout,
        backend,
        x.device,
        input_kind=(x.numel(), x.dtype, x.get_device()),
        shape=shape,
        strides=layout.strides,
        alignment=backend.alignment,
        irregular=x.stride() != layout.strides
        or any(tensor is not None and not tensor.is_contiguous() for tensor in (weight, bias, mean, var)),
        differentiable=x.dtype != torch.int8,
        batch_statistics=settings.batch_statistics,
        centred=x.dtype == torch.float64,
        unbiased=bool(settings.unbiased),
        slope=settings.slope or 0.0,
        eps=settings.eps,
        momentum=CUMULATIVE if settings.momentum is None else settings.momentum,
        gate_words=gate_words(x) if variant.gate == "stored" else 0,
        forward_route=route("forward", 1 + backend.sum_rows * layout.channels, x.device),
        backward_route=route("backward", 2 * layout.channels, x.device),
        new_activation=quick if type(x) is Tensor else None,
        new_saved=_vector_allocator(1 + 4 * layout.channels, torch.float64, x.device),
        new_parameter=_vector_allocator(layout.channels, variant.parameter_dtype, x.device),
    )
    return kernels.remember(key, plan)
