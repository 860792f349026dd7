"""Finds batch norm → ReLU and batch norm → add → ReLU in a graph, and puts one call in their place.

A layer never moves past another, so collectives keep their order whether or not a rank fuses. Where both
terms of a sum are batch norms, as in a ResNet's strided blocks, the later one takes the add and the ReLU.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from syncnorm.batchnorm.modules import SyncBatchNorm
from syncnorm.conversion.fusion.standins import Submodule, meaning_of
from syncnorm.conversion.fusion.tracer import LEAKY_RELUS, NORMALIZE, RELUS, STATELESS, Tracer

_ADDS = {operator.add: operator.add, torch.add: operator.add, operator.iadd: operator.iadd}
_METHODS: dict[str, Any] = {
    "add": operator.add,
    "add_": operator.iadd,
    "relu": torch.relu,
    "relu_": torch.relu_,
}

# A batch norm may wait for a shortcut made of these: they neither write to a tensor nor communicate.
_PURE_FUNCTIONS = (operator.getitem, F.pad, F.interpolate, F.avg_pool2d, F.max_pool2d)
_PURE_MODULES = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.Identity, nn.Upsample, nn.ZeroPad2d),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
)


class Finding(NamedTuple):
    layer: nn.Module
    fused: bool
    detail: str  # what it is fused with, or why it is not


class _NoMatch(Exception):
    pass


def activated(layer: SyncBatchNorm, x: Tensor, slope: float) -> Tensor:
    if type(x) is Tensor and x.dtype is not torch.int8:
        return layer._normalize(x, None, None, "leaky_relu" if slope else "relu", slope)
    return _activate(NORMALIZE(layer, x), slope)


def added_and_activated(
    layer: SyncBatchNorm, x: Tensor, other: Any, slope: float, in_place: bool, other_first: bool
) -> Tensor:
    if (
        type(x) is Tensor
        and type(other) is Tensor
        and other.shape == x.shape
        and other.dtype is x.dtype
        and x.dtype is not torch.int8
        and other.device == x.device
        and other.layout is torch.strided
        and (not other_first or other.stride() == x.stride())  # a sum is laid out like its first term
    ):
        return layer._normalize(x, other, None, "leaky_relu" if slope else "relu", slope)
    y = NORMALIZE(layer, x)
    first, second = (other, y) if other_first else (y, other)
    return _activate(operator.iadd(first, second) if in_place else first + second, slope)


def _activate(x: Tensor, slope: float) -> Tensor:
    return F.leaky_relu(x, slope) if slope else F.relu(x)


def rewrite(tracer: Tracer) -> list[Finding]:
    """Fuses what it can in the tracer's graph, and tells what became of each call of a layer."""
    _name_methods(tracer.graph)
    findings = []
    for node in list(tracer.graph.nodes):
        layer = node.meta["submodule"].module if "submodule" in node.meta else None
        if node.target is NORMALIZE and layer is not None:
            try:
                findings.append(Finding(layer, True, _fuse(tracer, node)))
            except _NoMatch as reason:
                findings.append(Finding(layer, False, str(reason)))
        elif isinstance(layer, SyncBatchNorm) and type(layer).forward is NORMALIZE:
            findings.append(Finding(layer, False, "it has hooks, or is lazy or wrapped"))
    return findings


def _name_methods(graph: fx.Graph) -> None:
    """Marks the calls that are `y.relu()` or `y.add_(z)` as the functions that they are on a tensor."""
    for node in graph.nodes:
        method = node.args[0] if node.target is operator.call else None
        if isinstance(method, fx.Node) and method.target is getattr and method.args[1] in _METHODS:
            owner, name = method.args
            if len(method.users) == 1 and isinstance(owner, fx.Node) and isinstance(name, str):
                node.op, node.target, node.args = "call_method", name, (owner, *node.args[1:])
                graph.erase_node(method)


def _function(node: fx.Node) -> Callable[..., Any] | None:
    if node.op == "call_method":
        return _METHODS[str(node.target)]
    return node.target if callable(node.target) else None


def _fuse(tracer: Tracer, norm: fx.Node) -> str:
    if len(norm.args) != 2 or norm.kwargs:
        raise _NoMatch("it is called with a keyword, a residual or a mask")
    layer = norm.meta["submodule"]
    if not tracer.guards.require(
        f"{layer.source}._activation[0] is None", layer.module._activation[0] is None
    ):
        raise _NoMatch("it has an activation of its own")
    user = _only_user(norm)
    add = user if _function(user) in _ADDS and len(user.args) == 2 and not user.kwargs else None
    relu = _only_user(add) if add else user
    slope = _slope(relu, add or norm)
    other, in_place, other_first = _other_term(norm, add) if add else (None, False, False)
    between = norm.next
    while between is not relu:
        if between is not add and not _is_pure(tracer, between):
            if between is other and other.target in (NORMALIZE, added_and_activated):
                raise _NoMatch("its output is added to a later batch norm's")
            raise _NoMatch("other work comes between it and the ReLU")
        between = between.next
    with tracer.graph.inserting_before(relu):
        if add:
            arguments = *norm.args, other, slope, in_place, other_first
            fused = tracer.graph.call_function(added_and_activated, arguments)
        else:
            fused = tracer.graph.call_function(activated, (*norm.args, slope))
    relu.replace_all_uses_with(fused)
    for node in filter(None, (relu, add, norm)):
        tracer.graph.erase_node(node)
    return ("add, " if add else "") + ("leaky_relu" if slope else "relu")


def _only_user(node: fx.Node) -> fx.Node:
    if len(node.users) > 1:
        raise _NoMatch("the value before the ReLU is used more than once")
    if not node.users:
        raise _NoMatch("no ReLU follows")
    return next(iter(node.users))


def _slope(node: fx.Node, operand: fx.Node) -> float:
    function = _function(node)
    if (
        function in (*RELUS, *LEAKY_RELUS)
        and node.all_input_nodes == [operand]
        and node.args[:1] == (operand,)
    ):
        if function in RELUS:
            return 0.0
        slope = node.args[1] if len(node.args) > 1 else node.kwargs.get("negative_slope", 0.01)
        if isinstance(slope, int | float) and math.isfinite(slope):
            return float(slope)
    if node.op == "call_module" and isinstance(node.meta["submodule"].module, STATELESS):
        raise _NoMatch(f"{node.target!r} has hooks or is wrapped")
    raise _NoMatch("no ReLU follows")


def _other_term(norm: fx.Node, add: fx.Node) -> tuple[fx.Node, bool, bool]:
    other_first = add.args[0] is not norm
    other = add.args[0 if other_first else 1]
    if not isinstance(other, fx.Node) or other is norm:
        raise _NoMatch("what is added to it is no residual")
    in_place = _ADDS[_function(add)] is operator.iadd  # type: ignore[index]
    if in_place and other_first and not (other.target is NORMALIZE and len(other.users) == 1):
        raise _NoMatch("it is added in place to a tensor that others may see")
    return other, in_place, other_first


def _is_pure(tracer: Tracer, node: fx.Node) -> bool:
    if node.op == "call_module":
        return _is_pure_module(tracer, node.meta["submodule"])
    return node.op == "get_attr" or node.target in _PURE_FUNCTIONS


def _is_pure_module(tracer: Tracer, child: Submodule) -> bool:
    if type(child.module) not in (nn.Sequential, *_PURE_MODULES) or not tracer.is_plain(child):
        return False
    names = tuple(child.module._modules)
    tracer.guards.require_value(f"tuple({child.source}._modules)", names)
    return all(_is_pure_module(tracer, meaning_of(tracer.read(child, name))) for name in names)
