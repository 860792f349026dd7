"""The Lightning plugin: `Trainer(plugins=SyncNorm())`, in place of `sync_batchnorm=True`."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

from syncnorm import comm
from syncnorm.batchnorm.modules import SyncBatchNorm
from syncnorm.conversion import fusion
from syncnorm.conversion.convert import convert, revert

__all__ = ["SyncNorm"]

# The same library is published under two names, and each one's Trainer accepts only its own base class.
_BASES: Any = [
    import_module(f"{package}.plugins").LayerSync
    for package in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(package.partition(".")[0])
]
if not _BASES:
    raise ModuleNotFoundError("syncnorm.lightning needs lightning or pytorch-lightning", name="lightning")


class SyncNorm(*_BASES):  # type: ignore[misc]
    """Converts the model for the length of `fit`. Takes the arguments of `syncnorm.convert`."""

    def __init__(self, process_group: Any = None, *, fuse: bool = False) -> None:
        comm.check_group(process_group)
        self.process_group = process_group
        self.fuse = fuse
        self._converted: list[nn.Module] = []

    def apply(self, model: nn.Module) -> nn.Module:
        before = set(_layers(model))
        convert(model, self.process_group, fuse=self.fuse)
        self._converted = [layer for layer in _layers(model) if layer not in before]
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        """Layers that were synchronized before `fit` stay so."""
        if self.fuse:
            fusion.unfuse(model)
        revert(nn.ModuleList(self._converted))
        self._converted = []
        return model


def _layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, SyncBatchNorm)]
