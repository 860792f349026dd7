"""Records one module's forward as a torch.fx graph, with the guards under which the graph is faithful.

`fx.symbolic_trace` silently bakes in flags, `is None` tests, random draws and side effects, and patches
`nn.Module` for all threads while it works. So the graph is recorded through stand-ins of our own.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F

from syncnorm.batchnorm.modules import SyncBatchNorm
from syncnorm.conversion.fusion import sandbox
from syncnorm.conversion.fusion.guards import Guards, Untraceable, is_constant
from syncnorm.conversion.fusion.standins import Computed, Global, Module, Submodule, Value, meaning_of

NORMALIZE = SyncBatchNorm.forward
RELUS = (F.relu, torch.relu, torch.relu_)
LEAKY_RELUS = (F.leaky_relu, F.leaky_relu_)
STATELESS = (nn.ReLU, nn.LeakyReLU, nn.Identity)

_ABSENT = object()


class OwnForward(functools.partial[Any]):
    """A `forward` set on an instance that does just what its class's does."""


class Tracer:
    def __init__(self, root: nn.Module, training: bool | None = None) -> None:
        """`training` traces the modules as if they were all in that mode."""
        self.graph = fx.Graph()
        self.guards = Guards()
        self.root = Submodule(root, (), "self")
        self.tested_attributes: set[str] = set()
        self.read_mode = False  # if not, a trace in another mode would be the same
        self._training = training
        self._self = self.graph.placeholder("module")  # fx would free `self` while paths still need it
        self._running = [root]
        self._called: list[nn.Module] = []  # these may have changed since the guards were checked

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.guards.require_value("len(args)", len(args))
        self.guards.require_value("tuple(kwargs)", tuple(kwargs))
        positional = tuple(self._argument(f"args[{index}]", value) for index, value in enumerate(args))
        named = {name: self._argument(f"kwargs[{name!r}]", value) for name, value in kwargs.items()}
        self.graph.output(self._operand(self._forward(self.root, positional, named)))

    def _argument(self, source: str, value: Any) -> Any:
        node = self.graph.placeholder(f"argument{len(self.graph.nodes)}")
        if value is None or type(value) in (bool, str):
            self.guards.require_value(source, value)
            return value
        self.guards.require_value(f"type({source})", type(value))
        return Value(self, Computed(node, True, type(value)))

    def emit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        # torch's functions are known not to fill the lists that they are given.
        reads_only = (getattr(function, "__module__", None) or "").partition(".")[0] in ("torch", "_operator")
        return self._node(
            "call_function", function, args, kwargs, reads_only and function is not operator.call
        )

    def _node(self, op: str, target: Any, args: tuple[Any, ...], kwargs: Any, lists: bool = False) -> Value:
        named = {name: self._operand(value, lists) for name, value in kwargs.items()}
        return Value(self, Computed(self.graph.create_node(op, target, self._operand(args, lists), named)))

    def _operand(self, value: Any, lists: bool = True) -> Any:
        match meaning_of(value):
            case Computed(node):
                return node
            case Submodule(module) as submodule if module not in self._running:
                self._note_call(module)
                return self._module_node(submodule)
        if type(value) is tuple or (lists and type(value) is list):
            return type(value)(self._operand(item, lists) for item in value)
        if lists and type(value) is dict and is_constant(tuple(value)):
            return {key: self._operand(item) for key, item in value.items()}
        if type(value) is slice:
            return slice(*self._operand((value.start, value.stop, value.step)))
        if is_constant(value) or value is ...:
            return value
        raise Untraceable("hands itself, a function or a container to code that is not traced")

    def _note_call(self, module: nn.Module) -> None:
        self._called += [each for each in module.modules() if type(each) not in STATELESS]

    def _module_node(self, submodule: Submodule) -> fx.Node:
        if not submodule.path:
            return self._self
        return self.graph.create_node("get_attr", ".".join(submodule.path))

    def read(self, owner: Computed | Submodule | Global, name: str) -> Any:
        if isinstance(owner, Global):
            return sandbox.lift_global(
                self, f"getattr({owner.source}, {name!r}, None)", getattr(owner.value, name)
            )
        if isinstance(owner, Computed):
            return self._read_later(owner.node, name)
        module, guards = owner.module, self.guards
        if module._modules.get(name) is not None:
            path = *owner.path, name
            return Module(self, Submodule(module._modules[name], path, guards.child(path)))  # type: ignore[arg-type]
        value = inspect.getattr_static(module, name, _ABSENT)
        of_class = name not in vars(module)
        if of_class and isinstance(value, FunctionType) and module in self._running:
            guards.require_value(f"getattr(type({owner.source}), {name!r}, None)", value)
            guards.require(f"{name!r} not in {owner.source}.__dict__")
            return self.method(owner, value)
        overridden = type(module).__getattr__ is not nn.Module.__getattr__
        if module in self._called or (of_class and hasattr(value, "__get__")) or overridden:
            if module in self._running and not isinstance(value, property):
                raise Untraceable(f"reads {name!r}, which untraced code may set")
            return self._read_later(self._module_node(owner), name)
        return self._read_now(owner, name)

    def _read_now(self, owner: Submodule, name: str) -> Any:
        value = getattr(owner.module, name, _ABSENT)
        if value is _ABSENT:
            self.guards.require(f"hasattr({owner.source}, {name!r})", False)
            raise AttributeError(name)
        if name == "training" and self._training is not None:
            value, self.read_mode = self._training, True
        source = f"getattr({owner.source}, {name!r}, ...)"
        if is_constant(value):
            self.guards.require_value(source, value)
            return value
        if any(value is activation for activation in (*RELUS, *LEAKY_RELUS)):
            return sandbox.lift_global(self, source, value)
        if name in owner.module._parameters:  # getattr would compute a parametrization that is added later
            self.guards.require(f"{owner.source}._parameters.get({name!r}) is not None")
        else:
            self.guards.require_value(f"type({source})", type(value))
        return self._read_later(self._module_node(owner), name, present=True)

    def _read_later(self, owner: fx.Node, name: str, present: bool = False) -> Value:
        if name in self.tested_attributes and not present:
            raise Untraceable("tests a computed value with `is`")
        return Value(self, Computed(self.graph.call_function(getattr, (owner, name)), present))

    def method(self, receiver: Submodule, function: FunctionType) -> Callable[..., Any]:
        def traced(*args: Any, **kwargs: Any) -> Any:
            if function is not NORMALIZE:
                return sandbox.run(self, function, (Module(self, receiver), *args), kwargs)
            result = self.emit(NORMALIZE, Value(self, Computed(self._module_node(receiver))), *args, **kwargs)
            meaning_of(result).node.meta["submodule"] = receiver
            return result

        return traced

    def call(
        self, callee: Computed | Submodule | Global, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if isinstance(callee, Global):
            return self.emit(callee.value, *args, **kwargs)
        if isinstance(callee, Submodule):
            return self._call_module(callee, args, kwargs)
        return self.emit(operator.call, Value(self, callee), *args, **kwargs)

    def _call_module(self, child: Submodule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if child.module in self._running:
            raise Untraceable("is recursive")
        result = self._inline(child, args, kwargs)
        if result is None:
            result = self._node("call_module", ".".join(child.path), args, kwargs)
            meaning_of(result).node.meta["submodule"] = child
            self._note_call(child.module)
        return result

    def _inline(self, child: Submodule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value | None:
        """Traces into a child that is a link in a pattern: a batch norm's end, a ReLU or an identity."""
        # A container could be filled by an attempt that is then taken back.
        if not all(meaning_of(each) or is_constant(each) for each in (*args, *kwargs.values())):
            return None
        has_layer = any(isinstance(module, SyncBatchNorm) for module in child.module.modules())
        if child.module in self._called or (
            not has_layer and next(child.module.parameters(), None) is not None
        ):
            return None
        nodes, conditions, called = len(self.graph.nodes), len(self.guards.conditions), len(self._called)
        self._running.append(child.module)
        try:
            result = self._forward(child, args, kwargs)
            end = meaning_of(result).node
            is_link = end.target is NORMALIZE or any(result is argument for argument in args)
            is_link |= len(self.graph.nodes) == nodes + 1 and end.target in (*RELUS, *LEAKY_RELUS)
        except Exception:  # it will be called as it is, and may raise then
            is_link = False
        self._running.pop()
        if is_link and self.is_plain(child):
            return result
        while len(self.graph.nodes) > nodes:
            self.graph.erase_node(next(iter(reversed(self.graph.nodes))))
        while len(self.guards.conditions) > conditions:
            self.guards.conditions.popitem()
        del self._called[called:]
        if is_link:
            self.is_plain(child)  # so that removing a hook brings fusion back
        return None

    def is_plain(self, child: Submodule) -> bool:
        """Whether calling the child does nothing but run its class's forward."""
        module, source, guards = child.module, child.source, self.guards
        guards.require_value(f"type({source})", type(module))
        if any(
            getattr(type(module), name) is not getattr(nn.Module, name) for name in ("__call__", "_call_impl")
        ):
            return False
        own = guards.constant(OwnForward)
        ours = f"'forward' not in {source}.__dict__ or isinstance({source}.forward, {own})"
        unreplaced = "forward" not in vars(module) or isinstance(module.forward, OwnForward)
        return guards.require(ours, unreplaced) and not guards.require_hooks(source, module)

    def _forward(self, submodule: Submodule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = type(submodule.module).forward
        self.guards.require_value(f"type({submodule.source}).forward", forward)
        return self.method(submodule, forward)(*args, **kwargs)  # type: ignore[arg-type]
