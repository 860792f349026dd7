"""Spreads a mask over the channels, a bit per element, so that kernels index it as they index x."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncnorm.kernels.cpu.runtime import compile_kernel, launcher, unpack
from syncnorm.kernels.cpu.simd import LANES, first
from syncnorm.kernels.cpu.simd_memory import load_flags, pointer
from syncnorm.kernels.record import Record

# The int64 words of the result: how many positions are kept, the first one's index in x, then the bits.
COUNT, FIRST, BITS = range(3)

_SPREAD = Record("Spread", "outer channels inner mask result")
_FIELDS = _SPREAD.dtype


def spread_mask() -> Callable[[Any], None]:
    def kernel(record: Any) -> None:
        call = unpack(record, _FIELDS)
        outer, channels, inner = call.outer, call.channels, call.inner
        mask, header = pointer(call.mask, np.uint8), pointer(call.result, np.int64)
        count = position = 0
        for index in range(outer * inner):
            count += mask[index] != 0
        while count and not mask[position]:
            position += 1
        header[COUNT], header[FIRST] = count, position // inner * channels * inner + position % inner

        words = pointer(call.result + 8 * BITS, np.uint16)
        runs, length = (channels, inner) if inner > 1 else (1, channels)
        word = pending = filled = 0
        for row in range(outer):
            for _ in range(runs):
                for at in range(0, length, LANES):
                    lanes = first(length - at)
                    if inner > 1:
                        pending |= load_flags(mask, row * inner + at, lanes) << filled
                    elif mask[row]:
                        pending |= lanes << filled
                    filled += min(LANES, length - at)
                    if filled >= LANES:
                        words[word] = pending
                        word, pending, filled = word + 1, pending >> LANES, filled - LANES
        words[word] = pending

    return kernel


def spread(mask: Tensor, outer: int, channels: int, inner: int) -> Tensor:
    result = mask.new_empty(BITS + outer * channels * inner // 64 + 2, dtype=torch.int64)
    launcher(compile_kernel(spread_mask), 1)(
        _SPREAD.pack(outer, channels, inner, mask.data_ptr(), result.data_ptr())
    )
    return result
