"""Makes kernels into torch operators, which tracers record without looking inside.

`torch.library.custom_op` passes through the dispatcher twice and several layers of Python on every call of
a compiled graph. Here a call that nothing is watching goes straight to its kernel.

torch's compile caches know an operator by its name, so one whose results or gradient change needs a new name.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import _C, is_grad_enabled

_library = torch.library.Library("syncnorm", "FRAGMENT")
_BELOW_AUTOGRAD = _C._after_autograd_keyset
_DEVICES = _C.DispatchKey.CPU, _C.DispatchKey.CUDA


def define(
    name: str,
    fake: Callable[..., Any],
    *tags: torch.Tag,
    save: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
    gradient: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Decorates an annotated kernel. `fake` gives results of the same shapes, strides and dtypes.

    `save` and `gradient` are an `autograd.Function`'s `setup_context` and `backward`.
    """

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(f"syncnorm::{name} has no derivative; for higher ones, do not compile or trace")

    def decorate(kernel: Callable[..., Any]) -> Any:
        schema = torch.library.infer_schema(kernel, mutates_args=())
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        operator = getattr(torch.ops.syncnorm, name).default

        def forward(ctx: Any, *inputs: Any) -> Any:
            results = operator(*inputs)
            if save is not None:
                save(ctx, inputs, results)
            return tuple(results) if isinstance(results, list) else results

        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradient or refuse)}
        function: Any = type(name, (torch.autograd.Function,), methods)

        def dispatch(keys: Any, *inputs: Any) -> Any:
            if is_grad_enabled() and _C._any_requires_grad(*inputs):
                return function.apply(*inputs)
            keys &= _BELOW_AUTOGRAD
            if keys.highestPriorityTypeId() in _DEVICES:
                return kernel(*inputs)
            with _C._AutoDispatchBelowAutograd():
                return operator.redispatch(keys, *inputs)

        _library.impl(name, kernel, "CompositeExplicitAutograd")
        _library.impl(name, dispatch, "Autograd", with_keyset=True)
        torch.library.register_fake(operator, fake, lib=_library)
        return operator

    return decorate
