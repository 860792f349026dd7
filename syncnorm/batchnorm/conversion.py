"""From torch's batch norm layers to the synchronized ones."""

from typing import Any

from torch import nn

from syncnorm.batchnorm import naming
from syncnorm.batchnorm.modules import SyncBatchNorm, SyncBatchNorm1d, SyncBatchNorm2d, SyncBatchNorm3d

_COUNTERPARTS: dict[type, type[SyncBatchNorm]] = {
    nn.BatchNorm1d: SyncBatchNorm1d,
    nn.BatchNorm2d: SyncBatchNorm2d,
    nn.BatchNorm3d: SyncBatchNorm3d,
}


def convert(model: nn.Module, process_group: Any = None) -> nn.Module:
    """Makes every batch norm of `model` a synchronized one, in place."""
    for layer in model.modules():
        if type(layer) in _COUNTERPARTS:
            layer.__class__ = _COUNTERPARTS[type(layer)]
            layer._configure(process_group)
    naming.name_layers(model)
    return model
