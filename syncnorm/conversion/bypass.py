"""Layers that a parent bypasses, as a supernet does: it passes slices of their tensors to `F.batch_norm`."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from syncnorm import tracing
from syncnorm.batchnorm import function
from syncnorm.batchnorm.activations import checked_activation
from syncnorm.batchnorm.modules import Synchronized
from syncnorm.batchnorm.plan import group_of
from syncnorm.conversion.counterparts import Unconvertible, names_reached
from syncnorm.inputs import is_wrapper

_TENSORS = ("running_mean", "running_var", "weight", "bias")
_NO_ACTIVATION = checked_activation(None, 0.0)

# The layers whose tensors `redirected` looks for.
watched: "weakref.WeakSet[Any]" = weakref.WeakSet()
# Where each address was last found, which saves searching them all at every call.
_owners: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def redirected(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`F.batch_norm`, in which a training call on a watched layer's tensors is a call of that layer's."""

    @functools.wraps(stock)
    def batch_norm(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        tensors = running_mean, running_var, weight, bias
        if training and torch.compiler.is_compiling() and is_wrapper(input) and not tracing.is_exporting():
            # The compiler takes this for torch's own function, and its fake tensors belong to no layer. A
            # result that depends on data leaves the call out of the graph.
            torch.equal(input, input)
        member = tracing.uncompiled(_member_for)(tensors) if training else None
        if member is None:
            return stock(input, *tensors, training, momentum, eps)
        options = True, momentum, eps, *_NO_ACTIVATION, True
        return function.batch_norm((input, weight, bias, None, None, *tensors[:2], None), options, member)

    vars(batch_norm)["__prepare_scriptable__"] = lambda: stock
    return batch_norm


def _member_for(tensors: tuple[Any, ...]) -> Any:
    """That of the layer which holds one of these tensors' memory, if it has other ranks to meet."""
    for name, tensor in zip(_TENSORS, tensors, strict=True):
        if address := _address(tensor):
            for layer in chain([_owners[address]] if _owners.get(address) in watched else [], watched):
                own = getattr(layer, name) if layer.training and isinstance(layer, Synchronized) else None
                if (start := _address(own)) and start <= address < start + own.nbytes:  # type: ignore[union-attr]
                    _owners[address] = layer
                    return layer._member if group_of(layer._member) else None
    return None


def _address(tensor: Any) -> int:
    with contextlib.suppress(RuntimeError):  # under torch.func
        if isinstance(tensor, Tensor) and not (is_wrapper(tensor) or nn.parameter.is_lazy(tensor)):
            return tensor.data_ptr()
    return 0


def bypassing_parents(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each layer, a parent whose forward reads batch norm tensors and calls `batch_norm` itself."""
    pairs = ((layer, parent) for parent in model.modules() for layer in _layers_of(parent))
    return {layer: parent for layer, parent in pairs if _calls_batch_norm(type(parent))}  # type: ignore[arg-type]


def _layers_of(parent: nn.Module) -> Iterator[nn.Module]:
    for child in parent.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _layers_of(child)
        elif isinstance(child, Synchronized):
            yield child


@functools.lru_cache(maxsize=1024)
def _calls_batch_norm(cls: Any) -> bool:
    try:
        names = {name.lstrip(".") for name in names_reached(cls, cls.forward)}
    except (Unconvertible, AttributeError):  # it has no source, or is scripted
        return False
    return "batch_norm" in names and "syncnorm" not in names and not names.isdisjoint(_TENSORS)
