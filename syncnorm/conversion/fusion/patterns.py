"""What can be fused with a batch norm, and what it may wait for."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Activation = tuple[str, float]  # a name and a slope


def _always(name: str) -> Callable[..., Activation]:
    return lambda inplace=False: (name, 0.0)


def _leaky_relu(negative_slope: Any = 0.01, inplace: bool = False) -> Activation | None:
    finite = isinstance(negative_slope, int | float) and -math.inf < negative_slope < math.inf
    return ("leaky_relu", float(negative_slope)) if finite else None


def _hardtanh(min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Activation | None:
    return ("relu6", 0.0) if min_val == 0 and max_val == 6 else None


def _gelu(approximate: str = "none") -> Activation | None:
    return {"none": ("gelu", 0.0), "tanh": ("gelu_tanh", 0.0)}.get(approximate)


# Each function, with a reader of its other arguments. A module counts if its forward calls one of these.
ACTIVATIONS: tuple[tuple[Any, Callable[..., Activation | None]], ...] = (
    *((function, _always("relu")) for function in (F.relu, torch.relu, torch.relu_)),
    *((function, _always(function.__name__)) for function in (F.silu, F.relu6, F.hardswish, F.mish)),
    (F.hardtanh, _hardtanh),
    (F.gelu, _gelu),
    (F.leaky_relu, _leaky_relu),
    (F.leaky_relu_, _leaky_relu),
)

# A layer may wait for a shortcut made of these: they neither write to a tensor nor communicate.
PURE_MODULES = (
    *(nn.Identity, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.Upsample, nn.ZeroPad2d),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
)


def activation_of(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Activation | None:
    for function, read in ACTIVATIONS:
        if callee is function and "out" not in kwargs:
            return read(*args, **kwargs)
    return None


def is_residual(other: Any, x: Tensor) -> bool:
    """Whether adding `other` to a tensor like x neither broadcasts nor converts."""
    return (
        type(other) is Tensor
        and other.layout is torch.strided
        and not other.is_nested
        and (other.shape, other.dtype, other.device) == (x.shape, x.dtype, x.device)
    )
