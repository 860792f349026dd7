"""Binary weights on the CPU. `syncnorm.kernels.binary` gives the formulas.

Each thread takes whole filters, so only the first of its passes over one waits for memory.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from syncnorm.kernels.binary import QUANTIZE
from syncnorm.kernels.cpu.runtime import (
    ELEMENTS_PER_THREAD,
    barrier,
    compile_kernel,
    helper,
    launcher,
    share,
    unpack,
)
from syncnorm.kernels.cpu.simd import LANES, absolute, add_lanes, first, select, vector
from syncnorm.kernels.cpu.simd_memory import STORAGE, Pointer, load, pointer, read, rounded, store

_QUANTIZE = QUANTIZE.dtype


class Kernels:
    def __init__(
        self, dtype: torch.dtype, result_dtype: torch.dtype, filters: int, size: int, device: torch.device
    ) -> None:
        compiled = compile_kernel(_quantize, STORAGE[dtype], STORAGE[result_dtype])
        self.quantize = launcher(compiled, min(filters, filters * size // ELEMENTS_PER_THREAD))


@helper
def _mean_offset(weight: Pointer, start: int, size: int, centre: float, unsigned: bool) -> float:
    """The mean over one filter of |w| − centre, or of its magnitude."""
    total = vector(0.0, np.float64)
    for index in range(0, size, LANES):
        lanes = first(size - index)
        offsets = vector(absolute(load(weight, start + index, lanes)), np.float64) - centre
        total += select(lanes, absolute(offsets) if unsigned else offsets, 0.0)
    return add_lanes(total) / size


@helper
def _scale(weight: Pointer, start: int, size: int, corrected: bool) -> float:
    scale = _mean_offset(weight, start, size, 0.0, False)
    return scale + _mean_offset(weight, start, size, scale, False) if corrected else scale


@helper
def _mix(state: Any, addend: Any) -> Any:
    bits = np.uint64(state) + np.uint64(addend) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def _top_bits(weight: Pointer, index: int) -> Any:
    return np.int64(np.float32(read(weight, index)).view(np.uint32)) >> 16


@helper
def _key(call: Any, weight: Pointer, index: int, scale: float) -> int:
    start = index * call.size
    error = _mean_offset(weight, start, call.size, scale, True) / scale
    score = error if error > 0 else 0.0
    if call.step >= 0:
        salt = _top_bits(weight, start) << 16 | _top_bits(weight, start + call.size - 1)
        bits = _mix(_mix(_mix(_mix(call.seed, 0), call.step), index), salt)
        score /= -math.log(((bits >> np.uint64(12)) + 0.5) / 2.0**52)
    return int(np.float64(score).view(np.int64)) & ~call.index_mask | call.filters - index


@helper
def _cutoff(keys: Pointer, filters: int, kept: int) -> int:
    """A value that exactly `kept` keys reach, found one bit at a time."""
    cutoff = 0
    for bit in range(62, -1, -1):
        trial, reached = cutoff | 1 << bit, 0
        for index in range(filters):
            reached += keys[index] >= trial
        if reached >= kept:
            cutoff = trial
        if reached == kept:
            break
    return cutoff


def _quantize(stored: type, result_stored: type) -> Callable[[Any], None]:
    corrected = stored is np.float64

    def kernel(record: Any) -> None:
        call = unpack(record, _QUANTIZE)
        weight, result = pointer(call.weight, stored), pointer(call.result, result_stored)
        keys, scales = pointer(call.keys, np.int64), pointer(call.keys + 8 * call.filters, np.float64)
        size, cutoff = call.size, 0
        begin, end = share(call.filters)
        if call.keys:
            for row in range(begin, end):
                scales[row] = _scale(weight, row * size, size, corrected)
                keys[row] = _key(call, weight, row, scales[row])
            barrier()
            cutoff = _cutoff(keys, call.filters, call.kept)
        for row in range(begin, end):
            start = row * size
            real = keys[row] >= cutoff if call.keys else call.kept > 0
            scale = rounded(scales[row] if call.keys else _scale(weight, start, size, corrected), weight)
            for index in range(0, size, LANES):
                lanes = first(size - index)
                values = load(weight, start + index, lanes)
                binary = select(values < 0.0, 0.0 - scale, scale)
                store(result, start + index, values if real else binary, lanes)

    return kernel
