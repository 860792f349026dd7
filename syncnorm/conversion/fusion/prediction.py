"""Follows rewritten methods with no input, and without running them, to tell what they would fuse."""

import ast
import contextlib
import functools
import inspect
from collections import ChainMap
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

from syncnorm.batchnorm.modules import SyncBatchNorm
from syncnorm.conversion.fusion import classes, patterns, rewriting, source
from syncnorm.conversion.fusion.running import NORMALIZE, Pending, Runner

_UNKNOWN = torch.empty(0, device="cpu")  # whatever only the running model knows is taken for a tensor
_CERTAIN = int | float | str | None | nn.Module
_SEQUENCES = nn.Sequential | nn.ModuleList | list | tuple | range  # another iterable might be used up


class Fusion(NamedTuple):
    layer: nn.Module
    detail: str
    modules: list[nn.Module]  # those that must be fused for it


class Prediction(Runner):
    def __init__(self, model: nn.Module, heed_hooks: bool) -> None:
        self.fusions: list[Fusion] = []
        self.reasons: dict[nn.Module, str] = {}  # why a layer is not fused
        self._heed_hooks = heed_hooks
        self._stack: dict[Any, nn.Module] = {}
        self._callers: dict[nn.Module, list[nn.Module]] = {}  # the stack when each layer was last called
        self._methods, obstacles = {}, dict[nn.Module, str]()
        for module in model.modules():
            cls: Any = getattr(type(module), "_unfused", type(module))  # also under `fully_shard`'s class
            has_layer = any(isinstance(each, SyncBatchNorm) for each in module.modules())
            if has_layer and cls.forward not in (NORMALIZE, nn.Module.forward):
                try:
                    self._methods[module] = classes.methods(cls)
                except source.Unfusable as obstacle:
                    obstacles |= dict.fromkeys(module.modules(), f"{cls.__name__}.forward {obstacle}")
        for module, methods in self._methods.items():  # outermost first: it sees more of what follows a layer
            for function in methods.values():
                self.settle(self.enter(None, function, module, _UNKNOWN))
        self.reasons = obstacles | self.reasons

    def is_fused(self, module: nn.Module) -> bool:
        return module in self._methods

    def is_plain(self, module: nn.Module) -> bool:
        return not self._heed_hooks or super().is_plain(module)

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(callee, nn.Module) and not self.is_plain(callee):
            self._explain(value, "the module after it has hooks or is wrapped")
            self.reasons[callee] = "it has hooks, or is lazy or wrapped"
        return super().call(callee, value, *args, **kwargs)

    def enter(self, callee: Any, function: Any, module: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._callers[module] = [*self._stack.values()]
        return super().enter(callee, function, module, value, *args, **kwargs)

    def add(self, left: Any, right: Any, in_place: bool) -> Any:
        if type(left) is Pending and type(right) is Pending and right.result is None:
            self.reasons[left.layer] = "its output is added to a later batch norm's"
            self._callers[right.layer] += self._callers[left.layer]
        elif in_place:
            self._explain(right, "it is added in place to a tensor that others may see")
        return super().add(left, right, in_place)

    def share(self, value: Any) -> Any:
        self._explain(value, "its output is used more than once")
        return super().share(value)

    def _explain(self, value: Any, reason: str) -> None:
        if type(value) is Pending and value.result is None:
            self.reasons.setdefault(value.layer, reason)

    def normalize(self, pending: Pending, activation: patterns.Activation | None) -> Any:
        if activation is None:
            self._explain(pending, "no activation directly follows")
        else:
            then, now = self._callers[pending.layer], self._stack.values()
            modules = [each for each in then if each in now][-1:] + [each for each in then if each not in now]
            detail = activation[0] if pending.residual is None else f"add, {activation[0]}"
            self.fusions.append(Fusion(pending.layer, detail, modules))
        pending.result = _UNKNOWN
        return _UNKNOWN

    def invoke(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _UNKNOWN

    def edited(self, function: Any, cls: type) -> Any:
        with contextlib.suppress(source.Unfusable):
            return functools.partial(self._follow, function, *rewriting.rewritten(function, cls))

    def _follow(self, function: Any, tree: Any, owner: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        parameters = inspect.signature(function).parameters.items()
        scope = {name: _UNKNOWN if each.default is each.empty else each.default for name, each in parameters}
        scope |= dict(zip(scope, (module, *args), strict=False)) | kwargs
        scope["__class__"] = owner
        if (function, module) not in self._stack:  # a forward may be recursive
            self._stack[function, module] = module
            self._run(tree.body, ChainMap(scope, _LOOPS, function.__globals__))
            self._stack.popitem()
        return scope.get("return", _UNKNOWN)

    def _run(self, statements: list[ast.stmt], scope: ChainMap[str, Any]) -> None:
        for node in statements:
            match node:
                case _ if "return" in scope:
                    return
                case ast.Return(value):
                    scope["return"] = value and self._value(value, scope)
                case ast.Assign([target], value):
                    _bind(target, self._value(value, scope), scope)
                case ast.If(test, yes, no):
                    if not isinstance(answer := self._value(test, scope), _CERTAIN):
                        self._run(yes, scope.new_child())
                    self._run(yes if isinstance(answer, _CERTAIN) and answer else no, scope)
                case ast.For(target, items, body):
                    for item in _items(self._value(items, scope)):
                        _bind(target, item, scope)
                        self._run(body, scope)
                case _:
                    self._value(node, scope)

    def _value(self, node: Any, scope: ChainMap[str, Any]) -> Any:
        with contextlib.suppress(Exception):  # what fails here may never run
            match node:
                case ast.Call(ast.Attribute(ast.Name(rewriting.RUNNER), method), args, keywords):
                    named = {str(each.arg): self._value(each.value, scope) for each in keywords}
                    return getattr(self, method)(*(self._value(each, scope) for each in args), **named)
                case ast.Name(name):
                    return scope[name]
                case ast.expr() if rewriting.is_inert(node):
                    if any(scope.get(name) is _UNKNOWN for name in rewriting.names_in(node)):
                        return _UNKNOWN
                    result = eval(_compiled(node), {}, scope)
                    return _UNKNOWN if isinstance(result, torch.Tensor) else result
            for child in ast.iter_child_nodes(node):
                self._value(child, scope)
        return _UNKNOWN


@functools.lru_cache(maxsize=4096)
def _compiled(node: ast.expr) -> CodeType:
    return compile(ast.fix_missing_locations(ast.Expression(node)), "<prediction>", "eval")


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, _SEQUENCES) else [_UNKNOWN]


_LOOPS = {f.__name__: lambda *of, f=f, **_: [*f(*map(_items, of))] for f in (enumerate, reversed, zip)}


def _bind(target: ast.expr, value: Any, scope: ChainMap[str, Any]) -> None:
    if isinstance(target, ast.Name):
        scope[target.id] = value
    elif isinstance(target, ast.Tuple):
        for index, part in enumerate(target.elts):
            _bind(part, value[index] if type(value) is tuple and index < len(value) else _UNKNOWN, scope)
