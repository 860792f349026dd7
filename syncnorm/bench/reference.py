"""The float64 results that every contender is checked against before it is timed."""

from collections.abc import Callable

import torch
from torch import Tensor

EPS = 1e-5

# Loose enough for any honest way of rounding. Unsynchronized statistics miss by far more.
TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2, "int8": 1e-2}

Total = Callable[[Tensor], Tensor]  # adds over the ranks that share statistics


def error(actual: Tensor, expected: Tensor) -> float:
    """The root-mean-square error, relative to the expected values' size or to 1, the size of the inputs."""
    if actual.shape != expected.shape:
        return torch.inf
    size = expected.square().mean().sqrt().clamp(min=1)
    return ((actual.double() - expected).square().mean().sqrt() / size).nan_to_num(torch.inf).item()


def channel_sum(values: Tensor) -> Tensor:
    return values.sum([0, *range(2, values.dim())], keepdim=True)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.double().view(1, -1, *[1] * (x.dim() - 2))


def statistics(x: Tensor, valid: Tensor, total: Total) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and biased variance of each channel, where `valid` is 1."""
    count = total(channel_sum(valid.expand_as(x)))
    mean = total(channel_sum(x * valid)) / count
    return count, mean, total(channel_sum((x - mean).square() * valid)) / count


def standardize(x: Tensor, total: Total) -> Tensor:
    _, mean, variance = statistics(x, x.new_ones(()), total)
    return (x - mean) / (variance + EPS).sqrt()


def batch_norm(
    x: Tensor,
    dy: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | float,
    valid: Tensor,
    gate: Tensor | None,
    curve: Callable[[Tensor], Tensor] | None,
    supplied: tuple[Tensor, Tensor] | None,
    total: Total,
) -> list[Tensor]:
    """y, then the gradients of x, weight, bias and residual. `gate` is where a ReLU passes the gradient."""
    count, mean, variance = (None, *supplied) if supplied else statistics(x, valid, total)
    scale = (variance + EPS).rsqrt()
    standard = (x - mean) * scale
    y, dy = (standard * weight + bias + residual) * valid, dy * valid
    if gate is not None:
        y, dy = y.relu(), dy * gate
    if curve is not None:
        y, dy = torch.autograd.functional.vjp(curve, y, dy)
    dweight, dbias = channel_sum(dy * standard), channel_sum(dy)
    centred = dy if count is None else dy - (total(dbias) + standard * total(dweight)) / count
    return [y, centred * weight * scale * valid, dweight.flatten(), dbias.flatten(), dy]


def binarize(weight: Tensor, ratio: float) -> Tensor:
    """A binary layer's weights in evaluation."""
    filters = weight.flatten(1)
    binary = filters.abs().mean(1, keepdim=True) * torch.where(filters < 0, -1, 1)
    errors = (filters - binary).abs().sum(1) / filters.abs().sum(1)
    real = errors.topk(int((1 - ratio) * len(filters))).indices
    binary[real] = filters[real]
    return binary.view(weight.shape)
