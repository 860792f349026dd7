"""Runs batch norm → ReLU and batch norm → add → ReLU as one layer, in a model that was not written so.

The module whose forward holds the pattern gets a `forward` of its own. It keeps its class, children and
attributes, and the layers are untouched, so anything else that calls them sees no difference. Each call
first checks the guards of a traced graph; if none holds, the forward is traced again or run as written.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, Self

import torch
from torch import fx, nn

from syncnorm import tracing
from syncnorm.batchnorm.modules import SyncBatchNorm
from syncnorm.conversion.fusion.guards import has_global_hooks
from syncnorm.conversion.fusion.sandbox import example_arguments
from syncnorm.conversion.fusion.tracer import NORMALIZE, OwnForward
from syncnorm.conversion.fusion.variants import Analysis, Variant, analyze

_MOST_VARIANTS = 8


def _dispatch(module: nn.Module, variants: list[Variant], /, *args: Any, **kwargs: Any) -> Any:
    # Exporters and hooks on all modules get the model as it was written.
    if not (has_global_hooks() or tracing.is_exporting() or torch.jit.is_tracing()):
        for holds, run in variants:  # noqa: B007
            if holds(module, args, kwargs):
                break
        else:
            run = None if torch.compiler.is_compiling() else _add_variant(module, variants, args, kwargs)
        if run is not None:
            return run(module, module, *args, *kwargs.values())
    return type(module).forward(module, *args, **kwargs)


def _add_variant(
    module: nn.Module, variants: list[Variant], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[..., Any] | None:
    symbolic = any(isinstance(value, fx.Proxy) for value in (*args, *kwargs.values()))
    if symbolic or len(variants) >= _MOST_VARIANTS:
        return None
    variant = analyze(module, args, kwargs).variant
    assert variant is not None
    variants.append(variant)
    return variant.run


@functools.cache
def _dispatcher(cls: type) -> Callable[..., Any]:
    """torch.compile limits the graphs of each code object, so every class gets its own, as it had."""
    return FunctionType(_dispatch.__code__.replace(co_name=f"fused_{cls.__name__}"), globals())


class FusedForward(OwnForward):
    """Pickled models name this class. They hold no graphs, and trace again when they are first called."""

    def __new__(cls, module: nn.Module, variants: tuple[Variant, ...] = ()) -> Self:
        owner: type = type(module)
        return super().__new__(cls, _dispatcher(owner), module, list(variants))

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.args[0],)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedForward":
        module, variants = self.args
        return FusedForward(copy.deepcopy(module, memo), variants)

    def __getattr__(self, name: str) -> Any:
        # Trainers and exporters read a forward's signature and name.
        method = _as_written(self.args[0])
        if name not in ("__wrapped__", "__name__", "__qualname__", "__code__"):
            raise AttributeError(name)
        return method if name == "__wrapped__" else getattr(method, name)


def _as_written(module: nn.Module) -> MethodType:
    return MethodType(type(module).forward, module)


def _replica(module: nn.Module) -> nn.Module:
    """nn.DataParallel copies attributes as they are, which would leave them bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    if isinstance(module.forward, FusedForward):
        _install(replica, module.forward.args[1])
    return replica


def _install(module: nn.Module, variants: Any) -> None:
    vars(module)["forward"] = FusedForward(module, variants)
    vars(module)["_replicate_for_data_parallel"] = functools.partial(_replica, module)


def is_fused(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), FusedForward)


def callers(model: nn.Module) -> Iterator[nn.Module]:
    """The modules whose forward may call a synchronized layer."""
    for module in model.modules():
        has_forward = inspect.getattr_static(type(module), "forward") not in (NORMALIZE, nn.Module.forward)
        if has_forward and any(isinstance(each, SyncBatchNorm) for each in module.modules()):
            yield module


def predict(module: nn.Module, training: bool | None = None) -> Analysis:
    """What fusion makes of a call with one tensor for each required argument."""
    if "forward" in vars(module) and not is_fused(module):
        return Analysis(None, [], "has been replaced on the instance")
    if type(module).__reduce__ is not object.__reduce__:  # such as a GraphModule's
        return Analysis(None, [], "belongs to a class that could not be pickled with fusion")
    return analyze(module, example_arguments(_as_written(module)), {}, training)


def fuse(model: nn.Module) -> None:
    for module in callers(model):
        # Both modes are traced now, because that cannot be done under torch.compile.
        analyses = [predict(module, True)]
        if analyses[0].read_mode:
            analyses += [predict(module, None), predict(module, False)]
        variants = dict.fromkeys(analysis.variant for analysis in analyses)
        if any(variant and variant.run for variant in variants):
            _install(module, variants)


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if is_fused(module):
            del module.forward
        if getattr(module._replicate_for_data_parallel, "func", None) is _replica:
            del module._replicate_for_data_parallel
