"""A checked kind of call, with its layout and kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from syncnorm import kernels, tracing
from syncnorm.batchnorm.checks import Options, Settings, check_call
from syncnorm.batchnorm.peers import Route, route
from syncnorm.kernels import Reader
from syncnorm.kernels.batchnorm import BACKWARD, CUMULATIVE, FORWARD, Kernels, Variant
from syncnorm.kernels.record import Record
from syncnorm.layout import Layout, has_memory

Allocator = Callable[[], Tensor]


@dataclass(frozen=True, slots=True)
class Plan:
    """What the passes read on every call is repeated at the top level, since each hop misses the cache."""

    settings: Settings
    variant: Variant
    layout: Layout
    kernels: Kernels
    device: torch.device
    types: tuple[type, ...]  # kept alive, since the plan's key holds their addresses
    irregular: bool  # a kernel cannot take some tensor as it is
    differentiable: bool
    batch_statistics: bool
    centred: bool  # the sums are always taken about the mean
    gate_words: int
    describe: Reader
    regular_pair: bytes  # the description of an x and a dy that backward can read as they are
    forward_record: Reader
    backward_record: Reader
    forward_route: Route
    backward_route: Route
    new_activation: Allocator | None  # None where it takes `torch.empty_like(x)`
    new_saved: Allocator
    new_parameter: Allocator

    def check_saved(self, x: Tensor) -> None:
        """Hooks may change what autograd saves."""
        if (x.shape, x.dtype, x.device) != (self.layout.shape, self.variant.dtype, self.device):
            raise RuntimeError("the input that batch norm saved came back with another size, dtype or device")

    def frozen_relu(self) -> "Plan":
        """A plan whose backward has fixed statistics, and gives 0 where the activation is closed."""
        return replace(
            self, batch_statistics=False, backward_record=_record(BACKWARD, self.layout, slope=0.0)
        )


def _record(kind: Record, layout: Layout, **fields: float) -> Reader:
    blank = kind.blank(outer=layout.outer, channels=layout.channels, inner=layout.inner, **fields)
    return kernels.dlpack().fill_in(blank)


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
    mean: Any,
    var: Any,
    batches: Tensor | None,
    options: Options,
) -> Plan:
    # The key holds all that the checks read, but for whether a buffer requires a gradient.
    key = kernels.dlpack().describe(x, weight, bias, residual, mask, mean, var, batches), options
    plan = kernels.plans.get(key)
    if plan is not None and (mean is None or not (mean.requires_grad or var.requires_grad)):
        return plan
    tensors = x, weight, bias, residual, mask, mean, var, batches
    if any(isinstance(option, Tensor) for option in options):  # its value may change while its hash stays
        numbers: Any = tuple(option.item() if isinstance(option, Tensor) else option for option in options)
        return plan_for(*tensors, numbers)
    check_call(*tensors, Settings(*options))
    return kernels.remember(key, _new_plan(tensors, Settings(*options), key[0] is not None))


def _new_plan(tensors: tuple[Any, ...], settings: Settings, described: bool) -> Plan:
    x, weight, bias, residual, mask, mean, var, batches = tensors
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
    activations = [tensor for tensor in (x, residual) if tensor is not None]
    vectors = [tensor for tensor in (weight, bias, mean, var, batches) if tensor is not None]
    regular = (
        described
        and all(layout.fits(tensor, backend.alignment) for tensor in activations)
        and all(has_memory(tensor) and tensor.is_contiguous() for tensor in vectors)
    )
    forward_record = _record(
        FORWARD,
        layout,
        unbiased=bool(settings.unbiased),
        slope=settings.slope or 0.0,
        eps=settings.eps,
        momentum=CUMULATIVE if settings.momentum is None else settings.momentum,
    )
    quick = tracing.quick_allocator(x.shape, layout.strides, x.dtype, x.device)
    return Plan(
        settings,
        variant,
        layout,
        backend,
        x.device,
        types=tuple(map(type, tensors)),
        irregular=not regular,
        differentiable=x.dtype != torch.int8,
        batch_statistics=settings.batch_statistics,
        centred=x.dtype == torch.float64,
        gate_words=gate_words(x) if variant.gate == "stored" else 0,
        describe=kernels.dlpack().describe,
        regular_pair=kernels.dlpack().describe(x, x) if regular else b"",
        forward_record=forward_record,
        backward_record=_record(BACKWARD, layout, slope=settings.slope or 0.0),
        forward_route=route("forward", 1 + backend.sum_rows * layout.channels, x.device),
        backward_route=route("backward", 2 * layout.channels, x.device),
        new_activation=quick if type(x) is Tensor else None,
        new_saved=_vector_allocator(1 + 4 * layout.channels, torch.float64, x.device),
        new_parameter=_vector_allocator(layout.channels, variant.parameter_dtype, x.device),
    )
