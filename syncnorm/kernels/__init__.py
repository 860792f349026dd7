"""Local primitives, one folder per device type. Kernels never communicate and check nothing."""

from collections.abc import Callable, Hashable
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import torch

Plan = TypeVar("Plan")
Reader = Callable[..., Any]  # of tensors, from `dlpack()`

BACKENDS = {"cpu": "syncnorm.kernels.cpu", "cuda": "syncnorm.kernels.cuda"}

# Checked calls, keyed by everything their checks read, so a repeated call costs one lookup.
plans: dict[Hashable, Any] = {}
_MOST_PLANS = 4096


def load(operation: str, device: torch.device) -> Any:
    """The module that implements `operation` on this device."""
    if device.type not in BACKENDS:
        raise ValueError(f"syncnorm runs on CPU and CUDA tensors, but the input is on {device}")
    return import_module(f"{BACKENDS[device.type]}.{operation}")


@cache
def dlpack() -> Any:
    """The module that reads tensors for every backend. It loads Numba, so it waits for the first call."""
    return import_module("syncnorm.kernels.cpu.dlpack")


def remember(key: tuple[Hashable, ...], plan: Plan) -> Plan:
    if key[0] is None:  # tensors that could not be described
        return plan
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan
