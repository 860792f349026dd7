"""Tells how torch is running a call: recorded, transformed or checkpointed."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from syncnorm import _compat
from syncnorm._compat import is_exporting as is_exporting
from syncnorm.inputs import is_wrapper

NO_CHECKPOINT = None, False


def is_transformed() -> bool:
    """Under torch.func, forward-mode differentiation or torch.jit.trace, which need torch's own operators."""
    return _compat.under_torch_func() or (
        not torch.compiler.is_compiling() and (_compat.dual_level() >= 0 or torch.jit.is_tracing())
    )


def is_recorded() -> bool:
    """Under torch.compile, torch.export or make_fx."""
    if torch.compiler.is_compiling():
        return True
    if not _compat.dispatch_mode_count():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    return get_proxy_mode() is not None


def is_traced(tensors: Iterable[Any]) -> bool:
    """Whether torch must see this call as operators, because it would miss what a kernel does."""
    return is_recorded() or is_transformed() or any(map(is_wrapper, tensors))


def in_backward() -> bool:
    """A forward that runs now is activation checkpointing's second run of it."""
    return _compat.backward_id() != -1


def checkpoint_context() -> tuple[object, bool]:
    """A value that changes on entering a checkpoint, and is `NO_CHECKPOINT` only outside all of them.

    Checkpointing either installs saved-tensor hooks or runs its function in an `autograd.Function.forward`.
    """
    in_function = not (_compat.forward_grad_enabled() or torch.is_inference_mode_enabled())
    return _compat.innermost_saved_tensor_hooks(), in_function


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, kept out of any graph. As a decorator, `disable` would import the compiler for everyone."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
