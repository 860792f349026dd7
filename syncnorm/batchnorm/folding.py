"""Tells `torch.ao.quantization.fuse_modules`, which looks layers up by their exact class, about ours."""

from collections.abc import Callable
from functools import partial

from torch import nn

from syncnorm import _compat


def add_fuser_methods(theirs: type, ours: type) -> None:
    methods = _compat.fuser_methods()
    for classes, method in list(methods.items()):
        if theirs in classes:
            methods[tuple(ours if cls is theirs else cls for cls in classes)] = partial(_fold, method)


def _fold(method: Callable[..., nn.Module], is_qat: bool, *modules: nn.Module) -> nn.Module:
    if is_qat or isinstance(modules[0], _compat.BatchNormBase):
        raise TypeError(
            "torch's fused module would not synchronize this batch norm: call syncnorm.revert(model) first."
        )
    return method(is_qat, *modules)
