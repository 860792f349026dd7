"""The synchronized class that takes the place of each batch norm class."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from syncnorm.batchnorm.modules import SyncBatchNorm, SyncBatchNorm1d, SyncBatchNorm2d, SyncBatchNorm3d

_OURS: dict[type, type] = {
    nn.BatchNorm1d: SyncBatchNorm1d,
    nn.BatchNorm2d: SyncBatchNorm2d,
    nn.BatchNorm3d: SyncBatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}

# By name, so that timm need not be installed. Both normalize, then apply `drop` and `act`.
_TIMM = {("timm.layers.norm_act", "BatchNormAct2d"), ("timm.layers.norm_act", "SyncBatchNormAct")}

_OWN_STATISTICS = {"batch_norm", "native_batch_norm", "cudnn_batch_norm", "running_mean", "running_var"}
_TORCH_NAMES = {cls.__name__ for cls in (*_OURS, _BatchNorm)}


class Unconvertible(TypeError):
    """Says what about a layer keeps its behaviour from being carried over."""


class _Derived:
    """A class made at run time. It has no importable name, so a pickle names the class it came from."""

    _original: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank_layer, (self._original,), self.__getstate__()


def blank_layer(original: type) -> Any:
    """Pickled models call this by name."""
    return object.__new__(synchronized_class(original))


class _DropAndAct(nn.Module):
    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        if hasattr(self, "drop"):
            x = self.drop(x)
        return self.act(x) if hasattr(self, "act") else x


@functools.cache
def synchronized_class(cls: type) -> type:
    if cls in _OURS or cls is _BatchNorm:
        return _OURS.get(cls, SyncBatchNorm)
    if _is_parametrized(cls):
        return _reparametrized(cls, synchronized_class(cls.__bases__[0]))
    members: dict[str, Any] = {"_original": cls, "__module__": __name__}
    if _is_timm(cls):
        # DDP rejects subclasses of nn.SyncBatchNorm on a CPU.
        layers = (SyncBatchNorm,) if issubclass(cls, nn.SyncBatchNorm) else (SyncBatchNorm2d, cls)
        bases: tuple[type, ...] = (_DropAndAct, *layers)
    else:
        # The subclass comes first, and its super().forward then reaches ours.
        base = next(base for base in cls.__mro__ if base in _OURS or base is _BatchNorm or _is_timm(base))
        _check_subclass(cls, base)
        bases = cls, synchronized_class(base)
    if issubclass(cls, LazyModuleMixin) and cls.cls_to_become is not None:
        members["cls_to_become"] = synchronized_class(cls.cls_to_become)  # type: ignore[arg-type]
    if not issubclass(bases[-1], _Derived):
        bases += (_Derived,)
    return type(cls.__name__ if cls.__name__.startswith("Sync") else f"Sync{cls.__name__}", bases, members)


def original_class(cls: type) -> type:
    if _is_parametrized(cls):
        return _reparametrized(cls, original_class(cls.__bases__[0]))
    original = _THEIRS.get(cls) or vars(cls).get("_original")
    if original is None:
        raise Unconvertible("is a subclass of syncnorm's layer, with no counterpart in torch")
    return original


def _is_timm(cls: type) -> bool:
    return (cls.__module__, cls.__name__) in _TIMM


def _is_parametrized(cls: type) -> bool:
    return cls.__module__ == nn.utils.parametrize.__name__


def _reparametrized(cls: type, base: type) -> type:
    """The class that the same parametrizations would have given a layer of class `base`."""
    layer: nn.Module = object.__new__(base)
    nn.utils.parametrize._inject_new_class(layer)
    for name, member in vars(cls).items():
        if isinstance(member, property):
            setattr(type(layer), name, member)
    return type(layer)


def _check_subclass(cls: type, base: type) -> None:
    if issubclass(cls, nn.SyncBatchNorm):
        raise Unconvertible("is a subclass of torch.nn.SyncBatchNorm; derive it from BatchNorm1d, 2d or 3d")
    for owner in cls.__mro__[: cls.__mro__.index(base)]:
        if "forward" not in vars(owner):
            continue
        forward = inspect.unwrap(vars(owner)["forward"])
        names = _names_reached(cls, forward)
        # An old-style super(BatchNorm2d, self) may name the subclass itself; torch's class would skip ours.
        bypasses = {name for name in names & _TORCH_NAMES if forward.__globals__.get(name) is not owner}
        if bypasses or names & _OWN_STATISTICS or not {"super", "forward"} <= names:
            raise Unconvertible("has a forward that does not leave the statistics to super().forward")


def _names_reached(cls: type, forward: Any) -> set[str]:
    """The globals and attributes that `forward` names, itself or through the class's own methods."""
    names: set[str] = set()
    waiting = [forward]
    while waiting:
        code = getattr(inspect.unwrap(waiting.pop()), "__code__", None)
        new = {name for part in code_objects(code) for name in part.co_names} - names if code else set()
        names |= new
        waiting += [
            getattr(cls, name) for name in new if hasattr(cls, name) and not hasattr(_BatchNorm, name)
        ]
    return names


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the lambdas and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)
