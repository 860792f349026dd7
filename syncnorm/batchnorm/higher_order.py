"""Backward in torch's own operators, for `create_graph=True` and batched gradients."""

from typing import Any

import torch
from torch import Tensor

from syncnorm._compat import has_storage
from syncnorm.batchnorm.member import Exchanges
from syncnorm.batchnorm.plan import Plan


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


def backward(
    plan: Plan,
    exchanges: Exchanges | None,
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    saved: Tensor,
    gates: Tensor | None,
    wanted: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """As `Plan.backward`."""
    plan.check_saved(x, mask, gates)
    settings, real = plan.settings, torch.promote_types(x.dtype, torch.float32)
    axes = [0, *range(2, x.dim())]

    def spread(per_channel: Tensor) -> Tensor:
        return per_channel.to(real).view(-1, *[1] * (x.dim() - 2))

    def kept(values: Tensor) -> Tensor:
        return values if mask is None else values.where(mask.unsqueeze(1), 0)

    mean, invstd = saved[:-1].view(4, -1)[:2]
    gradient = dy.to(real)
    if settings.activation is not None:
        closed = gradient * settings.slope if settings.slope else 0
        gradient = gradient.where(_open_gates(plan, x, mask, saved, gates), closed)
    gradient, centred = kept(gradient), kept(x.to(real) - spread(mean))
    terms = gradient, gradient * centred, centred, centred * centred
    local = torch.stack([term.sum(axes, dtype=torch.float64) for term in terms])
    rest, direction = mean - mean.to(real), gradient
    if settings.batch_statistics:
        # The statistics again, this time as functions of every rank's x.
        total = _sum_over_ranks(local, exchanges, 1) if exchanges else local
        average, product, rest, square = total / saved[-1].clamp(min=1)
        invstd = (square - rest * rest + settings.eps).rsqrt()
        projection = (product - rest * average) * invstd * invstd
        direction = gradient - spread(average) - (centred - spread(rest)) * spread(projection)
    dx = kept(direction * spread(invstd if weight is None else invstd * weight))
    results = dx, (local[1] - rest * local[0]) * invstd, local[0], gradient
    dtypes = x.dtype, plan.variant.parameter_dtype, plan.variant.parameter_dtype, x.dtype
    return tuple(
        result.to(dtype) if want else None
        for result, dtype, want in zip(results, dtypes, wanted, strict=False)
    )
