"""Runs a batch norm, an optional add and an activation as one layer, in a model that was not written so.

A module whose forward holds the pattern changes its class and nothing else. The layers and activations are
untouched, so anything else that calls them sees no difference.
"""

import inspect
from types import MethodType

from torch import nn

from syncnorm.conversion.fusion.classes import fused_class
from syncnorm.conversion.fusion.prediction import Prediction
from syncnorm.conversion.fusion.running import is_fused, unfused_class


def fuse(model: nn.Module) -> None:
    prediction = Prediction(model, heed_hooks=False)  # hooks come and go
    needed = {each for fusion in prediction.fusions for each in fusion.modules if prediction.is_fused(each)}
    # Wrap policies take the class of one block for that of all.
    blocks = {unfused_class(type(module)) for module in needed} - {nn.Sequential}
    for module in model.modules():
        cls: type = type(module)
        if (module in needed or cls in blocks) and not is_fused(module):
            module.__class__ = fused_class(cls)


def unfuse(model: nn.Module) -> None:
    for module in filter(is_fused, model.modules()):
        overrides = vars(fused_class(module._unfused)).values()
        for name, member in vars(module).items():  # as after `module.forward = module.other_method`
            if isinstance(member, MethodType) and member.__func__ in overrides:
                vars(module)[name] = MethodType(inspect.unwrap(member.__func__), member.__self__)
        module.__class__ = _without_fusion(type(module))


def _without_fusion(cls: type) -> type:
    """`fully_shard` and parametrizations derive classes from ours, which other models may share."""
    if unfused_class(cls) is not cls or not hasattr(cls, "_unfused"):
        return unfused_class(cls)
    return type(cls)(cls.__name__, tuple(map(_without_fusion, cls.__bases__)), dict(vars(cls)))
