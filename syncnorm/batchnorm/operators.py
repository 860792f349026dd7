"""The two passes as torch operators, for torch.compile.

They never see the buffers, which the graph updates. Activation checkpointing cannot recompute an operator
that mutates its arguments, nor one whose arguments a later call has changed.
"""

from typing import Any

import torch
from torch import Tensor

from syncnorm import custom_ops, tracing
from syncnorm.batchnorm import passes
from syncnorm.batchnorm.autograd import no_positions
from syncnorm.batchnorm.checks import Options, Settings
from syncnorm.batchnorm.moments import update_running
from syncnorm.batchnorm.passes import NO_BUFFERS, Buffers
from syncnorm.batchnorm.plan import gate_words, plan_for
from syncnorm.batchnorm.site import Site
from syncnorm.comm import resolve

# The operators decide on the host whom to exchange with, so a replayed CUDA graph must leave them out.
_ON_HOST = torch.Tag.cudagraph_unsafe
_ALONE = -1


def _options(eps: float, slope: float | None, batch_statistics: bool = True) -> Options:
    return batch_statistics, 0.0, eps, slope, True


def _fake_forward(x: Tensor, weight: Any, bias: Any, residual: Any, *rest: Any) -> list[Tensor]:
    tracing.keep_operator_order()
    slope = rest[-1]
    gated = residual is not None and slope is not None
    return [
        torch.empty_like(x),
        x.new_empty((), dtype=torch.bool),
        x.new_empty(1 + 4 * x.shape[1], dtype=torch.float64),
        torch.empty((), dtype=torch.int64, device="cpu"),
        *([x.new_empty(gate_words(x), dtype=torch.int64)] if gated else []),
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], results: list[Tensor]) -> None:
    x, weight, bias, residual, mask, _, eps, slope = inputs
    _, _, saved, site_key, *gates = results
    ctx.save_for_backward(x, weight, bias, mask, saved, site_key, gates[0] if gates else None)
    ctx.mark_non_differentiable(*results[1:])
    ctx.options = residual is not None, eps, slope
    # A residual that nothing gates gets dy itself, which an operator may not return.
    ctx.gated = slope is not None or mask is not None


def _differentiate(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    wanted = [*needed[:3], needed[3] and ctx.gated]
    results = iter(_backward(dy, wanted, *ctx.options, *ctx.saved_tensors))
    dx, dweight, dbias, dresidual = (next(results) if want else None for want in wanted)
    return dx, dweight, dbias, dy if needed[3] and not ctx.gated else dresidual, None, None, None, None


@custom_ops.define("batch_norm_forward", _fake_forward, _ON_HOST, save=_save, gradient=_differentiate)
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
    """y, whether to update buffers, the saved state, the key that backward exchanges under, and any gates."""
    site = None if key is None else Site.numbered(key.tolist())  # type: ignore[arg-type]
    if site is not None and site.idle:
        mask = no_positions(x)
    plan = plan_for(x, weight, bias, residual, mask, *NO_BUFFERS, _options(eps, slope))
    recomputing = tracing.in_backward()
    peers = None if site is None else site.peers(recomputing)
    updating = site is not None and not recomputing and site.collected is None
    y, saved, gates = passes.forward(plan, peers, x, weight, bias, residual, mask, NO_BUFFERS, True)
    assert saved is not None
    if site is not None and site.collected is not None:
        site.collected.append(saved.clone())
    site_key = torch.full((), peers.number if peers else _ALONE, device="cpu")
    results = [y, x.new_full((), updating, dtype=torch.bool), saved, site_key]
    return results if gates is None else [*results, gates]


def _fake_backward(dy: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    tracing.keep_operator_order()
    x, weight, bias = arguments[3:6]
    return [
        torch.empty_like(x) if like is x else like.new_empty(like.shape)
        for like, want in zip((x, weight, bias, x), wanted, strict=True)
        if want
    ]


@custom_ops.define("batch_norm_gradients", _fake_backward, _ON_HOST)
def _backward(
    dy: Tensor,
    wanted: list[bool],
    residual: bool,
    eps: float,
    slope: float | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    saved: Tensor,
    site_key: Tensor,
    gates: Tensor | None,
) -> list[Tensor]:
    """The `wanted` ones of the gradients of x, weight, bias and residual."""
    plan = plan_for(x, weight, bias, x if residual else None, mask, *NO_BUFFERS, _options(eps, slope))
    peers = None
    if (number := site_key.tolist()) != _ALONE:
        site = Site.numbered(number)  # type: ignore[arg-type]
        group = resolve(site.process_group)
        peers = None if group is None else site.meet(group)
    gradients = passes.backward(plan, peers, dy, x, mask, saved, gates, tuple(wanted))
    return [gradient for gradient in gradients if gradient is not None]


@custom_ops.define("batch_norm_int8", lambda x, *_: torch.empty_like(x))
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
    plan = plan_for(*tensors, *buffers, _options(eps, slope, batch_statistics=False))
    return passes.forward(plan, None, *tensors, buffers, False)[0]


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
    y, updating, saved, *_ = _forward(x, weight, bias, residual, mask, key, settings.eps, settings.slope)
    update_running(*buffers, saved, updating, settings)
    return y
