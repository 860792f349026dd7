"""The layers as functions."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from syncnorm.batchnorm import function
from syncnorm.batchnorm.activations import checked_activation
from syncnorm.batchnorm.member import Member, functional_member
from syncnorm.lrn import local_response_norm

__all__ = ["batch_norm", "local_response_norm"]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    process_group: Any = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    unbiased_running_var: bool = True,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, synchronized when `training`. See `SyncBatchNorm` for the rest."""
    if isinstance(input, Proxy):
        arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
        extras = dict(process_group=process_group, activation=activation, negative_slope=negative_slope)
        extras |= dict(residual=residual, mask=mask, unbiased_running_var=unbiased_running_var)
        return input.tracer.create_proxy("call_function", batch_norm, arguments, extras)  # type: ignore[return-value]
    if input.shape == (0,):  # torch accepts this shape, though it has no channel axis
        return torch.nn.functional.batch_norm(
            input, running_mean, running_var, weight, bias, training, momentum, eps
        )
    if momentum is None:
        raise TypeError(
            "momentum must be a number here: a cumulative average needs the module's batch counter"
        )
    options = (
        bool(training),
        momentum,
        eps,
        *checked_activation(activation, negative_slope),
        unbiased_running_var,
    )
    tensors = input, weight, bias, residual, mask, running_mean, running_var, None
    return function.batch_norm(tensors, options, _member(process_group) if training else None)


def _member(process_group: Any) -> Member:
    if not torch.compiler.is_dynamo_compiling():
        return functional_member(process_group)
    from syncnorm.batchnorm import traced

    return traced.compiled_member(process_group)
