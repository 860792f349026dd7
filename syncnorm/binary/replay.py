"""Makes a forward that activation checkpointing recomputes draw what it drew the first time.

Dropout gets this from torch's generator, which checkpointing rewinds. Our draws cannot use it, since
ranks seed it differently. Instead each draw is logged on the checkpointed regions around it, and a
recomputation reads its region's log back in order.
"""

import itertools
from collections import Counter, defaultdict
from typing import Generic, TypeVar

from syncnorm import checkpointing
from syncnorm.tracing import constant_when_compiled

Draw = TypeVar("Draw")

_sites = itertools.count(1)


class _Log(Generic[Draw]):
    """The draws made inside one region."""

    def __init__(self) -> None:
        self.by_layer: defaultdict[int, list[Draw]] = defaultdict(list)
        self.by_site: dict[tuple[int, int], Draw] = {}
        self.run: object = None
        self.replayed: Counter[int] = Counter()

    def add(self, draw: Draw, layer: int, site: int) -> None:
        self.by_layer[layer].append(draw)
        self.by_site[layer, site] = draw

    def replay(self, position: checkpointing.Position, layer: int, site: int) -> Draw | None:
        if position.is_compiled():
            return self.by_site.get((layer, site))
        if self.run != position.run:
            self.run, self.replayed = position.run, Counter()
        draws, index = self.by_layer[layer], self.replayed[layer]
        self.replayed[layer] += 1
        return draws[index] if index < len(draws) else None


@constant_when_compiled
def new_site() -> int:
    """Numbers a call in a compiled graph, which also keeps two calls of one layer from being merged."""
    return next(_sites)


def settle(draw: Draw, layer: int, site: int, needs_log: bool = False) -> Draw:
    """The first forward's draw if this is a recomputation, else `draw`. Logs it for later ones."""
    position = checkpointing.locate()
    log = position.recall("draws")
    if log and (logged := log.replay(position, layer, site)):
        draw = logged
    elif needs_log:
        raise RuntimeError(
            "a binary layer is being recomputed in backward, and cannot tell which of its several forwards "
            "this repeats. Use torch.utils.checkpoint without compiled autograd, or one forward per backward"
        )
    for notes in position.recording:
        if "draws" not in notes:
            notes["draws"] = _Log()
        notes["draws"].add(draw, layer, site)
    return draw
