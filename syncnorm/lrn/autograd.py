"""Ties the kernels into autograd and torch.compile. Only the input is saved."""

from typing import Any

import torch
from torch import Tensor

from syncnorm import custom_ops, tracing
from syncnorm.lrn import composite, passes
from syncnorm.lrn.checks import Settings, check_input


def normalize(x: Tensor, settings: Settings) -> Tensor:
    if settings.beta == 0:  # s⁰ is 1 even where s is NaN
        check_input(x, settings)
        return x.clone()
    if tracing.is_traced(x) or x.is_nested or x.layout is not torch.strided:
        check_input(x, settings)
        if tracing.is_exporting() or tracing.is_transformed():
            return composite.forward(x, settings)
        return _operator(x, None, *settings)
    if tracing.dispatch_modes():
        with tracing.without_dispatch_modes():
            return normalize(x, settings)
    if x.requires_grad and torch.is_grad_enabled():
        return _apply(x, settings)
    return passes.run(x, None, settings)


def _gradient(dy: Tensor, x: Tensor, settings: Settings) -> Tensor:
    if torch.is_grad_enabled() or tracing.is_transformed():
        return composite.backward(dy, x, settings)
    if tracing.is_traced(dy):
        return _operator(x, dy, *settings)
    if not tracing.has_storage(dy):  # autograd.grad(is_grads_batched=True)
        return composite.backward(dy, x, settings)
    return passes.run(x, dy, settings)


class _LocalResponseNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: Settings) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = settings
        return passes.run(x, None, settings)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _gradient(dy, ctx.saved_tensors[0], ctx.settings), None


_apply = tracing.lean_apply(_LocalResponseNorm)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.settings = Settings(*inputs[2:])


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(dy, ctx.saved_tensors[0], ctx.settings), None, *[None] * len(ctx.settings)


@custom_ops.define(
    "local_response_norm", lambda x, *_: torch.empty_like(x), save=_save, gradient=_differentiate
)
def _operator(
    x: Tensor, dy: Tensor | None, before: int, after: int, alpha: float, beta: float, k: float, within: bool
) -> Tensor:
    """Either direction. Only forward is ever differentiated."""
    return passes.run(x, dy, Settings(before, after, alpha, beta, k, within))
