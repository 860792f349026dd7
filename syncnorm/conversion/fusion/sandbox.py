"""Runs a method's own bytecode, with stand-ins for its globals."""

import builtins
import inspect
from types import FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from syncnorm.conversion.fusion import bytecode
from syncnorm.conversion.fusion.guards import Untraceable, is_constant
from syncnorm.conversion.fusion.standins import Computed, Global, StandIn, Submodule, meaning_of

if TYPE_CHECKING:
    from syncnorm.conversion.fusion.tracer import Tracer

# These are right on constants and containers, and the stand-ins refuse what they cannot answer.
_RUN_NOW = ("bool", "enumerate", "float", "int", "len", "list", "range", "reversed", "tuple", "zip")
_RUN_LATER = ("abs", "max", "min", "print", "round", "sum")


def run(tracer: "Tracer", function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tests = bytecode.scan(function.__code__)
    tracer.tested_attributes |= tests.attributes
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    if not is_constant(defaults):
        raise Untraceable("has a default argument that is not a constant")
    scope = _Globals(tracer, function, args[0])
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    for name, value in inspect.signature(copy).bind(*args, **kwargs).arguments.items():
        meaning = meaning_of(value)
        if name in tests.arguments and isinstance(meaning, Computed) and not meaning.present:
            raise Untraceable("tests a computed value with `is`")
    return copy(*args, **kwargs)


def lift_global(tracer: "Tracer", source: str, value: Any) -> Any:
    if inspect.ismethod(value) or (inspect.isbuiltin(value) and inspect.isclass(value.__self__)):
        return StandIn(tracer, Global(value, source))  # bound anew at each read, as in Function.apply
    if not (is_constant(value) or inspect.isroutine(value) or isinstance(value, type | ModuleType)):
        raise Untraceable(f"uses a global {type(value).__name__}")
    tracer.guards.require_value(source, value)
    return value if is_constant(value) else StandIn(tracer, Global(value, tracer.guards.constant(value)))


class _Globals(dict[str, Any]):
    def __init__(self, tracer: "Tracer", function: FunctionType, receiver: StandIn) -> None:
        self._tracer, self._function, self._receiver = tracer, function, receiver

    def __missing__(self, name: str) -> Any:
        tracer, real = self._tracer, self._function.__globals__
        if name in real:
            source = f"{tracer.guards.constant(self._function)}.__globals__.get({name!r})"
            return lift_global(tracer, source, real[name])
        if name in _RUN_NOW:
            return getattr(builtins, name)
        if name in _RUN_LATER:
            return StandIn(tracer, Global(getattr(builtins, name), name))
        if name in ("getattr", "hasattr", "isinstance", "super"):
            return getattr(self, f"_{name}")
        raise Untraceable(f"uses {name}")

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        if not isinstance(meaning_of(owner), Submodule):
            raise Untraceable("probes a computed value for an attribute")
        return getattr(owner, name, *default)

    def _hasattr(self, owner: Any, name: str) -> bool:
        found = self._getattr(owner, name, self)
        if isinstance(meaning := meaning_of(found), Computed) and not meaning.present:
            raise Untraceable("probes for an attribute that is computed")
        return found is not self

    def _isinstance(self, value: Any, classes: Any) -> bool:
        meanings = [(meaning_of(cls), cls) for cls in (classes if type(classes) is tuple else (classes,))]
        wanted = tuple(meaning.value if isinstance(meaning, Global) else cls for meaning, cls in meanings)
        match meaning_of(value):
            case None:
                return isinstance(value, wanted)
            case Submodule(module, _, source):
                self._tracer.guards.require_value(f"type({source})", type(module))
                return isinstance(module, wanted)
            case Computed(kind=kind) if kind is not None:
                return issubclass(kind, wanted)
        raise Untraceable("branches on the type of a computed value")

    def _super(self, cls: Any = None, receiver: Any = None) -> SimpleNamespace:
        submodule = meaning_of(self._receiver if receiver is None else receiver)
        enclosing = inspect.getclosurevars(self._function).nonlocals
        owner = enclosing["__class__"] if cls is None else meaning_of(cls).value
        guards = self._tracer.guards
        guards.require_value(f"type({submodule.source})", type(submodule.module))
        forward = super(owner, type(submodule.module)).forward  # type: ignore[misc]
        return SimpleNamespace(forward=self._tracer.method(submodule, forward))


def example_arguments(forward: Any) -> tuple[Tensor, ...]:
    """A guess at how a bound forward will be called: one tensor for each argument that it needs."""
    parameters = inspect.signature(forward).parameters.values()
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    needed = [each for each in parameters if each.kind in positional and each.default is each.empty]
    return (Tensor(),) * max(1, len(needed))
