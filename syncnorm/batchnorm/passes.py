"""Both directions of the layer: reduce locally, exchange once, apply locally.

This is the only place where kernels meet transports. Records are spelled out in line, with 0 for an
absent tensor, because on small inputs every Python call shows in the time.
"""

import ctypes
import math
from typing import NoReturn

import torch
from torch import Tensor

from syncnorm.batchnorm.plan import Plan
from syncnorm.batchnorm.site import Site
from syncnorm.comm import Group
from syncnorm.kernels.batchnorm import BACKWARD, FORWARD

# Whom a synchronized call exchanges with, and under what name.
Peers = tuple[Site, Group]

_NEEDS_CENTRE = math.inf


def _refuse_freed() -> NoReturn:
    raise ValueError("a parameter or buffer of batch norm has no memory: was its storage freed?")


def _prepare_mask(plan: Plan, mask: Tensor) -> Tensor | None:
    return plan.kernels.prepare_mask(plan.layout.fold_positions(mask)) if plan.variant.masked else None


def forward(
    plan: Plan,
    peers: Peers | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    keep_state: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output and, with `keep_state`, the per-channel state and the gates that backward needs."""
    kernels, layout, settings = plan.kernels, plan.layout, plan.settings
    address = x.data_ptr()
    if plan.irregular or not address or address % kernels.alignment:
        x = layout.conform(x, kernels.alignment)
        address = x.data_ptr()
        weight, bias, running_mean, running_var = (
            None if tensor is None else tensor.contiguous()
            for tensor in (weight, bias, running_mean, running_var)
        )
    if residual is not None:
        residual = layout.conform(residual, kernels.alignment)
    y, saved, gates, scratch = torch.empty_like(x), None, None, kernels.scratch()
    if keep_state:
        saved = torch.empty_like(plan.like_saved)
        gates = x.new_empty(plan.gate_words, dtype=torch.int64) if plan.gate_words else None
    if mask is not None:
        mask = _prepare_mask(plan, mask)
    arguments = (
        *plan.shape,
        scratch.data_ptr(),
        0 if mask is None else mask.data_ptr(),
        0 if gates is None else gates.data_ptr(),
        0 if saved is None else saved.data_ptr(),
        address,
        0 if residual is None else residual.data_ptr(),
        y.data_ptr(),
        0 if weight is None else weight.data_ptr() or _refuse_freed(),
        0 if bias is None else bias.data_ptr() or _refuse_freed(),
        0 if running_mean is None else running_mean.data_ptr() or _refuse_freed(),
        0 if running_var is None else running_var.data_ptr() or _refuse_freed(),
        0 if batches is None else batches.data_ptr() or _refuse_freed(),
    )
    if not settings.batch_statistics:
        kernels.normalize(FORWARD.pack(*arguments, 0, 0, 0, *plan.scalars))
        return y, saved, gates

    count: float | None = _NEEDS_CENTRE
    if plan.variant.dtype is not torch.float64:
        call, count = _sum_input(plan, peers, scratch, arguments, 0)
    if count == _NEEDS_CENTRE:
        centre = _find_centre(plan, peers, scratch, arguments)
        call, count = _sum_input(plan, peers, scratch, arguments, centre.data_ptr())
    if count == 1:
        raise ValueError(
            "Expected more than 1 value per channel when training, but there is 1 "
            f"{'on all ranks together' if peers else 'in the batch'}; this input has shape {tuple(x.shape)}"
        )
    kernels.normalize(call)
    return y, saved, gates


def _sum_input(
    plan: Plan, peers: Peers | None, scratch: Tensor, arguments: tuple[int, ...], centre: int
) -> tuple[bytes, float | None]:
    """Sums over all ranks. Returns the record for `normalize`, and the count if the host knows it."""
    kernels, layout = plan.kernels, plan.layout
    if peers is None:
        own = scratch.data_ptr()
        kernels.sum_input(call := FORWARD.pack(*arguments, own, own, centre, *plan.scalars))
        if scratch.is_cpu:
            return call, ctypes.c_double.from_address(own).value
        counted_on_device = plan.variant.masked and _may_wait(plan)
        return call, scratch[0].item() if counted_on_device else layout.outer * layout.inner
    site, group = peers
    message = site.exchange(group, "forward", 1 + kernels.sum_rows * layout.channels).open(plan.device)
    kernels.sum_input(call := FORWARD.pack(*arguments, message.local, message.total, centre, *plan.scalars))
    count = message.allreduce()
    # Where the host does not wait, it is left to the ranks with no data to notice a count of 1.
    if count is None and (kernels.sum_rows == 2 or not layout.outer) and _may_wait(plan):
        count = message.first()
    return call, count


def _may_wait(plan: Plan) -> bool:
    return plan.device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def _find_centre(plan: Plan, peers: Peers | None, scratch: Tensor, arguments: tuple[int, ...]) -> Tensor:
    """The mean, from a pass and an exchange of its own."""
    origin = scratch.new_zeros(plan.layout.channels)
    plan.kernels.sum_input(FORWARD.pack(*arguments, scratch.data_ptr(), 0, origin.data_ptr(), *plan.scalars))
    sums = scratch[: 1 + len(origin)]
    if peers is not None:
        site, group = peers
        sums = site.exchange(group, "forward (mean)", len(sums)).sum(sums)
    return sums[1:] / sums[0].clamp(min=1)


def backward(
    plan: Plan,
    peers: Peers | None,
    dy: Tensor,
    x: Tensor,
    mask: Tensor | None,
    saved: Tensor,
    gates: Tensor | None,
    wanted: tuple[bool, ...],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The `wanted` ones of the gradients of x, weight, bias and residual."""
    kernels, layout, variant = plan.kernels, plan.layout, plan.variant
    x, dy = layout.conform(x, kernels.alignment), layout.conform(dy, kernels.alignment)
    dx = torch.empty_like(x) if wanted[0] else None
    dweight = torch.empty_like(plan.like_parameter) if wanted[1] else None
    dbias = torch.empty_like(plan.like_parameter) if wanted[2] else None
    gated = torch.empty_like(x) if wanted[3] and (variant.activated or variant.masked) else None
    scratch = kernels.scratch()
    if mask is not None:
        mask = _prepare_mask(plan, mask)
    own = local = scratch.data_ptr()
    message, total = None, own if plan.settings.batch_statistics else 0
    if peers is not None:  # even if dx is not wanted here, since another rank may want its own
        site, group = peers
        message = site.exchange(group, "backward", 2 * layout.channels).open(plan.device)
        local, total = message.local, message.total
    call = BACKWARD.pack(
        *plan.shape,
        own,
        0 if mask is None else mask.data_ptr(),
        0 if gates is None else gates.data_ptr(),
        saved.data_ptr(),
        x.data_ptr(),
        dy.data_ptr(),
        0 if dx is None else dx.data_ptr(),
        0 if gated is None else gated.data_ptr(),
        0 if dweight is None else dweight.data_ptr(),
        0 if dbias is None else dbias.data_ptr(),
        local,
        total,
        plan.settings.slope or 0.0,
    )
    if total or wanted[1] or wanted[2]:
        kernels.sum_gradient(call)
    if message is not None:
        message.allreduce()
    if layout.outer and (dx is not None or gated is not None):
        kernels.propagate(call)
    return dx, dweight, dbias, (dy if gated is None else gated) if wanted[3] else None
