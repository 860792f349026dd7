"""A layer as a member of the job: its group, its path in the model, and its exchanges."""

import itertools
import weakref
import zlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from syncnorm import _compat, comm
from syncnorm.batchnorm.scope import Span
from syncnorm.migration import LOST_GROUP

_DEEPEST = 12  # parts of a path that ranks compare
_MOST_EXCHANGES = 256

_numbers = itertools.count()
numbered: "weakref.WeakValueDictionary[int, Member]" = weakref.WeakValueDictionary()


class Exchanges:
    """One layer's exchanges in one group. Ranks compare `name`, and errors show `label`."""

    def __init__(self, group: comm.Group, name: str, label: str) -> None:
        self.group, self._name, self._label = group, name, label
        self.made: dict[tuple[str, int], comm.Exchange] = {}

    def get(self, phase: str, width: int) -> comm.Exchange:
        if (phase, width) not in self.made:
            if len(self.made) >= _MOST_EXCHANGES:  # every rank gets here in the same call
                self.made.clear()
            self.made[phase, width] = self.group.exchange(self._name, phase, width, self._label)
        return self.made[phase, width]


class Member:
    def __init__(self, process_group: Any, path: str = "", kind: str = "an unnamed layer") -> None:
        self.lost = isinstance(process_group, str) and process_group == LOST_GROUP
        if not self.lost:
            comm.check_group(process_group)
        self.process_group, self.path, self._kind = process_group, path, kind
        self.number = next(_numbers)
        self.key = DynamicInt(self.number)  # so that one compiled graph serves every instance of a block
        # While `recompute_stats` runs, each call's saved state goes here and no buffer is updated.
        self.collected: list[Tensor] | None = None
        self.idle = False  # this rank has run out of batches, and adds nothing to the statistics
        self.local_spans: list[Span] = []
        self.met: dict[comm.Group, Exchanges] = {}
        numbered[self.number] = self

    def name(self) -> str:
        return self.path or self._kind

    def label(self) -> str:
        return f"layer {self.path!r}" if self.path else self._kind

    def note_path(self, prefix: str) -> None:
        """Keeps the first path that it hears of, since one rank alone may wrap the model later."""
        if not self.path and not self.met:
            self.path = ".".join([part for part in prefix.split(".") if part not in _compat.WRAPPED_CHILDREN])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Member":
        return Member(self.process_group, self.path)  # which shares the communicator

    def __reduce__(self) -> tuple[Any, ...]:
        portable = isinstance(self.process_group, str | int | None)
        return unpickle_member, (self.process_group if portable else LOST_GROUP, self.path)

    def meet(self, group: comm.Group, device: torch.device) -> Exchanges:
        """The layer's first exchange in a group, which compares the ranks' paths.

        After it, the order of first use tells layers apart. If the paths differ, ranks go on under their
        own, so that the next exchange fails and names them.
        """
        label = self.label()
        parts = self.path.split(".") if self.path else []
        # One rank may know more of a path than another, so each ending is compared among those that have it.
        endings = [".".join(parts[-depth:]) for depth in range(1, min(len(parts), _DEEPEST) + 1)]
        hashes = [zlib.crc32(ending.encode(errors="replace")) % 2**18 for ending in endings]
        terms = [[1, value, value**2] for value in hashes] + [[0, 0, 0]] * (_DEEPEST - len(hashes))
        mine = torch.tensor(terms, dtype=torch.float64, device="cpu")
        exchange = group.exchange(self._kind, "first forward", mine.numel(), label)
        totals = exchange.sum(mine.to(device)).cpu()[: len(hashes)]
        agreed = torch.equal(totals, totals[:, :1] * mine[: len(hashes)])
        self.met[group] = Exchanges(group, self._kind if agreed else label, label)
        return self.met[group]


def unpickle_member(process_group: str | int | None, path: str) -> Member:
    """Only pickles call this."""
    return Member(process_group, path)


unpickle_member.__module__ = "syncnorm"

_functional_members: dict[Any, Member] = {}


def functional_member(process_group: Any) -> Member:
    """The member that all calls of `functional.batch_norm` on this group share."""
    # mpi4py's communicators are not hashable, and it reuses the handles of freed ones.
    key = type(process_group), getattr(process_group, "handle", process_group)
    if not isinstance(key[1], Hashable) or key not in _functional_members:
        _functional_members[key] = Member(process_group, kind="functional.batch_norm")  # which checks it
    member = _functional_members[key]
    member.process_group = process_group
    return member
