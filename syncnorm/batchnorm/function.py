"""Runs one call, and ties its two passes into autograd."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from syncnorm import _compat, tracing
from syncnorm._compat import backward_id, backward_keeps_graph, has_storage, profiler_enabled
from syncnorm.batchnorm import higher_order, memory, profiling
from syncnorm.batchnorm.checks import Options, Settings, Tensors
from syncnorm.batchnorm.member import Member
from syncnorm.batchnorm.moments import moments_of, update_running
from syncnorm.batchnorm.plan import plan_for, without_positions
from syncnorm.inputs import is_intercepted
from syncnorm.kernels.batchnorm import CURVED


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Any, residual: Any, call: list[Any]
    ) -> Tensor:
        plan, exchanges, tensors, addresses, writing = call
        y, saved, gates = plan.forward(exchanges, tensors, addresses, writing, True)
        call.append(saved)
        curve_inputs = (bias, residual) if plan.variant.activation in CURVED else (None, None)
        ctx.save_for_backward(x, weight, *curve_inputs, tensors[4], gates)
        ctx.state = plan, exchanges, saved  # out of the reach of hooks that would round the statistics
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # a compiled function has called the backward of an eager forward
            return tracing.uncompiled(_BatchNorm.backward)(ctx, dy)
        x, _, _, residual, mask, gates = tensors = ctx.saved_tensors
        plan, exchanges, saved = ctx.state
        if not backward_keeps_graph():
            ctx.state = None  # a loss that is added up keeps its nodes
        wanted = ctx.needs_input_grad
        if is_grad_enabled() or not has_storage(dy):
            return *higher_order.backward(plan, exchanges, dy, tensors, saved, wanted), None
        return *plan.backward(exchanges, dy, x, mask, saved, gates, wanted, residual), None


def batch_norm(tensors: Tensors, options: Options, member: Member | None) -> Tensor:
    """`member` is given for a training call, which synchronizes and updates whatever buffers it has."""
    x, weight, bias, residual, _, mean, var, batches = tensors
    if residual is not None and _autocasts(residual, x):
        residual = residual.to(x.dtype)
        tensors = x, weight, bias, residual, *tensors[4:]
    if is_intercepted(tensors):
        return _intercepted(tensors, options, member)
    if member is not None and member.idle:
        tensors = without_positions(tensors)
    plan, addresses = plan_for(tensors, options)
    if plan is None:
        return _in_operators(tensors, options, member)
    if profiling.run is not None or profiler_enabled():
        plan = profiling.ObservedPlan(plan, member)
    exchanges = collected = None
    updating = False
    if member is not None:
        exchanges, collected = plan.exchanges_of(member), member.collected
        # A forward inside a backward is activation checkpointing's second run.
        updating = collected is None and backward_id() == -1
    writing = updating and plan.writes_buffers
    if is_grad_enabled() and plan.differentiable:
        call: list[Any] = [plan, exchanges, tensors, addresses, writing]
        y, saved = _BatchNorm.apply(x, weight, bias, residual, call), call[-1]
        if memory.current.block is not None and residual is None:
            memory.current.block.note_output(y, x, tensors[4], saved, plan.settings)
    else:
        y, saved, _ = plan.forward(exchanges, tensors, addresses, writing, member is not None)
    if writing:
        increment_version([buffer for buffer in (mean, var, batches) if buffer is not None])
    elif updating:
        update_running(tensors[5:], moments_of(saved, plan.settings.eps), True, plan.settings)
    elif collected is not None:
        collected.append(saved)
    return y


def _autocasts(residual: Any, x: Tensor) -> bool:
    return (
        isinstance(residual, Tensor)
        and residual.dtype != x.dtype
        and torch.is_autocast_enabled(x.device.type)
    )


def _intercepted(tensors: Tensors, options: Options, member: Member | None) -> Tensor:
    if tracing.is_traced(tensors):
        return _in_operators(tensors, options, member)
    if has_torch_function(tensors):
        return handle_torch_function(
            synchronized_batch_norm, tensors, *tensors, options=options, member=member
        )
    # A dispatch mode would see allocations but not the kernels that fill them, and might replay those.
    with _compat.without_dispatch_modes():
        return batch_norm(tensors, options, member)


def synchronized_batch_norm(*tensors: Any, options: Options, member: Member | None) -> Tensor:
    """The call as a `__torch_function__` sees it."""
    return batch_norm(tensors, options, member)


def _in_operators(tensors: Tensors, options: Options, member: Member | None) -> Tensor:
    from syncnorm.batchnorm import traced  # imports the compiler, which takes a second

    if not torch.compiler.is_compiling() and getattr(tensors[0], "is_mkldnn", False) is True:
        return batch_norm((tensors[0].to_dense(), *tensors[1:]), options, member).to_mkldnn()
    return traced.batch_norm(tensors, Settings(*options), member)
