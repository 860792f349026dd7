"""What every eager call asks first: whether kernels can take its tensors, and what kind they are."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing
from torch.nn import Parameter
from torch.overrides import has_torch_function

from syncnorm._compat import dispatch_mode_count, dual_level, under_torch_func

_PLAIN = Tensor.__torch_dispatch__
_WIDEST_ALIGNMENT = 16  # of any backend


def is_intercepted(tensors: tuple[Any, ...]) -> bool:
    """Whether a tracer, transform, mode or `__torch_function__` has a say in a call on these tensors."""
    return bool(
        is_dynamo_compiling()
        or has_torch_function(tensors)
        or dispatch_mode_count()
        or under_torch_func()
        or is_tracing()
        or dual_level() >= 0
    )


def is_wrapper(value: Any) -> bool:
    """Whether this is a tensor whose operators run in Python, and which may have no memory of its own."""
    return isinstance(value, Tensor) and getattr(type(value), "__torch_dispatch__", None) is not _PLAIN


def describe(tensors: tuple[Any, ...]) -> tuple[tuple[Any, ...] | None, list[int]]:
    """Everything that decides how a kernel reads these tensors, and their addresses, with 0 for None.

    The description is None if one of them is not an ordinary strided tensor.
    """
    facts: list[Any] = []
    addresses = []
    try:
        for tensor in tensors:
            if tensor is None:
                facts.append(None)
                addresses.append(0)
                continue
            kind = type(tensor)
            if (
                kind is not Tensor
                and kind is not Parameter
                and (is_wrapper(tensor) or not isinstance(tensor, Tensor))
            ):
                return None, []
            address = tensor.data_ptr()
            offset = tensor.storage_offset()
            room = tensor.untyped_storage().nbytes() - (offset and offset * tensor.itemsize)
            readable = address and room >= tensor.nbytes and not tensor.is_neg()
            alignment = address % _WIDEST_ALIGNMENT if readable else -1
            facts += alignment, tensor.dtype, tensor.device, tensor.shape, tensor.stride()
            addresses.append(address)
    except RuntimeError:  # sparse, nested or batched
        return None, []
    return tuple(facts), addresses
