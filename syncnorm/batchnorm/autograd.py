"""Runs one call in eager mode, and ties its two passes into autograd.

On small inputs, finding a name in one of torch's large modules shows in the time, so they are imported.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from syncnorm import tracing
from syncnorm.batchnorm import higher_order, passes
from syncnorm.batchnorm.checks import Options, Settings
from syncnorm.batchnorm.passes import NO_BUFFERS, Buffers
from syncnorm.batchnorm.plan import plan_for
from syncnorm.batchnorm.site import Site
from syncnorm.tracing import has_storage, in_backward, increment_versions, is_watched


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        prepared: Any,
    ) -> Tensor:
        plan, peers, mask, buffers = prepared
        y, saved, gates = passes.forward(plan, peers, x, weight, bias, residual, mask, buffers, True)
        ctx.to_save = x, weight, mask, gates  # all that `save_for_backward` does
        ctx.call = plan, peers, saved
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # a compiled function has called the backward of an eager forward
            return _uncompiled_backward(ctx, dy)
        x, weight, mask, gates = ctx.saved_tensors
        plan, peers, saved = ctx.call
        wanted = ctx.needs_input_grad
        if is_grad_enabled() or not has_storage(dy):
            return *higher_order.backward(plan, peers, dy, x, weight, mask, saved, gates, wanted), None
        dx, dweight, dbias, dresidual = passes.backward(plan, peers, dy, x, mask, saved, gates, wanted)
        return dx, dweight, dbias, dresidual, None


_apply = tracing.lean_apply(_BatchNorm)
_uncompiled_backward = tracing.uncompiled(_BatchNorm.backward)


def no_positions(x: Tensor) -> Tensor:
    """The mask of a rank that has run out of batches."""
    return x.new_zeros(x.shape[:1] + x.shape[2:], dtype=torch.bool)


def _autocasts(residual: Any, x: Tensor) -> bool:
    return (
        isinstance(residual, Tensor)
        and residual.dtype != x.dtype
        and torch.is_autocast_enabled(x.device.type)
    )


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    buffers: Buffers,
    options: Options,
    site: Site | None,
) -> Tensor:
    """`site` is given for a training call, which synchronizes and updates whatever buffers it has."""
    if residual is not None and _autocasts(residual, x):
        residual = residual.to(x.dtype)
    if is_watched(x):
        if tracing.is_traced(x):
            from syncnorm.batchnorm import traced

            return traced.batch_norm(x, weight, bias, residual, mask, buffers, Settings(*options), site)
        if tracing.dispatch_modes():
            with tracing.without_dispatch_modes():
                return batch_norm(x, weight, bias, residual, mask, buffers, options, site)
    if site is not None and site.idle:
        mask = no_positions(x)
    mean, var, batches = buffers
    plan = plan_for(x, weight, bias, residual, mask, mean, var, batches, options)
    peers = collected = None
    updating = site is not None and mean is not None
    if site is not None:
        recomputing = in_backward()
        peers, collected = site.peers(recomputing), site.collected
        if recomputing or collected is not None:
            buffers, updating = NO_BUFFERS, False
    if collected is None and is_grad_enabled() and plan.differentiable:
        y = _apply(x, weight, bias, residual, (plan, peers, mask, buffers))
    else:
        y, saved, _ = passes.forward(
            plan, peers, x, weight, bias, residual, mask, buffers, collected is not None
        )
        if collected is not None and saved is not None:
            collected.append(saved)
    if updating:
        increment_versions(buffers if batches is not None else buffers[:2])  # type: ignore[arg-type]
    return y
