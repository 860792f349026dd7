"""Names for layers, by which ranks tell that they are in the same one.

A name must come out alike on all ranks even if one of them has built, copied or wrapped models that
the others have not, which rules out counting layers as they are made.
"""

import gc
import inspect
from pathlib import Path

from torch import nn

from syncnorm.tracing import frames

_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PACKAGE = str(Path(__file__).parents[1])


def origin() -> str:
    """The place in the user's code that is running now."""
    frame = next(frame for frame in frames() if not frame.f_code.co_filename.startswith(_PACKAGE))
    place = inspect.getframeinfo(frame, context=0)
    column = place.positions.col_offset if place.positions else None
    return f"made at {Path(place.filename).name}:{place.lineno}:{column or 0}"


def name_layers(model: nn.Module) -> None:
    """Names each layer that has no name yet after its path in `model`."""
    # The models of a GAN may have equal paths. Their classes, or else their origins, tell them apart.
    inner = next((module for module in model.modules() if not _is_wrapper(module)), model)
    for path, module in model.named_modules():
        site = vars(module).get("_site")
        if path and site is not None and site.name is None:
            site.name = ".".join(part for part in path.split(".") if part not in _WRAPPERS) or path
            site.origin = f"of {type(inner).__name__}, {site.origin}"


def _is_wrapper(module: nn.Module) -> bool:
    return any(name in _WRAPPERS for name in module._modules)


def name_layer(layer: nn.Module) -> None:
    """Names a layer that is being called, after the outermost model that is running it."""
    site = vars(layer)["_site"]
    running = [frame.f_locals["self"] for frame in frames() if frame.f_code is nn.Module._call_impl.__code__]
    for model in reversed(running):
        if any(module is layer for module in model.modules()):
            name_layers(model)
            break
    if site.name is None:
        keys = [key for holder in gc.get_referrers(layer) for key in _keys_in(holder, layer)]
        if keys:
            site.name = min(keys)


def _keys_in(holder: object, layer: nn.Module) -> list[str]:
    """The layer's names in what may be a parent's table of children."""
    if not isinstance(holder, dict) or not all(
        isinstance(child, nn.Module | None) for child in holder.values()
    ):
        return []
    return [key for key, child in holder.items() if child is layer and isinstance(key, str) and key != "self"]
