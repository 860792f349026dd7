"""A layer's ratio and its place in its sequence of draws.

They live in one small int64 tensor that stays on the host and is not a buffer. Reading it never waits
for a device; casts, DDP and FSDP do not see it; and to `torch.compile` it is an input, so its values
can change without recompiling.
"""

import zlib
from fractions import Fraction
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from syncnorm import _compat, tracing

FORMAT = 1
WHOLE = 10**18  # a ratio of 1
# A ratio such as 2/3 or 0.1·3 reaches us a rounding error away from what was meant.
_SLACK = WHOLE // 10**15

# The first three are saved. The others describe the latest training forward, for checkpointing to repeat it.
RATIO, SEED, STEP, DRAWN_RATIO, WEIGHT_VERSION, AWAITED = range(6)
SAVED = 3
# AWAITED: of the checkpointed forwards still to be recomputed, none, all alike, or with rival draws.
_NONE, _ALIKE, _RIVALS, _REFUSED = range(4)


class Draw(NamedTuple):
    kept: int  # how many filters stay real
    seed: int
    step: int  # negative for evaluation, which has no noise


def encode_ratio(ratio: float) -> int:
    if isinstance(ratio, bool) or not isinstance(ratio, Real):
        raise TypeError(f"ratio must be a number between 0 and 1, not {type(ratio).__name__}")
    if not 0 <= ratio <= 1:
        hint = f"; for {ratio}% write {float(ratio) / 100:g}" if 1 < ratio <= 100 else ""
        raise ValueError(f"ratio is a fraction between 0 and 1, but got {ratio}{hint}")
    return round(Fraction(str(ratio)) * WHOLE)


def create(ratio: int, seed: int, step: int = 0) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([ratio, seed, step, ratio, 0, _NONE], device="cpu")


def save(state: Tensor) -> Tensor:
    return torch.tensor([FORMAT, *state.tolist()[:SAVED]], device="cpu")


def with_checksum(values: list[int]) -> list[int]:
    """Tells a broadcast state from uninitialized or averaged memory."""
    return [*values, zlib.crc32(repr(values).encode())]


def parse(saved: object, key: str = "_extra_state") -> list[int]:
    """The ratio, seed and step in what `save` returned."""
    values = saved.tolist() if isinstance(saved, Tensor) and saved.dim() == 1 else []
    whole = len(values) == 1 + SAVED and all(type(value) is int and value >= 0 for value in values)
    if whole and values[0] == FORMAT and values[1] <= WHOLE:
        return values[1:]
    raise ValueError(
        f"{key!r} is not a binary layer's state of format {FORMAT}: if the checkpoint was cast, summed or "
        f"averaged, copy that entry from one of the originals or delete it; otherwise it is damaged or needs "
        f"a newer syncnorm (it holds {values[:8] or type(saved).__name__})"
    )


def count_kept(ratio: int, filters: int) -> int:
    """⌊(1 − r)·F⌋, in whole numbers."""
    return (WHOLE - ratio + _SLACK) * filters // WHOLE


def next_draw(state: Tensor, weight: Tensor, training: bool) -> Draw:
    """What this forward draws. Only a training forward that is no recomputation moves the sequence on.

    Dropout repeats its draws through torch's generator, which checkpointing rewinds. Ours cannot use it,
    since ranks seed it differently, and torch does not say which forward a recomputation repeats.
    """
    ratio, seed, step, drawn_ratio, drawn_version, awaited = state.tolist()
    filters = len(weight)
    kept = count_kept(ratio, filters)
    if not training:
        return Draw(kept, seed, -1)
    values = state.numpy()
    if not tracing.in_backward():
        checkpointed = tracing.checkpoint_context() != tracing.NO_CHECKPOINT
        version = 0 if weight.is_inference() else _compat.version(weight)
        if version != drawn_version or awaited == _REFUSED:  # earlier forwards have had their step, or failed
            awaited = _NONE
        if awaited and (0 < kept < filters or ratio != drawn_ratio):
            awaited = _RIVALS
        values[STEP:] = step + 1, ratio, version, awaited or (_ALIKE if checkpointed else _NONE)
        return Draw(kept, seed, step)
    if awaited >= _RIVALS:
        values[AWAITED] = _REFUSED
        raise RuntimeError(
            "Activation checkpointing is recomputing a binary layer, and cannot tell which of its several "
            "forwards this repeats. Run one training forward for each backward, or keep the layer out of "
            "the checkpoint while its ratio is below 1."
        )
    if not _compat.backward_keeps_graph():
        values[AWAITED] = _NONE
    return Draw(count_kept(drawn_ratio, filters), seed, max(step - 1, 0))
