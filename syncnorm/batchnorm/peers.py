"""Whom a synchronized call exchanges with, and under what name."""

import torch

from syncnorm.comm import Exchange, Group, Message

Route = tuple[str, int, torch.device]  # a phase, its number of doubles, and where the kernels run

_CPU = torch.device("cpu")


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
        phase, width, device = route
        message = self.exchange(phase, width).open(device)
        if device == _CPU:
            self.on_cpu[route] = message
        return message
