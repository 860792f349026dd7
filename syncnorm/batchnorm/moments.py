"""Batch and running statistics in torch's operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from syncnorm.batchnorm.checks import Settings

Moments = tuple[Tensor, Tensor, Tensor]  # a batch's mean, biased variance and count, in float64


def batch_moments(x: Tensor, mask: Tensor | None) -> Moments:
    axes = [0, *range(2, x.dim())]
    kept = torch.ones_like(x[:, :1], dtype=torch.bool) if mask is None else mask.unsqueeze(1)
    count, wide = kept.sum(dtype=torch.float64), x.double().where(kept, 0)
    mean = wide.sum(axes, keepdim=True) / count.clamp(min=1)
    return mean.flatten(), (wide - mean).where(kept, 0).square().sum(axes) / count.clamp(min=1), count


def moments_of(saved: Tensor, eps: float) -> Moments:
    """From the state that a forward saved."""
    mean, invstd = saved[:-1].view(4, -1)[:2]
    return mean, (invstd**-2 - eps).clamp(min=0), saved[-1]


def update_running(
    buffers: Sequence[Any], moments: Moments, wanted: Tensor | bool, settings: Settings
) -> None:
    """What `Kernels.normalize` does to the running mean, variance and batch counter, if `wanted` is true."""
    running_mean, running_var, batches = buffers
    if running_mean is not None:
        mean, variance, count = moments
        if settings.unbiased:
            variance = variance * count / (count - 1)
        factor: Tensor | float | None = settings.momentum
        if factor is None:
            factor = 0.0 if batches is None else 1 / (batches.double().view(()) + 1)
        mean = (1 - factor) * running_mean.double() + factor * mean
        variance = (1 - factor) * running_var.double() + factor * variance
        largest = torch.finfo(running_mean.dtype).max
        due = (count > 1) & wanted & (mean.abs() <= largest) & (variance.abs() <= largest)
        for buffer, value in (running_mean, mean), (running_var, variance):
            buffer.copy_(value.to(buffer.dtype).where(due, buffer))
    if batches is not None:
        batches.add_(wanted)
