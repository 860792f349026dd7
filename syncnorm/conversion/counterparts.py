"""The synchronized class that takes the place of each batch norm class."""

import ast
import functools
import inspect
import sys
import textwrap
import tokenize
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from syncnorm._compat import BatchNormBase, parametrize_class
from syncnorm.batchnorm.modules import (
    SyncBatchNorm,
    SyncBatchNorm1d,
    SyncBatchNorm2d,
    SyncBatchNorm3d,
    Synchronized,
)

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
_TORCH_NAMES = {cls.__name__ for cls in (*_OURS, BatchNormBase)}


class Unconvertible(TypeError):
    """Says what about a layer keeps its behaviour from being carried over."""


class _Derived(Synchronized):
    """A class made at run time. It has no importable name, so a pickle names the class it came from."""

    _original: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return unpickle_layer, (self._original,), self.__getstate__()


SyncBatchNorm.register(_Derived)


def unpickle_layer(original: type) -> Any:
    """A blank synchronized layer that stands for the class `original`. Only pickles call this."""
    return object.__new__(derived_class(original))


unpickle_layer.__module__ = "syncnorm"


class _AnyDimensions(_Derived, nn.BatchNorm2d):
    _check_input_dim = SyncBatchNorm._check_input_dim


class _DropAndAct(nn.Module):
    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        if hasattr(self, "drop"):
            x = self.drop(x)
        return self.act(x) if hasattr(self, "act") else x


def synchronized_class(cls: type) -> type:
    if is_parametrized(cls):
        return _reparametrized(cls, synchronized_class(cls.__bases__[0]))
    return _OURS.get(cls) or derived_class(cls)


@functools.cache
def derived_class(cls: type) -> type:
    """A class with the methods and attributes of `cls`, in which `super().forward` is ours."""
    if is_parametrized(cls):
        return _reparametrized(cls, derived_class(cls.__bases__[0]))
    base = next(base for base in cls.__mro__ if base in _OURS or base is BatchNormBase or _is_timm(base))
    added = [owner for owner in cls.__mro__ if owner not in base.__mro__]
    _check_forwards(cls, added)
    members: dict[str, Any] = {}
    bases: tuple[type, ...]
    acts = (_DropAndAct,) if _is_timm(base) else ()
    if issubclass(cls, nn.SyncBatchNorm) and (copied := _copyable_members(added)) is not None:
        # On a CPU, DDP refuses subclasses of nn.SyncBatchNorm.
        # timm's tools keep the activation of its two classes alone.
        sibling = (sys.modules[base.__module__].BatchNormAct2d,) if acts else ()
        members, bases = copied, (*acts, _AnyDimensions, *sibling)
    elif cls is base:
        bases = *acts, _Derived, cls
    else:
        bases = cls, type(f"Sync{base.__name__}", (*acts, _Derived, base), {})
    # mmengine's `init_cfg` matches the names of direct bases.
    bases += tuple(parent for parent in cls.__bases__ if parent in bases[-1].__mro__[1:])
    if issubclass(cls, LazyModuleMixin) and cls.cls_to_become is not None:
        members["cls_to_become"] = synchronized_class(cls.cls_to_become)
    name = cls.__name__ if cls.__name__.startswith("Sync") else f"Sync{cls.__name__}"
    return type(name, bases, members | {"_original": cls, "__module__": __name__})


def original_class(cls: type) -> type:
    if is_parametrized(cls):
        return _reparametrized(cls, original_class(cls.__bases__[0]))
    original = _THEIRS.get(cls) or vars(cls).get("_original")
    if original is None:
        raise Unconvertible("is a subclass of syncnorm's layer, with no counterpart in torch")
    return original


def is_stock(cls: type) -> bool:
    """Whether this is one of torch's or timm's own batch norms, and no subclass."""
    return cls in _OURS or _is_timm(cls)


def _is_timm(cls: type) -> bool:
    return (cls.__module__, cls.__name__) in _TIMM


def is_parametrized(cls: type) -> bool:
    return cls.__name__ == f"Parametrized{cls.__bases__[0].__name__}" and "__getstate__" in vars(cls)


def _reparametrized(cls: type, base: type) -> type:
    """The class that the same parametrizations would have given a layer of class `base`."""
    layer: nn.Module = object.__new__(base)
    parametrize_class(layer)
    for name, member in vars(cls).items():
        if isinstance(member, property):
            setattr(type(layer), name, member)
    return type(layer)


def _copyable_members(owners: list[type]) -> dict[str, Any] | None:
    """What these classes define, or None if some of it works only in a subclass of them."""
    members = {name: member for owner in owners[::-1] for name, member in vars(owner).items()}
    for name in "__init__", "__dict__", "__weakref__":
        members.pop(name, None)
    return None if any("super" in _names_in(member) for member in members.values()) else members


def _check_forwards(cls: type, owners: list[type]) -> None:
    for owner in owners:
        if "forward" not in vars(owner):
            continue
        names = names_reached(cls, vars(owner)["forward"])
        # An old-style super(BatchNorm2d, self) may name the subclass itself; torch's class would skip ours.
        bypasses = names & (_TORCH_NAMES - {owner.__name__} | {f".{name}" for name in _TORCH_NAMES})
        computes = {name.lstrip(".") for name in names} & _OWN_STATISTICS
        if bypasses or computes or not {"super", ".forward"} <= names:
            raise Unconvertible("has a forward that does not leave the statistics to super().forward")


def names_reached(cls: type, forward: Any) -> set[str]:
    """What `forward` names, itself or through the class's own methods."""
    names: set[str] = set()
    waiting = [forward]
    while waiting:
        new = _names_in(waiting.pop()) - names
        names |= new
        attributes = [
            name[1:] for name in new if name.startswith(".") and not hasattr(BatchNormBase, name[1:])
        ]
        waiting += [inspect.getattr_static(cls, name, None) for name in attributes]
    return names


def _names_in(member: Any) -> set[str]:
    """The variables in a method's source, and its attributes with a dot in front."""
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    if not inspect.isfunction(function):
        return set()
    try:
        # Under an `if`, a method parses whatever the indentation of its strings.
        nodes = list(ast.walk(ast.parse("if True:\n" + textwrap.indent(inspect.getsource(function), " "))))
    except (OSError, SyntaxError, tokenize.TokenError):
        raise Unconvertible(
            f"has a method {function.__name__} whose source cannot be read; define the class in a file"
        ) from None
    variables = {node.id for node in nodes if isinstance(node, ast.Name)}
    return variables | {f".{node.attr}" for node in nodes if isinstance(node, ast.Attribute)}
