"""Both directions of the layer: reduce locally, exchange once, apply locally.

This is the only place where kernels meet transports. Records are spelled out in line, with 0 for an
absent tensor, because on small inputs every Python call shows in the time.
"""

import ctypes
import math
from typing import NoReturn

import torch
from torch import Tensor, empty_like

from syncnorm.batchnorm.peers import Peers
from syncnorm.batchnorm.plan import Plan
from syncnorm.comm import Message
from syncnorm.kernels.batchnorm import BACKWARD, FORWARD

Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]  # running_mean, running_var, num_batches_tracked
NO_BUFFERS = None, None, None

_NEEDS_CENTRE = math.inf
_pack_forward, _pack_backward = FORWARD.pack, BACKWARD.pack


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
    buffers: Buffers,
    keep_state: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output and, with `keep_state`, the per-channel state and the gates that backward needs."""
    kernels, (outer, channels, inner), (mean, var, batches) = plan.kernels, plan.shape, buffers
    address = x.data_ptr()
    if plan.irregular or not address or address % plan.alignment:
        x = plan.layout.conform(x, plan.alignment)
        address = x.data_ptr()
        weight, bias, mean, var = (
            None if tensor is None else tensor.contiguous() for tensor in (weight, bias, mean, var)
        )
    if residual is not None:
        residual = plan.layout.conform(residual, plan.alignment)
    y = plan.new_activation() if plan.new_activation else empty_like(x)
    saved = gates = message = None
    if keep_state:
        saved = plan.new_saved()
        gates = x.new_empty(plan.gate_words, dtype=torch.int64) if plan.gate_words else None
    if mask is not None:
        mask = _prepare_mask(plan, mask)
    scratch = kernels.scratch()
    own = scratch.data_ptr()
    if peers is not None:
        message = peers.on_cpu.get(plan.forward_route) or peers.open(plan.forward_route)
    call = _pack_forward(
        outer,
        channels,
        inner,
        own,
        0 if mask is None else mask.data_ptr(),
        0 if gates is None else gates.data_ptr(),
        0 if saved is None else saved.data_ptr(),
        address,
        0 if residual is None else residual.data_ptr(),
        y.data_ptr(),
        0 if weight is None else weight.data_ptr() or _refuse_freed(),
        0 if bias is None else bias.data_ptr() or _refuse_freed(),
        0 if mean is None else mean.data_ptr() or _refuse_freed(),
        0 if var is None else var.data_ptr() or _refuse_freed(),
        0 if batches is None else batches.data_ptr() or _refuse_freed(),
        own if message is None else message.local,
        own * plan.batch_statistics if message is None else message.total,
        0,
        plan.unbiased,
        plan.slope,
        plan.eps,
        plan.momentum,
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
    kernels, (outer, channels, inner) = plan.kernels, plan.shape
    x_address, dy_address = x.data_ptr(), dy.data_ptr()
    if (
        not (x_address and dy_address)
        or (x_address | dy_address) % plan.alignment
        or not x.stride() == dy.stride() == plan.strides
    ):
        x, dy = plan.layout.conform(x, plan.alignment), plan.layout.conform(dy, plan.alignment)
        x_address, dy_address = x.data_ptr(), dy.data_ptr()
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
    own = scratch.data_ptr()
    if peers is not None:  # even if dx is not wanted here, since another rank may want its own
        message = peers.on_cpu.get(plan.backward_route) or peers.open(plan.backward_route)
    call = _pack_backward(
        outer,
        channels,
        inner,
        own,
        0 if mask is None else mask.data_ptr(),
        0 if gates is None else gates.data_ptr(),
        saved.data_ptr(),
        x_address,
        dy_address,
        0 if dx is None else dx.data_ptr(),
        0 if gated is None else gated.data_ptr(),
        0 if dweight is None else dweight.data_ptr(),
        0 if dbias is None else dbias.data_ptr(),
        own if message is None else message.local,
        own * plan.batch_statistics if message is None else message.total,
        plan.slope,
    )
    if plan.batch_statistics or wanted[1] or wanted[2]:
        kernels.sum_gradient(call)
    if message is not None:
        message.allreduce()
    if outer and (dx is not None or gated is not None):
        kernels.propagate(call)
    return dx, dweight, dbias, (dy if gated is None else gated) if wanted[3] else None
