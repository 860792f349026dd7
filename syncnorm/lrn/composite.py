"""Both directions in torch's own operators, for exporters, torch.func and higher derivatives."""

from torch import Tensor
from torch.nn import functional as F

from syncnorm.lrn.checks import Settings, real_dtype


def forward(x: Tensor, settings: Settings) -> Tensor:
    wide = x.to(real_dtype(x.dtype))
    return (wide * _base(wide, settings).pow(-settings.beta)).to(x.dtype)


def backward(dy: Tensor, x: Tensor, settings: Settings) -> Tensor:
    wide = x.to(real_dtype(x.dtype))
    base = _base(wide, settings)
    direct = dy * base.pow(-settings.beta)
    shared = _window_sum(direct * wide / base, settings.axes(x), settings.after, settings.before)
    return (direct - 2 * settings.beta * settings.scale(x) * wide * shared).to(x.dtype)


def _base(x: Tensor, settings: Settings) -> Tensor:
    squares = _window_sum(x * x, settings.axes(x), settings.before, settings.after)
    return squares * settings.scale(x) + settings.k


def _window_sum(values: Tensor, axes: list[int], before: int, after: int) -> Tensor:
    for axis in axes:
        length = values.shape[axis]
        # A length that is being recorded may be another when the graph runs.
        reach = max(length - 1, 0) if isinstance(length, int) else max(before, after)
        back, on = min(before, reach), min(after, reach)
        padded = F.pad(values, [0, 0] * (values.dim() - 1 - axis) + [back, on])
        values = _sliding_sum(padded, axis, back + 1 + on)
    return values


def _sliding_sum(values: Tensor, axis: int, size: int) -> Tensor:
    """Each run of `size` along `axis`, from runs of half the size, so a graph grows as log(size)."""
    if size == 1:
        return values
    half = size // 2
    whole = (slice(None),) * axis
    if size % 2:
        return (
            _sliding_sum(values[(*whole, slice(-1))], axis, size - 1)
            + values[(*whole, slice(size - 1, None))]
        )
    halves = _sliding_sum(values, axis, half)
    return halves[(*whole, slice(-half))] + halves[(*whole, slice(half, None))]
