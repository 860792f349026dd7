"""Backward in torch's own operators, for `create_graph=True` and batched gradients."""

from typing import Any

import torch
from torch import Tensor

from syncnorm._compat import has_storage
from syncnorm.batchnorm.activations import activate
from syncnorm.batchnorm.member import Exchanges
from syncnorm.batchnorm.plan import Plan
from syncnorm.kernels.batchnorm import CURVED


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, exchanges: Exchanges, order: int) -> Tensor:
        ctx.next = exchanges, order + 1
        phase = "backward with create_graph" if order == 1 else f"derivative of order {order}"
        return exchanges.get(phase, values.numel()).sum(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sum_over_ranks(gradient, *ctx.next), None, None


def _sum_over_ranks(values: Tensor, exchanges: Exchanges, order: int) -> Tensor:
    if not has_storage(values):
        raise RuntimeError(
            "Synchronized batch norm cannot exchange batched gradients: pass vectorize=False, or run the "
            "forward after model.eval() or inside `with syncnorm.local():`."
        )
    return _SumOverRanks.apply(values, exchanges, order)


def _open_gates(plan: Plan, x: Tensor, mask: Tensor | None, saved: Tensor, gates: Tensor | None) -> Tensor:
    """Where the activation let its input through, exactly as the kernels decided it."""
    residual_only = False, False, False, True
    with torch.no_grad():
        *_, gated = plan.frozen_relu().backward(
            None, torch.ones_like(x), x, mask, saved, gates, residual_only
        )
    assert gated is not None
    return gated != 0


def _slopes(s: Tensor, activation: str | None) -> Tensor:
    """A curve's slope at s, as a function of s if that is being differentiated."""
    differentiated = s.requires_grad
    with torch.enable_grad():
        y = activate(s.requires_grad_(), activation, 0.0)
    return torch.autograd.grad(y, s, torch.ones_like(y), create_graph=differentiated)[0]


def backward(
    plan: Plan,
    exchanges: Exchanges | None,
    dy: Tensor,
    tensors: tuple[Any, ...],
    saved: Tensor,
    wanted: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """As `Plan.backward`. The bias and the residual are among the `tensors` only for a curved activation."""
    x, weight, bias, residual, mask, gates = tensors
    plan.check_saved(x, mask, gates, residual)
    settings, real = plan.settings, torch.promote_types(x.dtype, torch.float32)
    axes = [0, *range(2, x.dim())]

    def spread(per_channel: Tensor) -> Tensor:
        return per_channel.to(real).view(-1, *[1] * (x.dim() - 2))

    def kept(values: Tensor) -> Tensor:
        return values if mask is None else values.where(mask.unsqueeze(1), 0)

    def sums(*terms: Tensor) -> Tensor:
        return torch.stack([term.sum(axes, dtype=torch.float64) for term in terms])

    def averages(local: Tensor) -> Tensor:
        return (_sum_over_ranks(local, exchanges, 1) if exchanges else local) / saved[-1].clamp(min=1)

    mean, invstd = saved[:-1].view(4, -1)[:2]
    gradient, centred, rest = kept(dy.to(real)), kept(x.to(real) - spread(mean)), mean - mean.to(real)
    if settings.batch_statistics:
        # The statistics again, as functions of every rank's x. A curve's slope needs them first. Every
        # activation takes the same two exchanges, since ranks need not fuse alike.
        rest, square = averages(sums(centred, centred * centred))
        invstd = (square - rest * rest + settings.eps).rsqrt()
    if settings.activation in CURVED:
        s = (centred - spread(rest)) * spread(invstd if weight is None else invstd * weight)
        s = s if bias is None else s + spread(bias)
        gradient = gradient * _slopes(s if residual is None else s + kept(residual), settings.activation)
    elif settings.activation is not None:
        closed = gradient * settings.slope if settings.slope else 0
        gradient = gradient.where(_open_gates(plan, x, mask, saved, gates), closed)
    local, direction = sums(gradient, gradient * centred), gradient
    if settings.batch_statistics:
        average, product = averages(local)
        projection = (product - rest * average) * invstd * invstd
        direction = gradient - spread(average) - (centred - spread(rest)) * spread(projection)
    dx = kept(direction * spread(invstd if weight is None else invstd * weight))
    results = dx, (local[1] - rest * local[0]) * invstd, local[0], gradient
    dtypes = x.dtype, plan.variant.parameter_dtype, plan.variant.parameter_dtype, x.dtype
    return tuple(
        result.to(dtype) if want else None
        for result, dtype, want in zip(results, dtypes, wanted, strict=False)
    )
