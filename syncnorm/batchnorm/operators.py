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
from syncnorm.batchnorm.activations import activate, closed_gates
from syncnorm.batchnorm.checks import Settings, Tensors
from syncnorm.batchnorm.member import Member, numbered
from syncnorm.batchnorm.moments import moments_of, update_running
from syncnorm.batchnorm.plan import NO_BUFFERS, Plan, plan_for, without_positions
from syncnorm.comm import resolve
from syncnorm.kernels.batchnorm import CURVED, GATED

# Otherwise Inductor would copy each channels-last convolution's output back to the layout of eager mode.
_ANY_LAYOUT = torch.Tag.flexible_layout


def batch_norm(tensors: Tensors, settings: Settings, member: Member | None, replayable: bool) -> Tensor:
    """A `replayable` call does nothing on the host that a CUDA graph of it would miss."""
    if settings.slope < 0 and tensors[3] is not None:  # backward could not read the gates off the output
        y = batch_norm(tensors, settings._replace(activation=None, slope=0.0), member, replayable)
        return activate(y, settings.activation, settings.slope)
    number = None if member is None else member.key
    forward = FORWARD[replayable]
    y, updating, saved, *_ = forward(*tensors[:5], number, *settings[2:5], replayable, None)
    update_running(tensors[5:], moments_of(saved, settings.eps), updating, settings)
    return y


def _keep_program_order() -> None:
    """Inductor orders operators by their tensors' sizes, which may differ between ranks.

    The fake kernels call this, since they run on whichever thread is about to compile the graph.
    """
    _compat.add_inductor_pass(_chain_exchanges, "syncnorm: exchanges in program order")


def _chain_exchanges(graph: torch.fx.Graph) -> None:
    """Passes each operator the last and smallest result of the one before, so that none can overtake."""
    ours = [node for node in graph.nodes if str(node.target).startswith("syncnorm.batch_norm_")]
    for before, node in pairwise(ours):
        last = len(before.meta["val"]) - 1
        with graph.inserting_after(before):
            result = graph.call_function(operator.getitem, (before, last))
        result.meta["val"] = before.meta["val"][last]
        node.update_arg(len(node.args) - 1, result)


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


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    number: int | None,
    eps: float,
    activation: str | None,
    slope: float,
    replayable: bool,
    after: Tensor | None,
) -> list[Tensor]:
    """y, whether to update buffers, the saved state and, unless `replayable`, whether it was exchanged."""
    member = None if number is None else numbered[number]
    tensors: Tensors = x, weight, bias, residual, mask, *NO_BUFFERS
    if member is not None and member.idle:
        tensors = without_positions(tensors)
    plan, addresses = _plan(tensors, member, True, eps, activation, slope)
    exchanges = None if member is None else plan.exchanges_of(member)
    y, saved, _ = plan.forward(exchanges, tensors, addresses, False, True)
    if member is not None and member.collected is not None:
        member.collected.append(saved.clone())
    updating = member is not None and member.collected is None and not tracing.in_backward()
    return _results(y, updating, saved, None if replayable else exchanges is not None)


def _results(y: Tensor, updating: bool, saved: Tensor, exchanged: bool | None) -> list[Tensor]:
    results = [y, y.new_full((), updating, dtype=torch.bool), saved]
    return results if exchanged is None else [*results, torch.full((), exchanged, device="cpu")]


def _fake_forward(x: Tensor, *arguments: Any) -> list[Tensor]:
    _keep_program_order()
    saved, replayable = x.new_empty(1 + 4 * x.shape[1], dtype=torch.float64), arguments[-2]
    return _results(torch.empty_like(x), True, saved, None if replayable else True)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, residual, mask, ctx.number, ctx.eps, ctx.activation, ctx.slope, ctx.replayable, _ = (
        inputs
    )
    y, _, saved, *exchanged = output
    # The kernels' own gates are bits in x's order in memory, which Inductor may change before backward.
    gated = y if residual is not None and ctx.activation in GATED else None
    reread = residual if ctx.activation in CURVED else None
    ctx.save_for_backward(gated, x, weight, bias, reread, mask, saved, next(iter(exchanged), None))
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    gated, *tensors = ctx.saved_tensors
    needed, dy, activation, (reread, mask) = ctx.needs_input_grad, gradients[0], ctx.activation, tensors[3:5]
    if gated is not None:  # Inductor fuses this with the sum that dy usually is
        dy, activation = closed_gates(dy, gated, activation, ctx.slope), None
    wanted = [*needed[:3], needed[3] and reread is not None]
    options = ctx.number, ctx.eps, activation, ctx.slope
    results = iter(_BACKWARD[ctx.replayable](dy, wanted, *tensors, *options, None))
    dx, dweight, dbias, dresidual = (next(results) if want else None for want in wanted)
    if needed[3] and reread is None:
        dresidual = dy if mask is None else dy.where(mask.unsqueeze(1), 0)
    return dx, dweight, dbias, dresidual, *[None] * 7


def _backward(
    dy: Tensor,
    wanted: list[bool],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    saved: Tensor,
    exchanged: Tensor | None,
    number: int | None,
    eps: float,
    activation: str | None,
    slope: float,
    after: Tensor | None,
) -> list[Tensor]:
    """The `wanted` ones of the gradients of x, weight, bias and residual."""
    member, group = None if number is None else numbered.get(number), None
    if number is not None and (exchanged is None or exchanged):
        group = resolve(member and member.process_group)
    if group and not member:
        raise RuntimeError("a compiled batch norm was deleted before its backward: keep the model until then")
    plan, _ = _plan((x, weight, bias, residual, mask, *NO_BUFFERS), member, True, eps, activation, slope)
    if (saved.shape, saved.dtype, saved.device) != ((1 + 4 * x.shape[1],), torch.float64, x.device):
        raise RuntimeError(
            "the statistics that batch norm saved came back with another size, dtype or device"
        )
    exchanges = member.met.get(group) or member.meet(group, x.device) if member and group else None
    gradients = plan.backward(exchanges, dy, x, mask, saved.contiguous(), None, tuple(wanted), residual)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_backward(
    dy: Tensor, wanted: list[bool], x: Tensor, weight: Any, bias: Any, *_: Any
) -> list[Tensor]:
    _keep_program_order()
    return [
        torch.empty_like(x) if like is x else like.new_empty(like.shape)
        for like, want in zip((x, weight, bias, x), wanted, strict=True)
        if want
    ]


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError("batch norm's compiled backward has no derivative; for higher ones, do not compile")


FORWARD, _BACKWARD = {}, {}
for _replayable, _place in (True, "replayable"), (False, "on_host"):
    _tags = (_ANY_LAYOUT,) if _replayable else (_ANY_LAYOUT, torch.Tag.cudagraph_unsafe)
    _first = custom_op(f"syncnorm::batch_norm_forward_{_place}", _forward, mutates_args=(), tags=_tags)
    _first.register_fake(_fake_forward)
    _first.register_autograd(_differentiate, setup_context=_save)
    _second = custom_op(f"syncnorm::batch_norm_backward_{_place}", _backward, mutates_args=(), tags=_tags)
    _second.register_fake(_fake_backward)
    _second.register_autograd(_refuse)
    FORWARD[_replayable], _BACKWARD[_replayable] = _first, _second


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
