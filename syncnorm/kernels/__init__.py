"""Local primitives, one folder per device type. Kernels never communicate and check nothing."""

from collections.abc import Hashable
from importlib import import_module
from typing import Any, TypeVar

import torch

Plan = TypeVar("Plan")

BACKENDS = {"cpu": "syncnorm.kernels.cpu", "cuda": "syncnorm.kernels.cuda"}

# Checked calls, keyed by everything their checks read, so a repeated call costs one lookup.
plans: dict[Hashable, Any] = {}
_MOST_PLANS = 4096


def load(operation: str, device: torch.device) -> Any:
    """The module that implements `operation` on this device."""
    if device.type not in BACKENDS:
        raise ValueError(f"syncnorm runs on CPU and CUDA tensors, but the input is on {device}")
    return import_module(f"{BACKENDS[device.type]}.{operation}")


def remember(key: Hashable, plan: Plan) -> Plan:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan
