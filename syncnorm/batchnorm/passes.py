"""Both directions of the layer: reduce locally, exchange once, apply locally.

This is the only place where kernels meet transports. On small inputs, every Python call here shows in the
time.
"""

import ctypes
import math
from typing import NoReturn

import torch
from torch import Tensor, empty_like

from syncnorm.batchnorm.peers import Peers
from syncnorm.batchnorm.plan import Plan
from syncnorm.comm import Message
from syncnorm.kernels.batchnorm import FORWARD
from syncnorm.layout import has_memory

Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]  # running_mean, running_var, num_batches_tracked
NO_BUFFERS = None, None, None
Place = Tensor | int | None  # what a record takes for an address

_NEEDS_CENTRE = math.inf


def _refuse_freed() -> NoReturn:
    raise ValueError("a parameter, buffer or mask of batch norm has no memory: was its storage freed?")


def _with_memory(tensor: Tensor) -> Tensor:
    return tensor if has_memory(tensor) else _refuse_freed()


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else _with_memory(tensor).contiguous()


def _prepare_mask(plan: Plan, mask: Tensor) -> Tensor | None:
    if not plan.variant.masked:
        return None
    return plan.kernels.prepare_mask(plan.layout.fold_positions(_with_memory(mask)))


def forward(
    plan: Plan,
    peers: Peers | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    buffers: Buffers,
    keep_state: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output and, with `keep_state`, the per-channel state and the gates that backward needs."""
    kernels, (mean, var, batches) = plan.kernels, buffers
    if plan.irregular:
        x = plan.layout.conform(x, kernels.alignment)
        residual = None if residual is None else plan.layout.conform(residual, kernels.alignment)
        weight, bias, mean, var, batches = map(_dense, (weight, bias, *buffers))
    y = plan.new_activation() if plan.new_activation else empty_like(x)
    saved = gates = message = None
    if keep_state:
        saved = plan.new_saved()
        gates = x.new_empty(plan.gate_words, dtype=torch.int64) if plan.gate_words else None
    if mask is not None:
        mask = _prepare_mask(plan, mask)
    scratch = kernels.scratch()
    local: Place
    total: Place
    if peers is None:
        local, total = scratch, scratch if plan.batch_statistics else None
    else:
        message = peers.on_cpu.get(plan.forward_route) or peers.open(plan.forward_route)
        local, total = message.local, message.total
    call = (
        plan.forward_record(
            scratch, local, total, mask, gates, saved, x, residual, y, weight, bias, mean, var, batches
        )
        or _refuse_freed()
    )
    if plan.batch_statistics:
        count = _NEEDS_CENTRE if plan.centred else _sum_input(plan, message, scratch, call)
        if count == _NEEDS_CENTRE:
            centre = _find_centre(plan, peers, scratch, call)
            call = FORWARD.replace(call, centre=centre.data_ptr())
            count = _sum_input(plan, message, scratch, call)
        if count == 1:
            where = "on all ranks together" if peers else "in the batch"
            raise ValueError(
                f"Expected more than 1 value per channel when training, but there is 1 {where}; "
                f"this input has shape {tuple(x.shape)}"
            )
    kernels.normalize(call)
    return y, saved, gates


def _sum_input(plan: Plan, message: Message | None, scratch: Tensor, call: bytes) -> float | None:
    """Sums over all ranks. Returns the count if the host knows it."""
    plan.kernels.sum_input(call)
    if message is None:
        if scratch.is_cpu:
            return ctypes.c_double.from_address(scratch.data_ptr()).value
        counted_on_device = plan.variant.masked and _may_wait(plan)
        return scratch[0].item() if counted_on_device else plan.layout.outer * plan.layout.inner
    count = message.allreduce()
    # Where the host does not wait, it is left to the ranks with no data to notice a count of 1.
    if count is None and (plan.kernels.sum_rows == 2 or not plan.layout.outer) and _may_wait(plan):
        count = message.first()
    return count


def _may_wait(plan: Plan) -> bool:
    return plan.device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def _find_centre(plan: Plan, peers: Peers | None, scratch: Tensor, call: bytes) -> Tensor:
    """The mean, from a pass and an exchange of its own."""
    origin = scratch.new_zeros(plan.layout.channels)
    plan.kernels.sum_input(FORWARD.replace(call, local=scratch.data_ptr(), total=0, centre=origin.data_ptr()))
    sums = scratch[: 1 + len(origin)]
    if peers is not None:
        sums = peers.exchange("forward (mean)", len(sums)).sum(sums)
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
    kernels = plan.kernels
    if plan.describe(x, dy) != plan.regular_pair:
        plan.check_saved(x)
        x, dy = plan.layout.conform(x, kernels.alignment), plan.layout.conform(dy, kernels.alignment)
    dx = gated = message = None
    if wanted[0]:
        dx = plan.new_activation() if plan.new_activation else empty_like(x)
    dweight = plan.new_parameter() if wanted[1] else None
    dbias = plan.new_parameter() if wanted[2] else None
    if wanted[3] and (plan.variant.activated or plan.variant.masked):
        gated = plan.new_activation() if plan.new_activation else empty_like(x)
    if mask is not None:
        mask = _prepare_mask(plan, mask)
    scratch = kernels.scratch()
    local: Place
    total: Place
    if peers is None:
        local, total = scratch, scratch if plan.batch_statistics else None
    else:  # even if dx is not wanted here, since another rank may want its own
        message = peers.on_cpu.get(plan.backward_route) or peers.open(plan.backward_route)
        local, total = message.local, message.total
    call = (
        plan.backward_record(scratch, local, total, mask, gates, saved, x, dy, dx, gated, dweight, dbias)
        or _refuse_freed()
    )
    if plan.batch_statistics or wanted[1] or wanted[2]:
        kernels.sum_gradient(call)
    if message is not None:
        message.allreduce()
    if (dx is not None or gated is not None) and plan.layout.outer:
        kernels.propagate(call)
    return dx, dweight, dbias, (dy if gated is None else gated) if wanted[3] else None
