"""A layer's ratio and its place in its sequence of draws.

They live in one small int64 tensor that stays on the host and is not a buffer. Reading it never waits
for a device; casts, DDP and FSDP do not see it; and to `torch.compile` it is an input, so its values
can change without recompiling.
"""

import itertools
from fractions import Fraction
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from syncnorm.binary import replay
from syncnorm.tracing import in_backward

FORMAT = 1
WHOLE = 10**18  # a ratio of 1
# A ratio such as 2/3 or 0.1·3 reaches us a rounding error away from what was meant.
_SLACK = WHOLE // 10**15

# The first three are saved. PENDING counts training forwards, and turns negative at a recomputation.
RATIO, SEED, STEP, IDENTITY, PENDING = range(5)
_identities = itertools.count()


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
        return torch.tensor([ratio, seed, step, next(_identities), 0], device="cpu")


def save(state: Tensor) -> Tensor:
    return torch.tensor([FORMAT, *state.tolist()[:IDENTITY]], device="cpu")


def parse(saved: object) -> list[int]:
    """The ratio, seed and step in what `save` returned."""
    if not isinstance(saved, Tensor) or saved.dtype != torch.int64 or saved.dim() != 1:
        found = f"{saved.dtype} of shape {tuple(saved.shape)}" if isinstance(saved, Tensor) else type(saved)
        raise ValueError(
            f"a binary layer's _extra_state is an int64 vector, but got {found}; "
            "leave it out when casting or averaging checkpoints"
        )
    values = saved.tolist()
    if values and values[0] > FORMAT:
        raise ValueError(f"a binary layer's state has format {values[0]}, which needs a newer syncnorm")
    if len(values) != 4 or values[0] != FORMAT or min(values) < 0 or values[1] > WHOLE:
        raise ValueError(f"a binary layer's state is damaged: {values[:8]}")
    return values[1:]


def count_kept(ratio: int, filters: int) -> int:
    """⌊(1 − r)·F⌋, in whole numbers."""
    return (WHOLE - ratio + _SLACK) * filters // WHOLE


def next_draw(state: Tensor, filters: int, training: bool, site: int = 0) -> Draw:
    """What this forward draws. Only a training forward that is no recomputation moves the sequence on."""
    ratio, seed, step, identity, pending = state.tolist()
    kept = count_kept(ratio, filters)
    if not training:
        return replay.settle(Draw(kept, seed, -1), identity, site)
    values = state.numpy()
    if not in_backward():
        values[STEP], values[PENDING] = step + 1, max(pending, 0) + 1
        return replay.settle(Draw(kept, seed, step), identity, site)
    values[PENDING] = -abs(pending)
    # Without a log, the latest draw is the right one only if it has no rival.
    ambiguous = abs(pending) > 1 and 0 < kept < filters
    return replay.settle(Draw(kept, seed, max(step - 1, 0)), identity, site, needs_log=ambiguous)
