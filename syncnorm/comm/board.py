"""Where the ranks' watchdogs leave their reports: a store, apart from the channels that may be stuck."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from syncnorm.comm.status import GONE, Status

_POLL = 0.25
_LAST_WORDS = 2.0  # seconds that closing waits for a store that does not answer


class Board:
    """The first rank reads every report. The others read only who has gone, so traffic grows linearly.

    A thread of its own talks to the store, so a dead network cannot stop the watchdog's clock.
    """

    def __init__(self, connect: Callable[[], dist.Store], rank: int, ranks: Sequence[int]) -> None:
        self.reports: dict[int, Status] = {}
        self.lost = False
        self._connect, self._rank, self._ranks = connect, rank, ranks
        self._store: Any = None
        self._status = self._sent = Status()
        self._last: Status | None = None
        self._closed = threading.Event()
        self._courier = threading.Thread(target=self._run, name="syncnorm board", daemon=True)
        self._courier.start()

    def post(self, status: Status) -> None:
        self._status = status

    def close(self, last: Status | None = None) -> None:
        self._last = last
        self._closed.set()
        if threading.current_thread() is not self._courier:
            self._courier.join(_LAST_WORDS)

    def _run(self) -> None:
        try:
            while not self._closed.wait(_POLL):
                self._send(self._status)
                self._fetch()
            self._send(self._last or self._sent)
        except dist.DistError:
            self.lost = True
        self._store = None
        del self._connect

    def _open(self) -> Any:
        if self._store is None:
            self._store = self._connect()
            # Reading a missing key blocks. Appending nothing makes it, and keeps what is there.
            for key in ("gone", *(map(str, self._ranks) if self._rank == self._ranks[0] else ())):
                self._store.append(key, "")
        return self._store

    def _send(self, status: Status) -> None:
        if status != self._sent:
            self._open().set(str(self._rank), status.encode())
            if status.state in GONE:
                self._open().append("gone", f"{self._rank} {status.encode()}\n")
            self._sent = status

    def _fetch(self) -> None:
        if self._rank == self._ranks[0]:
            texts = dict(zip(self._ranks, self._open().multi_get(list(map(str, self._ranks))), strict=True))
        elif self._sent.state not in ("running", *GONE):
            lines = (line.partition(b" ") for line in self._open().get("gone").splitlines())
            texts = {int(rank): text for rank, _, text in lines}
        else:
            return
        self.reports = {rank: Status.decode(text) for rank, text in texts.items() if text}
