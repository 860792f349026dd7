"""Everything that must be true of a call before a kernel sees it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, torch.float64, *_HALVES)


# x, weight, bias, residual, mask, running_mean, running_var and num_batches_tracked. All but x may be None.
Tensors = tuple[Any, ...]


class Settings(NamedTuple):
    """The arguments of a call that are not tensors."""

    batch_statistics: bool
    momentum: float | None  # None is the cumulative average
    eps: float
    activation: str | None
    slope: float  # of leaky ReLU
    unbiased: bool


# The same fields in a plain tuple, which is built several times faster.
Options = tuple[bool, float | None, float, str | None, float, bool]


def check_call(tensors: Tensors, settings: Settings) -> None:
    x, weight, bias, residual, mask, running_mean, running_var, batches = tensors
    _check_settings(settings)
    _check_input(x, settings)
    _check_pair(x, "weight", weight, "bias", bias)
    _check_pair(x, "running_mean", running_mean, "running_var", running_var)
    _check_buffers(running_mean, running_var, settings)
    if batches is not None:
        _check_memory("num_batches_tracked", batches, batches)
        if batches.numel() != 1 or batches.dtype == torch.bool:
            raise ValueError(f"num_batches_tracked must hold one number, not {batches}")
    if residual is not None:
        _check_like("residual", residual, x, x.dtype, x.shape)
    if mask is not None:
        _check_like("mask", mask, x, torch.bool, x.shape[:1] + x.shape[2:])


def _check_settings(settings: Settings) -> None:
    if settings.batch_statistics and not 0 < settings.eps < math.inf:
        raise ValueError(f"eps must be positive and finite to use batch statistics, not {settings.eps}")
    if not 0 <= settings.eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, not {settings.eps}")
    if settings.momentum is not None and not -math.inf < settings.momentum < math.inf:
        raise ValueError(f"momentum must be finite, not {settings.momentum}")


def _check_input(x: Tensor, settings: Settings) -> None:
    _check_memory("the input", x, x)
    if x.dim() < 2:
        raise ValueError(f"expected an input of shape (N, C, ...), but it is {x.dim()}D")
    if x.dtype == torch.int8 and settings.batch_statistics:
        raise TypeError("int8 input is for inference with running statistics, not for batch statistics")
    if x.dtype != torch.int8 and x.dtype not in _FLOATS:
        raise TypeError(
            f"the input's dtype must be float32, float64, float16, bfloat16 or int8, not {x.dtype}"
        )
    if x.shape[1] == 0:
        raise ValueError(f"the input has no channels: its shape is {tuple(x.shape)}")


def _check_pair(
    x: Tensor, first_name: str, first: Tensor | None, second_name: str, second: Tensor | None
) -> None:
    allowed = (
        (x.dtype, torch.float32)
        if x.dtype in _HALVES
        else (torch.float32 if x.dtype == torch.int8 else x.dtype,)
    )
    for name, tensor in (first_name, first), (second_name, second):
        if tensor is None:
            continue
        _check_memory(name, tensor, x)
        if tensor.shape != x.shape[1:2]:
            raise ValueError(
                f"the input of shape {tuple(x.shape)} has {x.shape[1]} channels, "
                f"but {name} has shape {tuple(tensor.shape)}"
            )
        if tensor.dtype not in allowed:
            wanted = " or ".join([str(dtype) for dtype in allowed])
            raise TypeError(f"{name} has dtype {tensor.dtype}, but {x.dtype} input needs {wanted}")
    if first is not None and second is not None and first.dtype != second.dtype:
        raise TypeError(f"{first_name} has dtype {first.dtype}, but {second_name} has {second.dtype}")


def _check_buffers(running_mean: Tensor | None, running_var: Tensor | None, settings: Settings) -> None:
    if (running_mean is None) != (running_var is None):
        raise ValueError("give both running_mean and running_var, or neither")
    if running_mean is None or running_var is None:
        if not settings.batch_statistics:
            raise ValueError("running_mean and running_var are needed where batch statistics are not used")
        return
    for name, buffer in ("running_mean", running_mean), ("running_var", running_var):
        if buffer.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but batch norm is not differentiable in it")
        if settings.batch_statistics and buffer.shape[0] > 1 and buffer.stride() == (0,):
            raise ValueError(f"{name} is updated in place, but its channels share one value: its stride is 0")


def _check_like(name: str, tensor: Tensor, x: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    _check_memory(name, tensor, x)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but input {tuple(x.shape)} needs {tuple(shape)}"
        )
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, not {tensor.dtype}")


def _check_memory(name: str, tensor: Tensor, x: Tensor) -> None:
    if not issubclass(type(tensor), Tensor):  # a weak proxy would pass `isinstance`
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a nested one or {tensor.layout}")
    if tensor.device != x.device:
        raise ValueError(f"the input is on device {x.device}, but {name} is on {tensor.device}")
