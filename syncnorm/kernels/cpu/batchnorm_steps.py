"""What the batch norm kernels do to one vector of activations."""

from typing import Any, NamedTuple

import numpy as np

from syncnorm.kernels.cpu.runtime import helper
from syncnorm.kernels.cpu.simd import ALL, LANES, Vec, fma, select
from syncnorm.kernels.cpu.simd_memory import Pointer, load, load_bits, pointer, store, stream

# The table's rows. While the input is summed, MEAN holds the shift.
MEAN, GAIN, OFFSET, MEAN_GRADIENT, PROJECTION = range(5)
_CAP = 6.0  # ReLU6's


class Fusion(NamedTuple):
    """The flags are constants in each compiled kernel, so the branches on them vanish."""

    gated: bool
    leaky: bool
    capped: bool
    curved: bool
    residual: bool
    masked: bool
    curve: Any  # a type and no flag, so that a kernel compiles only the curve that it uses
    slope: float
    mask: int
    gates: int
    added: Pointer  # the residual


@helper
def _kept(masked: bool, mask: int, at: int, lanes: int) -> int:
    return lanes & load_bits(mask, at) if masked else lanes


@helper
def _closed(fusion: Fusion, s: Vec) -> int:
    return (s <= 0.0) | (s >= _CAP) if fusion.capped else s <= 0.0


@helper
def _damp(fusion: Fusion, closed: int, values: Vec) -> Vec:
    return select(closed, values * fusion.slope, values) if fusion.leaky else select(closed, 0.0, values)


@helper
def _write(target: Pointer, at: int, values: Vec, lanes: int, streaming: bool) -> None:
    if streaming and lanes == ALL:
        stream(target, at, values)
    else:
        store(target, at, values, lanes)


@helper
def _before_activation(fusion: Fusion, at: int, lanes: int, dy: Vec, centred: Vec, row: Any) -> Vec:
    """The gradient of s."""
    s = fma(centred, row[GAIN], row[OFFSET])
    if fusion.gated:
        return _damp(fusion, load_bits(fusion.gates, at) if fusion.residual else _closed(fusion, s), dy)
    if fusion.curved and fusion.residual:
        s += load(fusion.added, at, lanes)
    return fusion.curve(s, dy)[1]


@helper
def add_input(state: Any, at: int, lanes: int, row: Any, s1: Vec, s2: Vec) -> tuple[Vec, Vec]:
    masked, mask, x = state
    shifted = select(_kept(masked, mask, at, lanes), load(x, at, lanes) - row[MEAN], 0.0)
    return s1 + shifted, fma(shifted, shifted, s2)


@helper
def write_output(state: Any, at: int, lanes: int, row: Any) -> None:
    fusion, x, y, streaming = state
    result = fma(load(x, at, lanes) - row[MEAN], row[GAIN], row[OFFSET])
    if fusion.residual:
        result += load(fusion.added, at, lanes)
    if fusion.gated:
        if fusion.residual and fusion.gates:
            pointer(fusion.gates, np.uint16)[at // LANES] = _closed(fusion, result)
        result = _damp(fusion, result <= 0.0, result)
        if fusion.capped:
            result = select(result > _CAP, _CAP, result)
    result, _ = fusion.curve(result, result)
    _write(y, at, select(_kept(fusion.masked, fusion.mask, at, ALL), result, 0.0), lanes, streaming)


@helper
def add_gradient(state: Any, at: int, lanes: int, row: Any, s1: Vec, s2: Vec) -> tuple[Vec, Vec]:
    fusion, x, dy = state
    kept = _kept(fusion.masked, fusion.mask, at, lanes)
    centred = select(kept, load(x, at, lanes) - row[MEAN], 0.0)
    gradient = select(kept, _before_activation(fusion, at, lanes, load(dy, at, lanes), centred, row), 0.0)
    return s1 + gradient, fma(gradient, centred, s2)


@helper
def write_gradient(state: Any, at: int, lanes: int, row: Any) -> None:
    fusion, x, dy, dx, dresidual, wants_dx, wants_dresidual, frozen, streaming = state
    kept = _kept(fusion.masked, fusion.mask, at, ALL)
    centred = load(x, at, lanes) - row[MEAN]
    gradient = _before_activation(fusion, at, lanes, load(dy, at, lanes), centred, row)
    if wants_dresidual:
        _write(dresidual, at, select(kept, gradient, 0.0), lanes, streaming)
    if wants_dx:
        result = gradient * row[GAIN]
        if not frozen:
            result = fma(centred, row[PROJECTION], fma(gradient, row[GAIN], row[MEAN_GRADIENT]))
        _write(dx, at, select(kept, result, 0.0), lanes, streaming)
