"""Traces a forward for one situation, and turns the fused graph back into a Python function."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

from syncnorm.conversion.fusion import patterns
from syncnorm.conversion.fusion.guards import Untraceable, define
from syncnorm.conversion.fusion.tracer import Tracer


class Variant(NamedTuple):
    holds: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], bool]
    run: Callable[..., Any] | None  # None if there is nothing to fuse


class Analysis(NamedTuple):
    variant: Variant | None  # None if the module was not traced
    findings: list[patterns.Finding]
    obstacle: str | None = None
    read_mode: bool = False


def analyze(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool | None = None
) -> Analysis:
    tracer = Tracer(module, training)
    try:
        tracer.trace(args, kwargs)
        findings = patterns.rewrite(tracer)
        run = _function_of(tracer.graph) if any(finding.fused for finding in findings) else None
    except Exception as error:  # the forward's own code met a stand-in; it still runs as it is
        obstacle = str(error) if isinstance(error, Untraceable) else f"cannot be traced ({error!r})"
        return Analysis(Variant(tracer.guards.compile(), None), [], obstacle, tracer.read_mode)
    return Analysis(Variant(tracer.guards.compile(), run), findings, None, tracer.read_mode)


def _function_of(graph: fx.Graph) -> Callable[..., Any]:
    for node in graph.nodes:
        if node.op == "call_function" and node.target not in (getattr, operator.getitem):
            node.target = _by_reference(_call if node.target is operator.call else node.target)
    code = graph.python_code("self")
    return define(code.src, "forward", *code.globals.items())


@functools.lru_cache(maxsize=1024)
def _by_reference(function: Callable[..., Any]) -> Callable[..., Any]:
    """fx would look torch's functions up by name, which not all of them answer to."""
    reference = functools.partial(function)
    vars(reference).update(__name__=getattr(function, "__name__", "function"), __module__=__name__)
    return reference


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
