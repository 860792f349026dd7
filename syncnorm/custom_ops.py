"""Makes kernels into torch operators, which tracers record without looking inside.

`torch.library.custom_op` would run several layers of Python on every call of a compiled graph. Here the
gradient belongs to a second operator, which tracing replaces with the bare one.

torch's compile caches know an operator by its name, so one whose results or gradient change needs a new name.
"""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("syncnorm", "FRAGMENT")


def _register(name: str, schema: str, function: Any, key: str, tags: tuple[torch.Tag, ...] = ()) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, function, key)
    return getattr(torch.ops.syncnorm, name).default


def opaque(name: str, fake: Callable[..., Any], *tags: torch.Tag) -> Callable[[Callable[..., Any]], Any]:
    """Decorates an annotated function. `fake` gives results of the same shapes, strides and dtypes."""

    def decorate(kernel: Callable[..., Any]) -> Any:
        schema = torch.library.infer_schema(kernel, mutates_args=())
        operator = _register(name, schema, kernel, "CompositeExplicitAutograd", tags)
        torch.library.register_fake(operator, fake, lib=_library)
        return operator

    return decorate


def differentiable(name: str, operator: Any, function: type[torch.autograd.Function]) -> Any:
    """`function.apply` as an operator. It has the signature of `operator`."""
    schema = str(operator._schema).removeprefix(operator.name())
    return _register(name, schema, function.apply, "CompositeImplicitAutograd")
