"""Ties the kernels into autograd and torch.compile. Only the input is saved."""

from typing import Any

import torch
from torch import Tensor

from syncnorm import _compat, tracing
from syncnorm.inputs import is_intercepted, is_wrapper
from syncnorm.kernels import BACKENDS
from syncnorm.lrn import composite, plan
from syncnorm.lrn.checks import Settings, check_input


def normalize(x: Tensor, settings: Settings) -> Tensor:
    if settings.beta == 0:  # s⁰ is 1 even where s is NaN
        check_input(x, settings)
        return x.clone()
    if is_intercepted((x,)) or is_wrapper(x) or not (x.is_cpu or x.is_cuda):
        check_input(x, settings)
        # Under a dispatch mode too, which would see an allocation but not the kernel that fills it.
        if x.device.type in BACKENDS and not (tracing.is_exporting() or tracing.is_transformed()):
            return _operator(x, None, *settings)
        return composite.forward(x, settings)
    if x.requires_grad and torch.is_grad_enabled():
        return _LocalResponseNorm.apply(x, settings)
    return plan.run(x, None, settings)


def _gradient(dy: Tensor, x: Tensor, settings: Settings) -> Tensor:
    if torch.is_grad_enabled() or tracing.is_transformed():
        return composite.backward(dy, x, settings)
    if tracing.is_traced([dy]):
        return _operator(x, dy, *settings)
    if not _compat.has_storage(dy):  # autograd.grad(is_grads_batched=True)
        return composite.backward(dy, x, settings)
    return plan.run(x, dy, settings)


class _LocalResponseNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, settings: Settings) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = settings
        return plan.run(x, None, settings)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _gradient(dy, ctx.saved_tensors[0], ctx.settings), None


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.settings = Settings(*inputs[2:])


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(dy, ctx.saved_tensors[0], ctx.settings), None, *[None] * len(ctx.settings)


@torch.library.custom_op("syncnorm::local_response_norm", mutates_args=())
def _operator(
    x: Tensor, dy: Tensor | None, before: int, after: int, alpha: float, beta: float, k: float, within: bool
) -> Tensor:
    """Either direction. Only forward is ever differentiated."""
    return plan.run(x, dy, Settings(before, after, alpha, beta, k, within))


_operator.register_fake(lambda x, *_: torch.empty_like(x))
_operator.register_autograd(_differentiate, setup_context=_save)
