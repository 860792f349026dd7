"""Tells when torch is recording or transforming a call, and so would not see what a kernel does.

These are private torch functions, kept in one place.
"""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

Function = TypeVar("Function")

_PLAIN = Tensor.__torch_dispatch__
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
_graph_task = torch._C._current_graph_task_id
_under_functorch = torch._C._are_functorch_transforms_active
_under_jit = torch._C._is_tracing


def is_transformed() -> bool:
    """Under torch.func, forward-mode differentiation or torch.jit.trace, which need torch's own operators."""
    return _under_functorch() or (
        not torch.compiler.is_compiling() and (forward_ad._current_level >= 0 or _under_jit())
    )


increment_versions = torch._C._increment_version

# False for the gradients of `autograd.grad(is_grads_batched=True)`.
has_storage = torch._C._has_storage


def is_exporting() -> bool:
    """Under torch.compile, torch 2.11's own `is_exporting()` is always true. Torch 2.16 has no such flag."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_traced(x: Tensor) -> bool:
    """Under any tracer or transform, or on a tensor that has no plain memory of its own."""
    return (
        torch.compiler.is_compiling()
        or _under_functorch()
        or forward_ad._current_level >= 0
        or _under_jit()
        or x.is_meta
        or (type(x) is not Tensor and type(x).__torch_dispatch__ is not _PLAIN)
        or (torch._C._len_torch_dispatch_stack() > 0 and torch._C._get_dispatch_mode(_PROXY_MODE) is not None)
    )


def is_watched(x: Tensor) -> bool:
    """A quick test that is true wherever `is_traced` is, and under any dispatch mode."""
    return bool(
        is_dynamo_compiling()
        or type(x) is not Tensor
        or dispatch_modes()
        or _under_functorch()
        or _under_jit()
        or forward_ad._current_level >= 0
        or x.is_meta
    )


def quick_allocator(
    shape: Sequence[int], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor] | None:
    """Inductor's way past the dispatcher, on the CPU. Unlike deterministic mode, it fills nothing."""
    if device.type != "cpu" or torch.are_deterministic_algorithms_enabled():
        return None
    allocate = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
    return partial(allocate, tuple(shape), strides, dtype)


# A dispatch mode sees a pass's allocations but not the kernel that fills them. Selective checkpointing
# would save those and replay them out of turn, so passes run with the modes set aside.
dispatch_modes = torch._C._len_torch_dispatch_stack
without_dispatch_modes = _disable_current_modes


def lean_apply(function: Any) -> Callable[..., Tensor]:
    """An `autograd.Function`'s `apply`, without the microseconds that both directions spend on torch.func."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def keep_operator_order() -> None:
    """Stops Inductor from ordering operators by their tensors' sizes, which may differ between ranks.

    A fake kernel calls this, since it runs on whichever thread is about to schedule the graph.
    """
    config: Any = sys.modules.get("torch._inductor.config")
    if config is not None:
        config.reorder_for_peak_memory = False


# As `torch.compiler.disable`, but it imports the compiler only when the function is called.
uncompiled = torch._disable_dynamo


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def in_backward() -> bool:
    """A forward that runs now is activation checkpointing's second run of it."""
    return _graph_task() != -1


def frames() -> Iterator[FrameType]:
    """This thread's running functions, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
