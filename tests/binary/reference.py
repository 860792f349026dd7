"""Binary weights in plain float64 PyTorch, and ways to see what a layer drew."""

import torch


def binarized(weight):
    rows = weight.detach().double().flatten(1)
    scale = rows.abs().mean(1, keepdim=True)
    return torch.where(rows < 0, -scale, scale).reshape(weight.shape)


def errors(weight):
    real = weight.detach().double()
    return ((real - binarized(weight)).abs().flatten(1).sum(1) / real.abs().flatten(1).sum(1)).nan_to_num(0)


def mixed(weight, real_filters):
    result = binarized(weight)
    result[real_filters] = weight.detach().double()[real_filters]
    return result


def real_filters(used):
    """Which of the filters that a forward used have more than one magnitude."""
    magnitudes = used.detach().flatten(1).abs()
    return (magnitudes != magnitudes[:, :1]).any(1).nonzero().flatten().tolist()


def drawn(linear):
    """Runs a `BinaryLinear` without bias once, and returns its real filters."""
    weight = linear.weight
    return real_filters(linear(torch.eye(linear.in_features, dtype=weight.dtype, device=weight.device)).T)
