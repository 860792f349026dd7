"""What a trace took for granted, as Python source that checks it before each call."""

import functools
import linecache
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_SCALARS = (type(None), bool, int, float, str, torch.dtype)

# Anything here makes calling a module differ from calling its forward.
_WRAPPING = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_compiled_call_impl",
)


class Untraceable(Exception):
    """Completes the sentence "the forward ..." with why a graph could not stand in for it."""


def is_constant(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is tuple and all(map(is_constant, value)))


def has_global_hooks() -> bool:
    state = nn.modules.module
    return bool(
        state._global_forward_hooks
        or state._global_forward_pre_hooks
        or state._global_backward_hooks
        or state._global_backward_pre_hooks
    )


class Guards:
    """Conditions on `self`, `args` and `kwargs`. Each may rely on those before it."""

    def __init__(self) -> None:
        self.conditions: dict[str, None] = {}  # an ordered set
        self._constants: list[Any] = []
        self._modules: dict[tuple[str, ...], str] = {(): "self"}

    def require(self, condition: str, holds: bool = True) -> bool:
        """Notes that `condition` is as `holds` says, and returns that."""
        self.conditions[condition if holds else f"not ({condition})"] = None
        return holds

    def require_value(self, source: str, value: Any) -> None:
        if value is None or isinstance(value, bool):
            self.require(f"{source} is {value}")
        elif is_constant(value):
            self.require(f"type({source}) is {self.constant(type(value))}")
            self.require(f"{source} == {self.constant(value)}")
        else:
            self.require(f"{source} is {self.constant(value)}")

    def require_hooks(self, source: str, module: nn.Module) -> bool:
        """Notes whether the module has hooks or is compiled, and returns that."""
        condition = " or ".join(f"{source}.{name}" for name in _WRAPPING)
        return self.require(condition, any(getattr(module, name) for name in _WRAPPING))

    def child(self, path: tuple[str, ...]) -> str:
        """The variable that holds the submodule at `path`."""
        variable = self._modules.setdefault(path, f"m{len(self._modules)}")
        self.require(f"({variable} := {self._modules[path[:-1]]}._modules.get({path[-1]!r})) is not None")
        return variable

    def constant(self, value: Any) -> str:
        index = next((index for index, known in enumerate(self._constants) if known is value), None)
        if index is None:
            index = len(self._constants)
            self._constants.append(value)
        return f"c{index}"

    def compile(self) -> Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], bool]:
        lines = [f"    if not ({condition}): return False\n" for condition in self.conditions]
        source = f"def holds(self, args, kwargs):\n{''.join(lines)}    return True\n"
        return define(source, "holds", *((f"c{index}", value) for index, value in enumerate(self._constants)))


# Like blocks share one function, so torch.compile can serve them all with one graph.
@functools.lru_cache(maxsize=1024)
def define(source: str, name: str, *namespace: tuple[str, Any]) -> Callable[..., Any]:
    scope = dict(namespace)  # with a __name__, torch.compile would look for these in that module
    file = f"<fused {name} {zlib.crc32(source.encode()):08x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for tracebacks
    exec(compile(source, file, "exec"), scope)
    return scope[name]
