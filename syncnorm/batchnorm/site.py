"""A layer's identity in the job: its group, its name and its exchanges."""

import ctypes
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from syncnorm import comm, tracing
from syncnorm.batchnorm import naming, scope
from syncnorm.batchnorm.peers import Peers
from syncnorm.comm import resolve

_numbers = itertools.count()
_by_number: "weakref.WeakValueDictionary[int, Site]" = weakref.WeakValueDictionary()


class Site:
    def __init__(
        self, process_group: Any, origin: str, name: str | None = None, layer: nn.Module | None = None
    ) -> None:
        if not isinstance(process_group, LostGroup):
            comm.check_group(process_group)
        self.process_group = process_group
        self.origin = origin  # where it was made; with the name, this is what ranks compare
        self.name = name
        self.number = next(_numbers)
        # A tensor, so that one compiled graph serves every instance of a block.
        with torch.inference_mode(False), tracing.without_dispatch_modes():
            self.key = torch.tensor(self.number, device="cpu")
        # While `recompute_stats` runs, each call's saved state goes here and no buffer is updated.
        self.collected: list[Tensor] | None = None
        self.idle = False  # this rank has run out of batches, and adds nothing to the statistics
        self._layer = None if layer is None else weakref.ref(layer)
        self.met: dict[comm.Group, Peers] = {}
        _by_number[self.number] = self

    def renewed(self, process_group: Any, layer: nn.Module) -> "Site":
        """A site of the same name that no other rank has met yet."""
        return Site(process_group, self.origin, self.name, layer)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Site":
        return self  # communicators cannot be copied; the layer's copy renews its site

    def __reduce__(self) -> tuple[Any, ...]:
        portable = isinstance(self.process_group, str | int | None)
        return Site, (self.process_group if portable else LostGroup(), self.origin, self.name)

    @staticmethod
    def numbered(number: int) -> "Site":
        return _by_number[number]

    def peers(self, recomputing: bool) -> Peers | None:
        """The ranks that share this call's statistics, or None for this rank alone."""
        if (recomputing or scope.current.block is not None) and scope.is_local(self):
            return None
        if type(self.process_group) is LostGroup:
            raise RuntimeError(
                f"{self.label()} synchronized over a communicator or process group, which pickling "
                "cannot keep. Set its `process_group` again, or call syncnorm.convert(model, process_group)."
            )
        group = resolve(self.process_group)
        return None if group is None else self.met.get(group) or self.meet(group)

    def meet(self, group: comm.Group) -> Peers:
        if group not in self.met:
            self.met[group] = Peers(group, self.label(), self.number)
        return self.met[group]

    def label(self) -> str:
        layer = None if self._layer is None else self._layer()
        if self.name is None and layer is not None:
            naming.name_layer(layer)
        if self._layer is None:
            return self.origin
        return f"layer {self.name!r} ({self.origin})" if self.name else f"the layer {self.origin}"


class LostGroup:
    """Replaces a communicator in a pickle, so that a subgroup never becomes the whole job."""

    def __repr__(self) -> str:
        return "<a group lost in pickling>"


_functional_sites: dict[Any, Site] = {}


def functional_site(process_group: Any) -> Site:
    # Communicators go by their id: they are not hashable, and torch.compile can treat an id as a constant
    # that it checks before reusing a graph. The site keeps its communicator alive, so the id stays unique.
    by_value = process_group is None or type(process_group) in (str, int)
    return _shared_site(by_value, process_group if by_value else id(process_group))


@tracing.constant_when_compiled
def _shared_site(by_value: bool, key: Any) -> Site:
    if (by_value, key) not in _functional_sites:
        process_group = key if by_value else ctypes.cast(key, ctypes.py_object).value
        _functional_sites[by_value, key] = Site(process_group, "functional.batch_norm")
    return _functional_sites[by_value, key]
