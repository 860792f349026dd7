"""Synchronized batch normalization for data-parallel PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from syncnorm import comm  # noqa: F401  (light; scripts catch `syncnorm.comm.JobError`)

__version__ = "0.2.0"

if TYPE_CHECKING:
    from syncnorm import binary, functional
    from syncnorm.batchnorm.memory import low_memory
    from syncnorm.batchnorm.modules import SyncBatchNorm, SyncBatchNorm1d, SyncBatchNorm2d, SyncBatchNorm3d
    from syncnorm.batchnorm.profiling import profile
    from syncnorm.batchnorm.recompute import recompute_stats
    from syncnorm.batchnorm.scope import local
    from syncnorm.binary import BinaryConv2d, BinaryLinear
    from syncnorm.comm import init
    from syncnorm.conversion.convert import convert, revert
    from syncnorm.conversion.description import describe
    from syncnorm.conversion.patch import patch
    from syncnorm.lrn import LocalResponseNorm

# Names load on first use, so the launcher starts without importing torch.
_HOMES = {
    "BinaryConv2d": "binary",
    "BinaryLinear": "binary",
    "LocalResponseNorm": "lrn",
    "SyncBatchNorm": "batchnorm.modules",
    "SyncBatchNorm1d": "batchnorm.modules",
    "SyncBatchNorm2d": "batchnorm.modules",
    "SyncBatchNorm3d": "batchnorm.modules",
    "convert": "conversion.convert",
    "describe": "conversion.description",
    "init": "comm",
    "local": "batchnorm.scope",
    "low_memory": "batchnorm.memory",
    "patch": "conversion.patch",
    "profile": "batchnorm.profiling",
    "recompute_stats": "batchnorm.recompute",
    "revert": "conversion.convert",
    "unpickle_fused": "conversion.fusion.classes",
    "unpickle_layer": "conversion.counterparts",
    "unpickle_member": "batchnorm.member",
}

__all__ = [
    "BinaryConv2d",
    "BinaryLinear",
    "LocalResponseNorm",
    "SyncBatchNorm",
    "SyncBatchNorm1d",
    "SyncBatchNorm2d",
    "SyncBatchNorm3d",
    "binary",
    "convert",
    "describe",
    "functional",
    "init",
    "local",
    "low_memory",
    "patch",
    "profile",
    "recompute_stats",
    "revert",
]


def __getattr__(name: str) -> Any:
    if name not in __all__ and name not in _HOMES:
        raise AttributeError(f"module 'syncnorm' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"syncnorm.{name}")
    globals()[name] = getattr(import_module(f"syncnorm.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
