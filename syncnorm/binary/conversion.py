"""Turns a model's convolutions and linear layers into binary ones."""

import zlib
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from syncnorm.binary import state
from syncnorm.binary.layers import BinaryConv2d, BinaryLayer, BinaryLinear

Model = TypeVar("Model", bound=nn.Module)
Skip = str | nn.Module | type[nn.Module]

_BINARY: dict[type, type[BinaryLayer]] = {nn.Conv2d: BinaryConv2d, nn.Linear: BinaryLinear}


def convert(model: Model, skip: Skip | Iterable[Skip] = ()) -> Model:
    """Makes every `Conv2d` and `Linear` binary, at ratio 1, in place. Returns the model.

    `skip` holds names, modules or classes to leave real, along with everything inside them. Layers
    keep their identity, so parameters, hooks, modes and optimizers carry over.
    """
    skipped = _skipped(model, [skip] if isinstance(skip, str | nn.Module | type) else skip)
    chosen: dict[str, nn.Module] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Conv2d | nn.Linear)
        if not isinstance(module, BinaryLayer) and module not in skipped
    }
    for name, module in chosen.items():
        _check_convertible(name, module)
    for name, module in chosen.items():
        module.__class__ = _BINARY[type(module)]
        assert isinstance(module, BinaryLayer)
        module._reset_draws(state.WHOLE, seed=zlib.crc32(name.encode()))
    _avoid_fused_transformers(model)
    return model


def _skipped(model: nn.Module, skip: Iterable[Skip]) -> set[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    # Attention reads its projection's weight without calling it, so that layer cannot be made binary.
    roots: list[nn.Module] = [m.out_proj for m in modules.values() if isinstance(m, nn.MultiheadAttention)]
    for entry in skip:
        if isinstance(entry, type):
            roots += [module for module in modules.values() if isinstance(module, entry)]
        elif isinstance(entry, str | nn.Module):
            found = [module for name, module in modules.items() if entry in (name, module)]
            if not found:
                raise ValueError(f"skip has {entry!r}, which is not among model.named_modules()")
            roots += found
        else:
            raise TypeError(f"skip takes names, modules and classes, not {type(entry).__name__}")
    return {module for root in roots for module in root.modules()}


def _check_convertible(name: str, module: nn.Module) -> None:
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        raise ValueError(f"cannot convert the lazy layer {name!r} yet; run one batch through the model first")
    if type(module) not in _BINARY or "forward" in vars(module):
        raise ValueError(
            f"cannot convert {name!r} ({type(module).__name__}) without losing behaviour of its own; "
            "add it to skip, or replace it with a binary layer yourself"
        )


def _avoid_fused_transformers(model: nn.Module) -> None:
    """torch's encoder has a path for evaluation that would read the real weights behind our back."""
    for module in model.modules():
        fused = isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder)
        if fused and any(isinstance(inner, BinaryLayer) for inner in module.modules()):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0  # type: ignore[assignment]
