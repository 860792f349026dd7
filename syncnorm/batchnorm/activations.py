"""The activations that a layer can apply, in torch's operators."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "hardswish": F.hardswish,
    "mish": F.mish,
}


def checked_activation(activation: str | None, negative_slope: float) -> tuple[str | None, float]:
    """The name and slope that a call carries. The slope is 0 except for leaky ReLU."""
    if activation is not None and activation not in FUNCTIONS:
        raise ValueError(f"activation must be None or one of {list(FUNCTIONS)}, not {activation!r}")
    if activation != "leaky_relu":
        return activation, 0.0
    if not -math.inf < negative_slope < math.inf:
        raise ValueError(f"negative_slope must be finite, not {negative_slope}")
    return activation, float(negative_slope)


def activate(x: Tensor, activation: str | None, slope: float) -> Tensor:
    if activation is None:
        return x
    return F.leaky_relu(x, slope) if activation == "leaky_relu" else FUNCTIONS[activation](x)


def closed_gates(dy: Tensor, y: Tensor, activation: str, slope: float) -> Tensor:
    """The gradient before a ReLU, a ReLU6 or a leaky ReLU whose slope is not negative, from its output."""
    closed = (y <= 0) | (y >= 6) if activation == "relu6" else y <= 0
    return torch.where(closed, dy * slope if slope else 0, dy)
