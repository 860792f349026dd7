"""The two passes as torch operators, for torch.compile.

They never see the buffers, which the graph updates. Activation checkpointing cannot recompute an operator
that mutates its arguments, nor one whose arguments a later call has changed.

torch's compile caches know an operator by its name, so one whose results or gradient change needs a new name.
"""

import operator
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.library import custom_op

from syncnorm import _compat, kernels, tracing
from syncnorm.batchnorm import profiling
from syncnorm.batchnorm.checks import Settings, Tensors
from syncnorm.batchnorm.member import Member
from syncnorm.batchnorm.moments import moments_of, update_running
from syncnorm.batchnorm.plan import NO_BUFFERS, Plan, gate_words, plan_for, without_positions
from syncnorm.comm import resolve
from syncnorm.kernels.batchnorm import CURVED, GATED

# The operators decide on the host whom to exchange with, so a replayed CUDA graph must leave them out.
_ON_HOST = (torch.Tag.cudagraph_unsafe,)
_ALONE = -1


def batch_norm(tensors: Tensors, settings: Settings, member: Member | None) -> Tensor:
    y, updating, saved, *_ = forward(
        *tensors[:5], None if member is None else member.key, *settings[2:5], None
    )
    update_running(tensors[5:], moments_of(saved, settings.eps), updating, settings)
    return y


def _keep_program_order() -> None:
    """Inductor orders operators by their tensors' sizes, which may differ between ranks.

    The fake kernels call this, since they run on whichever thread is about to compile the graph.
    """
    _compat.add_inductor_pass(_chain_exchanges, "syncnorm: exchanges in program order")


def _chain_exchanges(graph: torch.fx.Graph) -> None:
    """Passes each operator the last and smallest result of the one before, so that none can overtake."""
    ours = torch.ops.syncnorm.sync_batch_norm.default, torch.ops.syncnorm.sync_batch_norm_backward.default
    for before, node in pairwise([node for node in graph.nodes if node.target in ours]):
        last = len(before.meta["val"]) - 1
        with graph.inserting_after(before):
            result = graph.call_function(operator.getitem, (before, last))
        result.meta["val"] = before.meta["val"][last]
        node.update_arg(len(node.args) - 1, result)


def _member(key: Tensor | None) -> Member | None:
    number: Any = _ALONE if key is None else key.tolist()
    return None if number == _ALONE else Member.numbered(number)


def _plan(
    tensors: Tensors,
    member: Member | None,
    batch_statistics: bool,
    eps: float,
    activation: str | None,
    slope: float,
) -> tuple[Plan, list[int]]:
    plan, addresses = plan_for(tensors, (batch_statistics, 0.0, eps, activation, slope, True))
    if plan is None:
        raise ValueError(
            f"syncnorm synchronizes {' and '.join(kernels.BACKENDS)} tensors, not {tensors[0].device}"
        )
    return plan if profiling.run is None else profiling.ObservedPlan(plan, member), addresses


@custom_op("syncnorm::sync_batch_norm", mutates_args=(), tags=_ON_HOST)
def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    key: Tensor | None,
    eps: float,
    activation: str | None,
    slope: float,
    after: Tensor | None,
) -> list[Tensor]:
    """y, whether to update buffers, the saved state, the key that backward exchanges under, and any gates."""
    member = _member(key)
    tensors: Tensors = x, weight, bias, residual, mask, *NO_BUFFERS
    if member is not None and member.idle:
        tensors = without_positions(tensors)
    plan, addresses = _plan(tensors, member, True, eps, activation, slope)
    exchanges = None if member is None else plan.exchanges_of(member)
    y, saved, gates = plan.forward(exchanges, tensors, addresses, False, True)
    if member is not None and member.collected is not None:
        member.collected.append(saved.clone())
    updating = member is not None and member.collected is None and not tracing.in_backward()
    member_key = torch.full((), member.number if member and exchanges else _ALONE, device="cpu")
    results = [y, x.new_full((), updating, dtype=torch.bool), saved, member_key]
    return results if gates is None else [*results, gates]


@forward.register_fake
def _fake_forward(x: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> list[Tensor]:
    _keep_program_order()
    gated = residual is not None and rest[3] in GATED
    return [
        torch.empty_like(x),
        x.new_empty((), dtype=torch.bool),
        x.new_empty(1 + 4 * x.shape[1], dtype=torch.float64),
        torch.empty((), dtype=torch.int64, device="cpu"),
        *([x.new_empty(gate_words(x), dtype=torch.int64)] if gated else []),
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, residual, mask, _, eps, activation, slope, _ = inputs
    _, _, saved, member_key, *gates = output
    reread = residual if activation in CURVED else None
    ctx.save_for_backward(x, weight, bias, mask, saved, member_key, gates[0] if gates else None, reread)
    ctx.mark_non_differentiable(*output[1:])
    ctx.options = residual is not None, eps, activation, slope
    # A residual that nothing gates gets dy itself, which an operator may not return.
    ctx.gated = activation is not None or mask is not None


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    needed, dy = ctx.needs_input_grad, gradients[0]
    wanted = [*needed[:3], needed[3] and ctx.gated]
    results = iter(_backward(dy, wanted, *ctx.options, *ctx.saved_tensors, None))
    dx, dweight, dbias, dresidual = (next(results) if want else None for want in wanted)
    return dx, dweight, dbias, dy if needed[3] and not ctx.gated else dresidual, *[None] * 6


@custom_op("syncnorm::sync_batch_norm_backward", mutates_args=(), tags=_ON_HOST)
def _backward(
    dy: Tensor,
    wanted: list[bool],
    residual: bool,
    eps: float,
    activation: str | None,
    slope: float,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    saved: Tensor,
    member_key: Tensor,
    gates: Tensor | None,
    reread: Tensor | None,
    after: Tensor | None,
) -> list[Tensor]:
    """The `wanted` ones of the gradients of x, weight, bias and residual."""
    member = _member(member_key)
    plan, _ = _plan(
        (x, weight, bias, x if residual else None, mask, *NO_BUFFERS), member, True, eps, activation, slope
    )
    if (saved.shape, saved.dtype, saved.device) != ((1 + 4 * x.shape[1],), torch.float64, x.device):
        raise RuntimeError(
            "the statistics that batch norm saved came back with another size, dtype or device"
        )
    group = member and resolve(member.process_group)
    exchanges = member.met.get(group) or member.meet(group, x.device) if member and group else None
    gradients = plan.backward(exchanges, dy, x, mask, saved.contiguous(), gates, tuple(wanted), reread)
    return [gradient for gradient in gradients if gradient is not None]


@_backward.register_fake
def _fake_backward(dy: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    _keep_program_order()
    x, weight, bias = arguments[4:7]
    return [
        torch.empty_like(x) if like is x else like.new_empty(like.shape)
        for like, want in zip((x, weight, bias, x), wanted, strict=True)
        if want
    ]


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError("batch norm's compiled backward has no derivative; for higher ones, do not compile")


forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(_refuse)


@custom_op("syncnorm::quantized_batch_norm", mutates_args=())
def quantized(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    eps: float,
    activation: str | None,
    slope: float,
) -> Tensor:
    tensors = x, weight, bias, residual, mask, running_mean, running_var, None
    plan, addresses = _plan(tensors, None, False, eps, activation, slope)
    return plan.forward(None, tensors, addresses, False, False)[0]


quantized.register_fake(lambda x, *_: torch.empty_like(x))
