"""The layers as functions."""

from typing import Any

import torch
from torch import Tensor

from syncnorm.batchnorm import autograd
from syncnorm.batchnorm.checks import slope_of
from syncnorm.batchnorm.site import functional_site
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
    if input.shape == (0,):  # torch accepts this shape, though it has no channel axis
        return torch.nn.functional.batch_norm(
            input, running_mean, running_var, weight, bias, training, momentum, eps
        )
    if momentum is None:
        raise TypeError(
            "momentum must be a number here: a cumulative average needs the module's batch counter"
        )
    options = bool(training), momentum, eps, slope_of(activation, negative_slope), unbiased_running_var
    site = functional_site(process_group) if training else None
    return autograd.batch_norm(
        input, weight, bias, residual, mask, (running_mean, running_var, None), options, site
    )
