"""What a rewritten method calls. Every choice is made here, at each call, from the objects at hand."""

import functools
import inspect
import operator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from syncnorm import _compat
from syncnorm.batchnorm.modules import Synchronized
from syncnorm.conversion.fusion import patterns, rewriting, source
from syncnorm.kernels.batchnorm import CURVED

NORMALIZE = Synchronized.forward


@dataclass
class Pending:
    """`layer(x) + residual`, which waits until it has a result."""

    layer: Any
    x: Any
    residual: Tensor | None = None
    in_place: bool = False
    borrowed: bool = False  # whether the model's code has seen the residual
    result: Tensor | None = None
    shared: bool = False  # whether the model's code has seen the result


def _waits(value: Any) -> bool:
    return type(value) is Pending and value.result is None


def _is_private(value: Any) -> bool:
    return type(value) is Pending and not value.shared


def unfused_class(cls: type) -> Any:
    return cls.__dict__.get("_unfused", cls)


def is_fused(module: nn.Module) -> bool:
    return hasattr(type(module), "_unfused")


def run(cls: type, name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method of `cls` on a fused module."""
    function, runner = getattr(cls, name), Runner()
    traced = _compat.all_modules_are_watched() or _compat.is_exporting() or torch.jit.is_tracing()
    # A wrapper may still hold the fused method after `revert`.
    if traced or not is_fused(module) or (edited := runner.edited(function, cls)) is None:
        return function(module, *args, **kwargs)
    return runner.settle(edited(module, *args, _syncnorm_runner=runner, **kwargs))


class Runner:
    """Serves one call of a fused module. At most one layer waits at a time."""

    waiting: Pending | None = None

    def call(self, callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(callee, nn.Module):
            cls, waiting = unfused_class(type(callee)), self.waiting is not None
            if waiting and not _waits(value) and cls in patterns.PURE_MODULES and self.is_plain(callee):
                return self.invoke(callee, self.share(value), *args, **kwargs)
            forward = getattr(cls, "forward", None)  # a scripted module's class has none
            # A module with no parameters of its own may be the waiting layer's activation, or hold it.
            wanted = forward is NORMALIZE or self.is_fused(callee) or (waiting and _compat.is_bare(callee))
            if wanted and self.is_plain(callee):
                return self.enter(callee, forward, callee, value, *args, **kwargs)
        elif _waits(value) and (activation := patterns.activation_of(callee, args, kwargs)):
            self.waiting = None
            return self.normalize(value, activation)
        return self.invoke(callee, self.settle(value), *args, **kwargs)

    def inherit(self, callee: Any, name: str, owner: type, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `super(owner, module).name`, which older releases of torch.compile cannot look into."""
        bases = type(module).__mro__
        found = [base.__dict__[name] for base in bases[bases.index(owner) + 1 :] if name in base.__dict__]
        return self.enter(callee, found[0], module, *args, **kwargs)

    def enter(self, callee: Any, function: Any, module: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A call of `callee`, which would run `function` on `module`."""
        if function is NORMALIZE:
            x = self.settle(value)
            # A tensor subclass expects to see the activation, and int8 is rounded before it.
            if (
                type(x) is Tensor
                and x.dtype is not torch.int8
                and not (args or kwargs or module._own_activation[0])
            ):
                self.waiting = Pending(module, x)
                return self.waiting
        elif (edited := self.edited(function, unfused_class(type(module)))) is not None:
            return edited(module, value, *args, _syncnorm_runner=self, **kwargs)
        return self.invoke(callee, self.settle(value), *args, **kwargs)

    def relu(self, value: Any, method: str) -> Any:
        return (
            self.call(torch.relu, value)
            if _waits(value)
            else self.invoke(getattr(self.settle(value), method))
        )

    def add(self, left: Any, right: Any, in_place: bool) -> Any:
        # In place, the sum belongs in the first term, so nothing else may know that tensor.
        swap = _waits(right) and (not in_place or _is_private(left))
        pending, other = (right, left) if swap else (left, right)
        if _waits(pending) and pending.residual is None:
            pending.borrowed, other = not _is_private(other), self.share(other)
            # A sum is laid out like its first term.
            if patterns.is_residual(other, pending.x) and (not swap or other.stride() == pending.x.stride()):
                pending.residual, pending.in_place = other, in_place
                return pending
        return self.invoke(operator.iadd if in_place else operator.add, self.settle(left), self.share(right))

    def share(self, value: Any) -> Any:
        """The tensor that a Pending stands for, or any other value as it is."""
        if type(value) is not Pending:
            return value
        if value.result is None:
            self.settle(None)
        value.shared = True
        return value.result

    def settle(self, value: Any) -> Any:
        """Runs the waiting layer unfused, and shares `value`."""
        pending, self.waiting = self.waiting, None
        if pending is not None:
            y = self.normalize(pending, None)
            if pending.residual is not None:
                y = self.invoke(operator.iadd if pending.in_place else operator.add, y, pending.residual)
            pending.result, pending.x, pending.residual = y, None, None
        return self.share(value)

    # A prediction replaces the rest.

    def normalize(self, pending: Pending, activation: patterns.Activation | None) -> Tensor:
        if activation is None:
            return NORMALIZE(pending.layer, pending.x)
        residual = pending.residual
        if residual is not None and pending.borrowed and activation[0] in CURVED and torch.is_grad_enabled():
            residual = residual.clone()  # backward reads it, and the model may write to it before then
        return pending.layer._normalize(pending.x, residual, None, *activation)

    def invoke(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        return callee(*args, **kwargs)

    def edited(self, function: Any, cls: type) -> Any:
        return getattr(_EDITED, _name_of_edited(function, cls)) if inspect.isfunction(function) else None

    def is_fused(self, module: nn.Module) -> bool:
        return is_fused(module)

    def is_plain(self, module: nn.Module) -> bool:
        return _compat.only_runs_forward(module)


# torch.compile cannot trace the rewriting, but it can ask for a name and then read that attribute.
_EDITED = SimpleNamespace(none=None)


@_compat.constant_when_compiled
def _name_of_edited(function: Any, cls: type) -> str:
    return _store_edited(function, cls)


@functools.cache
def _store_edited(function: Any, cls: type) -> str:
    try:
        tree, owner = rewriting.rewritten(function, cls)
    except source.Unfusable:
        return "none"
    edited = source.build(tree, function, __class__=owner)
    setattr(_EDITED, name := f"method{id(edited)}", edited)
    return name


# These serve every module, so compiling them for each would soon pass torch.compile's limit.
for _function in (
    run,
    is_fused,
    _waits,
    _is_private,
    _name_of_edited,
    *filter(inspect.isfunction, vars(Runner).values()),
):
    _compat.never_compile_alone(_function)
