"""Both directions of the layer: reduce locally, exchange once, apply locally.

This is the only place where kernels meet transports.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from syncnorm.batchnorm.plan import Plan
from syncnorm.batchnorm.site import Site
from syncnorm.comm import Group
from syncnorm.kernels.batchnorm import BACKWARD, FORWARD


class Peers(NamedTuple):
    """Whom a synchronized call exchanges with, and under what name."""

    site: Site
    group: Group


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    address = tensor.data_ptr()
    if not address:  # a kernel would take it as absent
        raise ValueError("a parameter or buffer of batch norm has no memory: was its storage freed?")
    return address


def _prepare_mask(plan: Plan, mask: Tensor | None) -> Tensor | None:
    if mask is None or not plan.variant.masked:
        return None
    return plan.kernels.prepare_mask(plan.layout.fold_positions(mask))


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
    x = layout.conform(x, kernels.alignment)
    if residual is not None:
        residual = layout.conform(residual, kernels.alignment)
    if plan.strided_parameters:
        weight, bias, running_mean, running_var = (
            None if tensor is None else tensor.contiguous()
            for tensor in (weight, bias, running_mean, running_var)
        )
    y, saved, gates, scratch = torch.empty_like(x), None, None, kernels.scratch()
    width = 1 + 4 * layout.channels
    if keep_state:
        saved = scratch.new_empty(width)
        gates = x.new_empty(plan.gate_words, dtype=torch.int64) if plan.gate_words else None
    mask = _prepare_mask(plan, mask)
    state = scratch.data_ptr(), _address(mask), _address(gates), _address(saved)
    tensors = (
        x.data_ptr(), 0 if residual is None else residual.data_ptr(), y.data_ptr(),
        _address(weight), _address(bias), _address(running_mean), _address(running_var), _address(batches),
    )  # fmt: skip
    if not settings.batch_statistics:
        kernels.normalize(FORWARD.pack(*plan.shape, *state, 0, 0, *tensors, 0, False, *plan.reals))
        return y, saved, gates

    centre = _find_centre(plan, peers, scratch, state, tensors) if x.dtype is torch.float64 else None
    message = peers and peers.site.exchange(peers.group, "forward", width).open(plan.device)
    local, total = (message.local, message.total) if message else (state[0], state[0])
    call = FORWARD.pack(
        *plan.shape, *state, local, total, *tensors, _address(centre), settings.unbiased, *plan.reals
    )
    kernels.sum_input(call)
    if message:
        count = message.allreduce()
        # Where the host does not wait, it is left to the ranks with no data to notice a count of 1.
        if count is None and not layout.outer and _may_wait(x):
            count = message.first()
    else:
        count = scratch[0].item() if mask is not None and _may_wait(x) else layout.outer * layout.inner
    if count == 1:
        raise ValueError(
            "Expected more than 1 value per channel when training, but there is 1 "
            f"{'on all ranks together' if message else 'in the batch'}; this input has shape {tuple(x.shape)}"
        )
    kernels.normalize(call)
    return y, saved, gates


def _may_wait(x: Tensor) -> bool:
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _find_centre(
    plan: Plan, peers: Peers | None, scratch: Tensor, state: tuple[int, ...], tensors: tuple[int, ...]
) -> Tensor:
    """The mean of float64 input, from a pass and an exchange of its own."""
    channels = plan.layout.channels
    origin = scratch.new_zeros(channels)
    call = FORWARD.pack(*plan.shape, *state, state[0], 0, *tensors, origin.data_ptr(), False, *plan.reals)
    plan.kernels.sum_input(call)
    sums = torch.cat([scratch[:1], scratch[1 + channels : 1 + 2 * channels]])
    if peers:
        sums = peers.site.exchange(peers.group, "forward (mean)", 1 + channels).sum(sums)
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
    dweight = x.new_empty(layout.channels, dtype=variant.parameter_dtype) if wanted[1] else None
    dbias = x.new_empty(layout.channels, dtype=variant.parameter_dtype) if wanted[2] else None
    gated = torch.empty_like(x) if wanted[3] and (variant.activated or variant.masked) else None
    scratch, mask = kernels.scratch(), _prepare_mask(plan, mask)
    # Exchanged even if dx is not wanted here, since another rank may want its own.
    message = peers and peers.site.exchange(peers.group, "backward", 2 * layout.channels).open(plan.device)
    own = scratch.data_ptr()
    local, total = (
        (message.local, message.total) if message else (own, own if plan.settings.batch_statistics else 0)
    )
    call = BACKWARD.pack(
        *plan.shape, own, _address(mask), _address(gates), saved.data_ptr(), local, total,
        x.data_ptr(), dy.data_ptr(), 0 if dx is None else dx.data_ptr(),
        0 if gated is None else gated.data_ptr(), _address(dweight), _address(dbias), plan.reals[0],
    )  # fmt: skip
    if total or wanted[1] or wanted[2]:
        kernels.sum_gradient(call)
    if message:
        message.allreduce()
    if layout.outer and (dx is not None or gated is not None):
        kernels.propagate(call)
    return dx, dweight, dbias, (dy if gated is None else gated) if wanted[3] else None
