"""A layer's mixed weights as a torch operator, for tracers. Importing this imports the compiler."""

import itertools

import torch
from torch import Tensor

from syncnorm import tracing
from syncnorm.binary.quantize import by_filter, quantize, result_dtype
from syncnorm.binary.state import next_draw

_calls = itertools.count(1)


def mixed_weight(weight: Tensor, state: Tensor, training: bool) -> Tensor:
    if torch.compiler.is_compiling():
        return _operator(weight, state, training, _number_call(), result_dtype(weight))
    if tracing.is_transformed():
        real = weight.detach()
        return _operator(real, state, training, 0, None) + (weight - real)
    return _operator(weight, state, training, 0, None)


@torch.compiler.assume_constant_result
def _number_call() -> int:
    """Keeps two calls of one layer in a compiled graph from being merged."""
    return next(_calls)


# It hides its write to `state`, because checkpointing refuses a declared one.
@torch.library.custom_op("syncnorm::binary_weight", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _operator(weight: Tensor, state: Tensor, training: bool, call: int, dtype: torch.dtype | None) -> Tensor:
    return quantize(weight, next_draw(state, weight, training), dtype or weight.dtype)


_operator.register_fake(lambda weight, _, __, ___, dtype: torch.empty_like(by_filter(weight), dtype=dtype))
_operator.register_autograd(lambda _, gradient: (gradient, None, None, None, None))
