"""Runs one call in eager mode, and ties its two passes into autograd."""

from typing import Any

import torch
from torch import Tensor

from syncnorm import tracing
from syncnorm.batchnorm import higher_order, passes
from syncnorm.batchnorm.checks import Settings
from syncnorm.batchnorm.passes import Peers
from syncnorm.batchnorm.plan import Plan, Recent, plan_for
from syncnorm.batchnorm.site import Site

Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]  # running_mean, running_var, num_batches_tracked
NO_BUFFERS = None, None, None


def prepare(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    buffers: Buffers,
    settings: Settings,
    site: Site | None,
    plan: Plan | None = None,
) -> tuple[Plan, Peers | None, Tensor | None, bool]:
    """Checks a call that has no `plan` yet. Settles its peers, its mask and whether it updates buffers."""
    if site is not None and site.idle:
        plan, mask = None, x.new_zeros(x.shape[:1] + x.shape[2:], dtype=torch.bool)
    if plan is None:
        plan = plan_for(x, weight, bias, residual, mask, *buffers, settings)
    if site is None:
        return plan, None, mask, False
    recomputing = tracing.in_backward()
    group = site.group(recomputing)
    return plan, None if group is None else (site, group), mask, not recomputing and site.collected is None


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
        plan, peers, mask, (mean, var, batches) = prepared
        y, saved, gates = passes.forward(
            plan, peers, x, weight, bias, residual, mask, mean, var, batches, True
        )
        ctx.save_for_backward(x, weight, mask, gates)
        ctx.call = plan, peers, saved
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mask, gates = ctx.saved_tensors
        plan, peers, saved = ctx.call
        if (x.numel(), x.dtype, x.get_device()) != plan.input_kind:
            raise RuntimeError("the input that batch norm saved came back with another size, dtype or device")
        wanted = ctx.needs_input_grad
        if torch.is_grad_enabled() or not tracing.has_storage(dy):
            return *higher_order.backward(plan, peers, dy, x, weight, mask, saved, gates, wanted), None
        return *passes.backward(plan, peers, dy, x, mask, saved, gates, wanted), None


_apply = tracing.lean_apply(_BatchNorm)


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    buffers: Buffers,
    settings: Settings,
    site: Site | None,
    recent: Recent | None = None,
) -> Tensor:
    """`site` is given for a training call, which synchronizes and updates whatever buffers it has."""
    # A guard takes tensors alone, so the optional ones that are absent are told by the `form`.
    tensors: tuple[Tensor | None, ...] = (x, weight, bias) + (buffers[:2] if buffers[2] is None else buffers)
    if residual is not None:
        tensors += (residual,)
    form, plan = (settings, len(tensors), residual is None, mask is None), None
    if recent is not None and not tracing.escapes_guards(x, residual):
        recent_form, matches, recent_plan = recent.call
        if form == recent_form and matches(*tensors):
            plan = recent_plan
    if plan is None:
        if residual is not None and residual.dtype != x.dtype and torch.is_autocast_enabled(x.device.type):
            residual, recent = residual.to(x.dtype), None
        if tracing.is_traced(x):
            from syncnorm.batchnorm import traced

            return traced.batch_norm(x, weight, bias, residual, mask, buffers, settings, site)
        if tracing.dispatch_modes():
            with tracing.without_dispatch_modes():
                return batch_norm(x, weight, bias, residual, mask, buffers, settings, site)
        plan = plan_for(x, weight, bias, residual, mask, *buffers, settings)
        if recent is not None and mask is None and (guard := tracing.guard(*tensors)):
            recent.call = form, guard, plan
    plan, peers, mask, updating = prepare(x, weight, bias, residual, mask, buffers, settings, site, plan)
    collected = None
    if site is not None and not updating:
        buffers, collected = NO_BUFFERS, site.collected
    if collected is None and torch.is_grad_enabled() and plan.variant.dtype is not torch.int8:
        y = _apply(x, weight, bias, residual, (plan, peers, mask, buffers))
    else:
        y, saved, _ = passes.forward(
            plan, peers, x, weight, bias, residual, mask, *buffers, collected is not None
        )
        if collected is not None and saved is not None:
            collected.append(saved)
    if updating and buffers[0] is not None:
        tracing.increment_versions(buffers if buffers[2] is not None else buffers[:2])  # type: ignore[arg-type]
    return y
