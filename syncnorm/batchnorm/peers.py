"""Whom a synchronized call exchanges with, and under what name."""

from dataclasses import dataclass
from functools import cache

import torch

from syncnorm.comm import Exchange, Group, Message

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Route:
    """A kind of message. `route` makes each only once, so finding one compares no fields."""

    phase: str
    width: int
    device: torch.device


route = cache(Route)


class Peers:
    """One layer's exchanges in one group."""

    __slots__ = ("_group", "_label", "exchanges", "number", "on_cpu")

    def __init__(self, group: Group, label: str, number: int) -> None:
        self._group, self._label = group, label
        self.number = number  # of the layer's site
        self.exchanges: dict[tuple[str, int], Exchange] = {}
        self.on_cpu: dict[Route, Message] = {}  # these need no opening again

    def exchange(self, phase: str, width: int) -> Exchange:
        exchange = self.exchanges.get((phase, width))
        if exchange is None:
            exchange = self.exchanges[phase, width] = self._group.exchange(self._label, phase, width)
        return exchange

    def open(self, route: Route) -> Message:
        message = self.exchange(route.phase, route.width).open(route.device)
        if route.device == _CPU:
            self.on_cpu[route] = message
        return message
