"""The class of a fused module: a subclass of its own, under the same name, whose methods are rewritten."""

import ast
import contextlib
import functools
import inspect
from types import FunctionType
from typing import Any, Generic

from torch import nn

from syncnorm.conversion.counterparts import is_parametrized
from syncnorm.conversion.fusion import source
from syncnorm.conversion.fusion.rewriting import rewritten
from syncnorm.conversion.fusion.running import run, unfused_class


@functools.lru_cache(maxsize=1024)
def methods(cls: Any) -> dict[str, FunctionType]:
    """`forward`, and the methods of the class that it reaches, as far as they can be rewritten."""
    # Such as fx.GraphModule, a module after fully_shard, or one whose subclasses enter a registry.
    special = any(
        {"__new__", "__init_subclass__"} & {*vars(base)} for base in {*cls.__mro__} - {object, Generic}
    )
    if special or is_parametrized(cls):
        raise source.Unfusable("belongs to a class that cannot safely be derived from")
    own = {name for name, _ in inspect.getmembers_static(cls, inspect.isfunction)} - {*dir(nn.Module)}
    found, names = {}, ["forward"]
    for name in names:
        try:
            tree, _ = rewritten(function := getattr(cls, name), cls)
        except source.Unfusable:
            if name == "forward":
                raise
            continue
        found[name] = function
        reached = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        names += [each for each in sorted(reached - {*names}) if each in own]
    return found


@functools.cache
def fused_class(cls: type) -> type:
    members = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    with contextlib.suppress(source.Unfusable):  # a pickle may be opened where the source is missing
        members |= {name: _override(cls, name, function) for name, function in methods(cls).items()}
    return type(cls)(cls.__name__, (cls,), members | {"_unfused": cls, "__reduce_ex__": _reduce})


def _override(cls: type, name: str, function: FunctionType) -> Any:
    """It is written out because fx reads a forward's parameters, and torch.compile caches by its code."""
    (tree, _), spec = source.definition(function, cls), inspect.getfullargspec(function)
    passed = [*spec.args, f"*{spec.varargs or ()}", *(f"{each}={each}" for each in spec.kwonlyargs)]
    call = f"_syncnorm_run(_syncnorm_class, {name!r}, {', '.join(passed)}, **{spec.varkw or {}})"
    tree.body = ast.increment_lineno(ast.parse(f"return {call}"), tree.lineno - 1).body
    return functools.wraps(function)(source.build(tree, function, _syncnorm_run=run, _syncnorm_class=cls))


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    cls = type(module)
    make, arguments, *state = module._unfused.__reduce_ex__(module, protocol)
    if unfused_class(cls) is cls:  # a tool has derived a class from ours
        return make, arguments, *state
    if cls in arguments:
        make, arguments = object.__new__, (unfused_class(cls),)
    return unpickle_fused, (make, *arguments), *state


def unpickle_fused(make: Any, *arguments: Any) -> nn.Module:
    """Pickled models call this by name. `make(*arguments)` is the blank module, unfused."""
    module = make(*arguments)
    module.__class__ = fused_class(module.__class__)
    return module


unpickle_fused.__module__ = "syncnorm"
