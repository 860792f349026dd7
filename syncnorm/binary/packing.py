"""Stores a model with one bit for each binary weight.

Format 1 is a flat dict of CPU tensors. KEY is a key of the model's state dict.

    format      the number 1
    bits/KEY    uint8: a set bit for each negative weight, in row-major order, highest bit first
    scale/KEY   α for each filter, in the weights' dtype
    shape/KEY   int64: the weights' shape
    state/KEY   any other entry, as it is
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from syncnorm._compat import COMPILED_CHILD
from syncnorm.binary import state
from syncnorm.binary.layers import BinaryLayer, binary_layers
from syncnorm.binary.quantize import is_plain, quantize

FORMAT = 1


def pack(model: nn.Module) -> dict[str, Tensor]:
    """A snapshot of the model from which `unpack` restores its evaluation outputs exactly."""
    for name, layer in binary_layers(model).items():
        if layer.ratio < 1:
            raise ValueError(
                f"cannot pack {name!r} at ratio {layer.ratio}: one bit cannot hold a real filter; "
                "finish training at ratio 1 first"
            )
    entries, binary = _entries(_unwrapped(model))
    packed = {"format": torch.tensor(FORMAT, device="cpu")}
    made: dict[int, dict[str, Tensor]] = {}  # torch.save then writes a shared tensor once
    for key, value in entries.items():
        if id(value) not in made:
            real = value.detach()
            made[id(value)] = _to_bits(real) if key in binary else {"state": real.to("cpu", copy=True)}
        packed |= {f"{part}/{key}": tensor for part, tensor in made[id(value)].items()}
    return packed


def unpack(model: nn.Module, packed: Mapping[str, Tensor]) -> nn.Module:
    """Loads what `pack` returned into a model converted in the same way. Returns the model.

    Everything is checked before anything is written.
    """
    _check_format(packed)
    target = _unwrapped(model)
    entries, binary = _entries(target)
    _check_keys(packed, entries, binary)
    for key, current in entries.items():
        if key in binary:
            entries[key] = _from_bits(packed, key, current)
        else:
            entries[key] = _fetch(packed, f"state/{key}", current.shape, current.dtype)
    for name, module in target.named_modules(remove_duplicate=False):
        if isinstance(module, BinaryLayer):
            saved = entries.get(f"{name}._extra_state".lstrip("."))
            if saved is not None and state.parse(saved)[state.RATIO] != state.WHOLE:
                raise ValueError(f"the packed data is damaged: {name!r} has a ratio below 1")
    target.load_state_dict(entries)
    return model


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP and `torch.compile`, whose prefixes would tie a file to the wrapper."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    inner = dict(model.named_children()).get(COMPILED_CHILD)
    return model if inner is None else _unwrapped(inner)


def _entries(model: nn.Module) -> tuple[dict[str, Tensor], set[str]]:
    """The state dict, and those of its keys that are stored as bits."""
    entries = model.state_dict(keep_vars=True)
    for key, value in entries.items():
        if not isinstance(value, Tensor) or not is_plain(value):
            raise ValueError(f"packed models hold whole dense tensors with data, and {key!r} is not one")
    stored = {id(value) for value in entries.values()}
    weights = set()
    for name, layer in binary_layers(model).items():
        if id(layer.weight) not in stored:
            raise ValueError(
                f"the weight of {name!r} is computed or sharded; make it a plain parameter first"
            )
        weights.add(id(layer.weight))
    for module in model.modules():
        if not isinstance(module, BinaryLayer):  # such as a tied embedding, which needs the real values
            weights -= {id(parameter) for parameter in module.parameters(recurse=False)}
    return entries, {key for key, value in entries.items() if id(value) in weights and value.numel()}


def _to_bits(weight: Tensor) -> dict[str, Tensor]:
    rows = quantize(weight, state.Draw(kept=0, seed=0, step=-1), weight.dtype).flatten(1)
    return {
        "bits": torch.from_numpy(np.packbits((weight < 0).cpu().numpy())),
        "scale": rows[:, 0].abs().cpu(),
        "shape": torch.tensor(weight.shape, device="cpu"),
    }


def _from_bits(packed: Mapping[str, Tensor], key: str, current: Tensor) -> Tensor:
    shape = tuple(packed[f"shape/{key}"].flatten()[:8].tolist())
    if shape != current.shape:
        raise ValueError(
            f"the packed data is from another model: {key!r} has shape {shape}, not {tuple(current.shape)}"
        )
    bits = _fetch(packed, f"bits/{key}", (-(-current.numel() // 8),), torch.uint8)
    scale = _fetch(packed, f"scale/{key}", current.shape[:1], current.dtype).cpu()[:, None]
    if (scale < 0).any():
        raise ValueError(f"the packed data is damaged: {key!r} has a negative scale")
    negative = torch.from_numpy(np.unpackbits(bits.cpu().numpy(), count=current.numel()).view(bool))
    return torch.where(negative.view(len(scale), -1), -scale, scale).view(current.shape)


def _fetch(packed: Mapping[str, Tensor], key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    value = packed[key]
    if value.shape != shape:
        raise ValueError(
            f"the packed data is cut short or from another model: "
            f"{key!r} has shape {tuple(value.shape)}, not {tuple(shape)}"
        )
    if value.dtype != dtype and not (value.is_floating_point() and dtype.is_floating_point):
        raise ValueError(f"the packed data is damaged: {key!r} is {value.dtype}, not {dtype}")
    return value


def _check_format(packed: Mapping[str, Tensor]) -> None:
    if not isinstance(packed, Mapping):
        raise TypeError(f"unpack takes the dict that pack returned, not {type(packed).__name__}")
    version = packed.get("format")
    if not isinstance(version, Tensor) or version.numel() != 1 or version.is_meta or not version >= 1:
        raise ValueError(
            "this is not packed data: it has no format number. Use load_state_dict for a state dict"
        )
    if version != FORMAT:
        raise ValueError(f"the packed data has format {version.item()}, which needs a newer syncnorm")
    for key, value in packed.items():
        if not isinstance(value, Tensor) or not is_plain(value):
            raise ValueError(f"the packed data is damaged: {key!r} is not a dense tensor")


def _check_keys(packed: Mapping[str, Tensor], entries: Mapping[str, Tensor], binary: set[str]) -> None:
    expected = {"format"} | {f"state/{key}" for key in entries.keys() - binary}
    expected |= {f"{part}/{key}" for key in binary for part in ("bits", "scale", "shape")}
    if unknown := packed.keys() - expected:
        raise ValueError(
            "the packed data is from another model, or one converted with another skip: "
            f"this one has no place for {min(unknown, key=str)!r} ({len(unknown)} in all)"
        )
    if missing := expected - packed.keys():
        raise ValueError(
            f"the packed data is cut short or from another model: it lacks {min(missing)!r} "
            f"({len(missing)} in all)"
        )
