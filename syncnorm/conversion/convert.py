"""From other batch norm layers to the synchronized ones, and back.

A layer changes its class and nothing else, so its identity, parameters, hooks and mode carry over.
"""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from syncnorm import comm
from syncnorm._compat import BUFFERS, BatchNormBase, InstanceNormBase
from syncnorm.batchnorm.modules import Extras, Synchronized
from syncnorm.conversion import fusion
from syncnorm.conversion.counterparts import (
    Unconvertible,
    derived_class,
    original_class,
    synchronized_class,
)

Model = TypeVar("Model", bound=nn.Module)

# What `Synchronized` adds to a layer.
_ATTRIBUTES = ("_member", "_extras", "_own_activation")
STATE = (*_ATTRIBUTES, "__module__")
_METHODS = ("_synchronize", "_set_extras", "_normalize", "process_group")

FOREIGN = "keeps running statistics in code of its own, so they stay local"


def convert(model: Model, process_group: Any = None, *, fuse: bool = False) -> Model:
    """Makes every batch norm in `model` a synchronized one, in place. Returns the model.

    Nothing is communicated. If a layer cannot be converted, a `TypeError` names it and nothing changes.
    `syncnorm.describe(model)` tells what became of each layer.

    Args:
        process_group: as for `SyncBatchNorm`. With None, a layer that already has a group keeps it.
        fuse: also run batch norm → activation and batch norm → add → activation as one layer.
    """
    comm.check_group(process_group)
    classes = _new_classes(model, "convert", lambda module: _class_for(module, process_group))
    for name, module in model.named_modules():
        if why_skipped(module) == FOREIGN:
            warnings.warn(f"{_label(name, module)} {FOREIGN}", stacklevel=2)
    for layer, cls in classes.items():
        group = vars(layer).pop("process_group", None)
        layer.__class__ = cls
        layer._synchronize(group if process_group is None else process_group, Extras())
    for module in model.modules():  # which also tells each layer its path
        regrouped = process_group is not None and isinstance(module, Synchronized)
        if regrouped and module.process_group is not process_group:
            module.process_group = process_group
    if fuse:
        fusion.fuse(model)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert` in place, fusion included. Returns the model.

    If a layer has a setting that torch's lacks, such as an activation given by hand, a `TypeError` names
    it and nothing changes.
    """
    classes = _new_classes(model, "revert", class_before)
    fusion.unfuse(model)
    for layer, cls in classes.items():
        group = layer.process_group
        for name in STATE:
            vars(layer).pop(name, None)
        layer.__class__ = cls
        if isinstance(layer, nn.SyncBatchNorm):
            layer.process_group = group
    return model


def why_skipped(module: nn.Module) -> str | None:
    """For a module that looks like a batch norm but that `convert` leaves alone, the reason."""
    if isinstance(module, InstanceNormBase):
        return "normalizes each sample by itself"
    if isinstance(module, BatchNormBase | Synchronized) or "running_mean" not in getattr(module, BUFFERS):
        return None
    if any("frozen" in cls.__name__.lower() for cls in type(module).__mro__):
        return "has fixed statistics"
    return FOREIGN


def check_model(model: nn.Module, verb: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{verb} takes a torch.nn.Module, not {type(model).__name__}")


def _new_classes(model: nn.Module, verb: str, choose: Callable[[nn.Module], type | None]) -> dict[Any, type]:
    check_model(model, verb)
    classes, problems = {}, []
    for name, module in model.named_modules():
        try:
            if cls := choose(module):
                classes[module] = cls
        except Unconvertible as problem:
            problems.append(f"{_label(name, module)} {problem}")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise TypeError(f"cannot {verb} the model, which is unchanged: {'; '.join(problems[:3])}{more}")
    return classes


def _label(name: str, module: nn.Module) -> str:
    return f"{name or 'the model'!r} ({type(module).__name__})"


def _class_for(module: nn.Module, process_group: Any) -> type | None:
    if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "num_batches_tracked"):
        raise Unconvertible("is compiled by TorchScript")
    if not isinstance(module, BatchNormBase) or isinstance(module, Synchronized):
        return None
    if "forward" in vars(module):
        raise Unconvertible("has had its forward replaced")
    original: type = type(module)
    # The public classes would hide an attribute such as `activation`.
    hides = any(hasattr(module, name) for name in Extras._fields)
    cls = derived_class(original) if hides else synchronized_class(original)
    is_torch_synchronized = isinstance(module, nn.SyncBatchNorm)
    for name in (*_ATTRIBUTES, *_METHODS):
        if hasattr(module, name) and not (is_torch_synchronized and name == "process_group"):
            raise Unconvertible(f"has an attribute {name!r}, which the synchronized layer would overwrite")
    if is_torch_synchronized and process_group is None:
        comm.check_group(module.process_group)
    return cls


def class_before(module: nn.Module) -> type | None:
    if not isinstance(module, Synchronized):
        return None
    if options := Extras._make(module._extras).in_effect():
        settings = ", ".join(f"{name}={value!r}" for name, value in options.items())
        raise Unconvertible(f"has {settings}, which torch's layer would lose")
    return original_class(fusion.unfused_class(type(module)))
