"""The four batch norm kernels: the per-channel arithmetic around each walk.

`syncnorm.kernels.batchnorm` gives the formulas. Each function here returns the kernel for one variant.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from syncnorm.kernels.batchnorm import BACKWARD, CUMULATIVE, CURVED, FORWARD, GATED
from syncnorm.kernels.cpu import batchnorm_steps as steps
from syncnorm.kernels.cpu import curves
from syncnorm.kernels.cpu.batchnorm_steps import GAIN, MEAN, MEAN_GRADIENT, OFFSET, PROJECTION, Fusion
from syncnorm.kernels.cpu.batchnorm_walks import (
    Table,
    fill,
    of_columns,
    open_table,
    own_channels,
    reduce,
    reduced,
    sweep,
    sweep_table,
    team_flags,
)
from syncnorm.kernels.cpu.mask import BITS, COUNT, FIRST
from syncnorm.kernels.cpu.runtime import (
    STREAMING_BYTES,
    barrier,
    helper,
    pasted,
    thread_count,
    thread_index,
    unpack,
)
from syncnorm.kernels.cpu.simd import ALL, Vec, absolute, first, fma, select, sqrt, vector
from syncnorm.kernels.cpu.simd_memory import Pointer, load, pointer, read, rounded, store

Body = Callable[[Any], None]
_Flags = tuple[bool, bool, bool, bool, bool, bool]

_FORWARD, _BACKWARD = FORWARD.dtype, BACKWARD.dtype
# Limits on a squared distance from the mean, in variances: a shift's, and zero's in the exchanged sums.
_FARTHEST_SHIFT = 16
_MOST_CANCELLATION = 2.0**26


def _real(stored: type) -> type:
    return np.float64 if stored is np.float64 else np.float32


def _streaming_elements(stored: type, tensors: int) -> int:
    return STREAMING_BYTES // (tensors * np.dtype(stored).itemsize)


def _fusion(activation: str | None, residual: bool, masked: bool) -> tuple[_Flags, Any]:
    """The constant fields of a `Fusion`."""
    kind = activation in GATED, activation == "leaky_relu", activation == "relu6", activation in CURVED
    return (*kind, residual, masked), curves.BY_NAME.get(activation or "", curves.straight)


def _recomputes(activation: str | None, residual: bool) -> bool:
    """Whether backward works out s again."""
    return activation in CURVED or (activation in GATED and not residual)


@helper
def _get(address: int, call: Any, row: int, channel: int) -> Vec:
    """A vector of channels from an array of doubles with C to a row."""
    return load(pointer(address, np.float64), row * call.channels + channel, first(call.channels - channel))


@helper
def _put(address: int, call: Any, row: int, channel: int, values: Vec) -> None:
    store(pointer(address, np.float64), row * call.channels + channel, values, first(call.channels - channel))


@pasted
def _choose_shifts(call: Any, table: Table, x: Pointer, origin: int, sampled: bool) -> None:
    """Each channel's element at `origin` or, if `sampled`, the median of three: one outlier cannot win."""
    channels, image = own_channels(call.channels), call.channels * call.inner
    second = call.outer // 2 * image + call.inner * 3 // 7
    third = (call.outer - 1) * image + call.inner * 5 // 7
    for sample in range(3 if sampled else 1):
        start, row = (origin, second, third)[sample], sample * table.stride
        if call.inner == 1:
            for channel in channels:
                store(
                    table.values, row + channel, load(x, start + channel, first(call.channels - channel)), ALL
                )
        else:
            for channel in range(channels.start, min(channels.stop, call.channels)):
                table.values[row + channel] = read(x, start + channel * call.inner)
    if sampled:
        for channel in channels:
            a, b, c, _, _ = of_columns(table, channel)
            low, high = select(a < b, a, b), select(a < b, b, a)
            store(table.values, channel, select(c < low, low, select(c > high, high, c)), ALL)


def sum_input(stored: type, masked: bool) -> Body:
    real = _real(stored)

    def kernel(record: Any) -> None:
        call = unpack(record, _FORWARD)
        x, table, flags = pointer(call.x, stored), open_table(call, 1, real), team_flags(call)
        count, origin = call.outer * call.inner, 0
        if masked:
            count, origin = pointer(call.mask, np.int64)[COUNT], pointer(call.mask, np.int64)[FIRST]
        if count:
            _choose_shifts(call, table, x, origin, count > _FARTHEST_SHIFT and not masked)
        if thread_index() == 0:
            flags[0] = flags[1] = flags[2] = 0
        n, per_element, threads = float(count), 1 / max(count, 1), thread_count()
        # Runs are added in `real`, which is accurate only about a shift near the mean. The first round
        # tells if a shift was too far off, and gives the mean for a second.
        for attempt in range(2):
            reduce(steps.add_input, (masked, call.mask + 8 * BITS, x), call, table, real)
            far = cancelling = 0
            for channel in own_channels(call.channels):
                lanes = first(call.channels - channel) if count else 0
                shift = vector(load(table.values, channel, lanes), np.float64)
                s1, s2 = reduced(call, table, channel, threads)
                rest = s1 * per_element
                mean, variance = shift + rest, s2 * per_element - rest * rest
                far |= lanes & (rest * rest > _FARTHEST_SHIFT * variance)
                cancelling |= lanes & (mean * mean > _MOST_CANCELLATION * (variance + call.eps))
                store(table.values, channel, mean, ALL)
                if call.centre:
                    shift -= _get(call.centre, call, 0, channel)
                _put(call.local + 8, call, 0, channel, fma(n, shift, s1))
                _put(call.local + 8, call, 1, channel, fma(shift, fma(n, shift, s1 + s1), s2))
            if far:
                flags[attempt] = 1
            if cancelling:
                flags[2] = 1
            barrier()
            if not flags[attempt]:
                break
        if thread_index() == 0:
            pointer(call.local, np.float64)[0] = np.inf if flags[2] and not call.centre else n

    return kernel


@helper
def _statistics(call: Any, count: float, channel: int) -> tuple[Vec, Vec]:
    per_element = 1 / max(count, 1.0)
    mean = _get(call.total + 8, call, 0, channel) * per_element
    variance = _get(call.total + 8, call, 1, channel) * per_element - mean * mean
    if call.centre:
        mean += _get(call.centre, call, 0, channel)
    return mean, select(variance < 0.0, 0.0, select(variance < np.inf, variance, np.nan))


def normalize(
    stored: type, parameter: type, buffer: type, activation: str | None, residual: bool, masked: bool
) -> Body:
    real, streaming_elements = _real(stored), _streaming_elements(stored, 2 + residual)
    flags, curve = _fusion(activation, residual, masked)

    def kernel(record: Any) -> None:
        call = unpack(record, _FORWARD)
        table = sweep_table(call, real)
        running_mean, running_var = pointer(call.running_mean, buffer), pointer(call.running_var, buffer)
        count = pointer(call.total, np.float64)[0] if call.total else 0.0
        batches, momentum = pointer(call.batches, np.int64), call.momentum
        if momentum == CUMULATIVE:
            momentum = 1 / (batches[0] + 1) if call.batches else 0.0
        correction = count / (count - 1) if call.unbiased else 1.0
        for channel in own_channels(call.channels):
            remaining = call.channels - channel
            lanes = first(remaining)
            mean = variance = vector(0.0, np.float64)
            if call.running_mean:
                mean = vector(load(running_mean, channel, lanes), np.float64)
                variance = vector(load(running_var, channel, lanes), np.float64)
            if call.total:
                new_mean, new_variance = mean * (1 - momentum), variance * (1 - momentum)
                mean, variance = _statistics(call, count, channel)
                if call.running_mean and count > 1:
                    next_mean = rounded(fma(momentum, mean, new_mean), running_mean)
                    next_variance = rounded(fma(momentum * correction, variance, new_variance), running_var)
                    finite = lanes & (absolute(next_mean) < np.inf) & (absolute(next_variance) < np.inf)
                    store(running_mean, channel, next_mean, finite)
                    store(running_var, channel, next_variance, finite)
            invstd = 1.0 / sqrt(variance + call.eps)
            gain = invstd * load(pointer(call.weight, parameter), channel, lanes) if call.weight else invstd
            offset = (vector(mean, real) - mean) * gain
            if call.bias:
                offset += load(pointer(call.bias, parameter), channel, lanes)
            fill(table, MEAN, channel, remaining, mean)
            fill(table, GAIN, channel, remaining, gain)
            fill(table, OFFSET, channel, remaining, offset)
            if call.saved:
                _put(call.saved, call, 0, channel, mean)
                _put(call.saved, call, 1, channel, invstd)
                _put(call.saved, call, 2, channel, gain)
                _put(call.saved, call, 3, channel, offset)
        added = pointer(call.residual, stored)
        fusion = Fusion(*flags, curve, call.slope, call.mask + 8 * BITS, call.gates, added)
        streaming = call.outer * call.channels * call.inner >= streaming_elements
        x, y = pointer(call.x, stored), pointer(call.y, stored)
        sweep(steps.write_output, (fusion, x, y, streaming), call, table, real)
        if thread_index() == 0:
            if call.saved:
                pointer(call.saved, np.float64)[4 * call.channels] = count
            if call.total and call.batches:
                batches[0] += 1

    return kernel


@helper
def _restore(call: Any, table: Any, channel: int, with_offset: bool) -> None:
    remaining = call.channels - channel
    fill(table, MEAN, channel, remaining, _get(call.saved, call, 0, channel))
    fill(table, GAIN, channel, remaining, _get(call.saved, call, 2, channel))
    if with_offset:
        fill(table, OFFSET, channel, remaining, _get(call.saved, call, 3, channel))


def sum_gradient(stored: type, parameter: type, activation: str | None, residual: bool, masked: bool) -> Body:
    real, recomputes = _real(stored), _recomputes(activation, residual)
    flags, curve = _fusion(activation, residual, masked)

    def kernel(record: Any) -> None:
        call = unpack(record, _BACKWARD)
        table = open_table(call, 1, real)
        for channel in own_channels(call.channels):
            _restore(call, table, channel, recomputes)
        added = pointer(call.residual, stored)
        fusion = Fusion(*flags, curve, call.slope, call.mask + 8 * BITS, call.gates, added)
        state = fusion, pointer(call.x, stored), pointer(call.dy, stored)
        reduce(steps.add_gradient, state, call, table, real)
        threads = thread_count()
        for channel in own_channels(call.channels):
            lanes, mean = first(call.channels - channel), _get(call.saved, call, 0, channel)
            s1, s2 = reduced(call, table, channel, threads)
            s2 = fma(vector(mean, real) - mean, s1, s2)
            _put(call.local, call, 0, channel, s1)
            _put(call.local, call, 1, channel, s2)
            if call.dweight:
                store(
                    pointer(call.dweight, parameter), channel, s2 * _get(call.saved, call, 1, channel), lanes
                )
            if call.dbias:
                store(pointer(call.dbias, parameter), channel, s1, lanes)

    return kernel


def propagate(stored: type, activation: str | None, residual: bool, masked: bool) -> Body:
    real, streaming_elements = _real(stored), _streaming_elements(stored, 3 + residual)
    flags, curve = _fusion(activation, residual, masked)
    recomputes = _recomputes(activation, residual)
    # Without a residual, its gradient is asked for only to learn which gates are open.
    has_dresidual = residual if activation in CURVED else activation is not None or masked

    def kernel(record: Any) -> None:
        call = unpack(record, _BACKWARD)
        table = sweep_table(call, real)
        per_element = 1 / max(pointer(call.saved, np.float64)[4 * call.channels], 1.0)
        for channel in own_channels(call.channels):
            _restore(call, table, channel, recomputes)
            if call.total:
                mean, invstd = _get(call.saved, call, 0, channel), _get(call.saved, call, 1, channel)
                projection = _get(call.total, call, 1, channel) * -per_element * invstd * invstd
                average = fma(
                    projection, mean - vector(mean, real), _get(call.total, call, 0, channel) * per_element
                )
                gain = _get(call.saved, call, 2, channel)
                fill(table, PROJECTION, channel, call.channels - channel, projection * gain)
                fill(table, MEAN_GRADIENT, channel, call.channels - channel, (0.0 - average) * gain)
        added = pointer(call.residual, stored)
        state = (
            Fusion(*flags, curve, call.slope, call.mask + 8 * BITS, call.gates, added),
            # With fixed statistics x may not matter, and reading dy twice costs no memory traffic.
            pointer(call.x if call.total or recomputes else call.dy, stored),
            pointer(call.dy, stored),
            pointer(call.dx, stored),
            pointer(call.dresidual, stored),
            call.dx != 0,
            has_dresidual and call.dresidual != 0,
            call.total == 0,
            call.outer * call.channels * call.inner >= streaming_elements,
        )
        sweep(steps.write_gradient, state, call, table, real)

    return kernel
