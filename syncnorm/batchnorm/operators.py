"""The two passes as torch operators, for torch.compile.

They never see the buffers, which the graph updates. Activation checkpointing cannot recompute an operator
that mutates its arguments, nor one whose arguments a later call has changed.
"""

from typing import Any

import torch
from torch import Tensor

from syncnorm import tracing
from syncnorm.batchnorm import passes
from syncnorm.batchnorm.autograd import no_positions
from syncnorm.batchnorm.checks import Settings
from syncnorm.batchnorm.moments import update_running
from syncnorm.batchnorm.passes import NO_BUFFERS, Buffers
from syncnorm.batchnorm.plan import gate_words, plan_for
from syncnorm.batchnorm.site import Site
from syncnorm.comm import resolve

# The operators decide on the host whom to exchange with, so a replayed CUDA graph must leave them out.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_ALONE = -1


def _settings(eps: float, slope: float | None) -> Settings:
    return Settings(True, 0.0, eps, slope, True)


@torch.library.custom_op("syncnorm::batch_norm", mutates_args=(), tags=_TAGS)
def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    key: Tensor | None,
    eps: float,
    slope: float | None,
) -> list[Tensor]:
    """y, the saved state, the gates, the key that backward exchanges under, and whether to update buffers."""
    site = None if key is None else Site.numbered(key.tolist())  # type: ignore[arg-type]
    if site is not None and site.idle:
        mask = no_positions(x)
    plan = plan_for(x, weight, bias, residual, mask, *NO_BUFFERS, _settings(eps, slope))
    recomputing = tracing.in_backward()
    peers = None if site is None else site.peers(recomputing)
    updating = site is not None and not recomputing and site.collected is None
    y, saved, gates = passes.forward(plan, peers, x, weight, bias, residual, mask, NO_BUFFERS, True)
    assert saved is not None
    if site is not None and site.collected is not None:
        site.collected.append(saved.clone())
    route = torch.full((), peers.number if peers else _ALONE, device="cpu")
    gates = x.new_empty(0, dtype=torch.int64) if gates is None else gates
    return [y, saved, gates, route, x.new_full((), updating, dtype=torch.bool)]


@_forward.register_fake
def _(x: Tensor, weight: Any, bias: Any, residual: Any, mask: Any, *rest: Any) -> list[Tensor]:
    tracing.keep_operator_order()
    slope = rest[-1]
    return [
        torch.empty_like(x),
        x.new_empty(1 + 4 * x.shape[1], dtype=torch.float64),
        x.new_empty(gate_words(x, residual is not None, slope), dtype=torch.int64),
        torch.empty((), dtype=torch.int64, device="cpu"),
        x.new_empty((), dtype=torch.bool),
    ]


@torch.library.custom_op("syncnorm::batch_norm_backward", mutates_args=(), tags=_TAGS)
def _backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    saved: Tensor,
    gates: Tensor,
    route: Tensor,
    residual: bool,
    eps: float,
    slope: float | None,
    wanted: list[bool],
) -> list[Tensor]:
    """The `wanted` ones of the gradients of x, weight, bias and residual."""
    plan = plan_for(x, weight, bias, x if residual else None, mask, *NO_BUFFERS, _settings(eps, slope))
    peers = None
    if (number := route.tolist()) != _ALONE:
        site = Site.numbered(number)  # type: ignore[arg-type]
        group = resolve(site.process_group)
        peers = None if group is None else site.meet(group)
    gradients = passes.backward(
        plan, peers, dy, x, mask, saved, gates if plan.gate_words else None, tuple(wanted)
    )
    return [gradient for gradient in gradients if gradient is not None]


@_backward.register_fake
def _(dy: Tensor, x: Tensor, weight: Any, bias: Any, *rest: Any) -> list[Tensor]:
    tracing.keep_operator_order()
    return [
        torch.empty_like(x) if like is x else like.new_empty(like.shape)
        for like, want in zip((x, weight, bias, x), rest[-1], strict=True)
        if want
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, residual, mask, _, eps, slope = inputs
    ctx.save_for_backward(x, weight, bias, mask, *output[1:4])
    ctx.mark_non_differentiable(*output[1:])
    ctx.options = residual is not None, eps, slope
    # A residual that nothing gates gets dy itself, which an operator may not return.
    ctx.gated = slope is not None or mask is not None


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    dy, needed = gradients[0], ctx.needs_input_grad
    wanted = [*needed[:3], needed[3] and ctx.gated]
    results = iter(_backward(dy, *ctx.saved_tensors, *ctx.options, wanted))
    dx, dweight, dbias, dresidual = (next(results) if want else None for want in wanted)
    return dx, dweight, dbias, dy if needed[3] and not ctx.gated else dresidual, *[None] * (len(needed) - 4)


_forward.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("syncnorm::batch_norm_int8", mutates_args=())
def int8_inference(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    eps: float,
    slope: float | None,
) -> Tensor:
    tensors, buffers = (x, weight, bias, residual, mask), (running_mean, running_var, None)
    plan = plan_for(*tensors, *buffers, Settings(False, 0.0, eps, slope, True))
    return passes.forward(plan, None, *tensors, buffers, False)[0]


int8_inference.register_fake(lambda x, *_: torch.empty_like(x))


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    buffers: Buffers,
    settings: Settings,
    site: Site | None,
) -> Tensor:
    key = None if site is None else site.key
    if x.is_meta:  # the key is on the CPU, and a mix of devices would send the call there
        key = None
    y, saved, _, _, updating = _forward(x, weight, bias, residual, mask, key, settings.eps, settings.slope)
    update_running(*buffers, saved, updating, settings)
    return y
