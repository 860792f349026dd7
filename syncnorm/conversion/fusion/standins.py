"""The objects that a forward is given while it is traced.

A traced function sees nothing real but constants, so it can change nothing. Whatever it does to a
stand-in becomes a node of the graph, becomes a guard, or ends the trace.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from torch import fx, nn

from syncnorm.conversion.fusion import bytecode
from syncnorm.conversion.fusion.guards import Untraceable

if TYPE_CHECKING:
    from syncnorm.conversion.fusion.tracer import Tracer


@dataclass
class Computed:
    """A value that only the running model knows."""

    node: fx.Node
    present: bool = False  # guarded not to be None
    kind: type | None = None  # guarded to be of this type


@dataclass
class Submodule:
    module: nn.Module
    path: tuple[str, ...]
    source: str  # as the guards spell it


@dataclass
class Global:
    """A function, class or Python module."""

    value: Any
    source: str


def _refusal(reason: str) -> Any:
    def refuse(*args: Any) -> NoReturn:
        raise Untraceable(reason)

    return refuse


class StandIn:
    __slots__ = ("_state",)

    def __init__(self, tracer: "Tracer", meaning: Computed | Submodule | Global) -> None:
        object.__setattr__(self, "_state", (tracer, meaning))

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return type(self)
        tracer, meaning = _state(self)
        return tracer.read(meaning, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tracer, meaning = _state(self)
        return tracer.call(meaning, args, kwargs)

    __setattr__ = __delattr__ = _refusal("assigns an attribute")
    __bool__ = __index__ = __float__ = __contains__ = _refusal("branches on a computed value")
    __eq__ = __ne__ = __hash__ = _refusal("compares objects")
    __str__ = __repr__ = __format__ = _refusal("makes text of a computed value")


def _state(stand_in: StandIn) -> tuple["Tracer", Any]:
    return object.__getattribute__(stand_in, "_state")


def meaning_of(value: Any) -> Any:
    return _state(value)[1] if isinstance(value, StandIn) else None


class Value(StandIn):
    """Unlike `fx.Proxy`, it tells `x += y` from `x + y`, and reads attributes when the forward does."""

    __slots__ = ()

    __len__ = _refusal("takes the length of a computed value")

    def __iter__(self) -> Iterator[Any]:
        frame = sys._getframe(1)
        count = bytecode.unpacked_count(frame.f_code, frame.f_lasti)
        if count is None:
            raise Untraceable("loops over a computed value")
        items: Any = _state(self)[0].emit(unpack, self, count)
        return iter([items[index] for index in range(count)])


def unpack(iterable: Any, count: int) -> tuple[Any, ...]:
    items = tuple(iterable)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


def _add_operator(method: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def record(*operands: Any) -> Any:
        if reflected and isinstance(operands[1], list | dict | set):  # it may have been `items += value`
            raise Untraceable("extends a container with a computed value")
        return _state(operands[0])[0].emit(function, *(operands[::-1] if reflected else operands))

    setattr(Value, f"__{method}__", record)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "and", "or", "xor")
_OTHERS = ("pow", "neg", "invert", "getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge")
for _name in (*_ARITHMETIC, *_OTHERS, "ipow", *(f"i{name}" for name in _ARITHMETIC)):
    _add_operator(_name, getattr(operator, f"__{_name}__"))
for _name in _ARITHMETIC:
    _add_operator(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)


class Module(StandIn):
    __slots__ = ()

    def __bool__(self) -> bool:
        tracer, submodule = _state(self)
        return tracer.guards.require(submodule.source, bool(submodule.module))

    def __len__(self) -> int:
        return len(_items(self, "__len__"))

    def __iter__(self) -> Iterator[Any]:
        return iter(_items(self, "__iter__"))

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int:
            raise Untraceable("slices a module, or looks one up by key")
        return _items(self, "__getitem__")[index]


def _items(stand_in: Module, method: str) -> list[Any]:
    tracer, container = _state(stand_in)
    module = container.module
    known = getattr(nn.Sequential, method), getattr(nn.ModuleList, method)
    if getattr(type(module), method, None) not in known:
        raise Untraceable(f"indexes or loops over a {type(module).__name__}")
    tracer.guards.require_value(f"tuple({container.source}._modules)", tuple(module._modules))
    return [tracer.read(container, name) for name in module._modules]
