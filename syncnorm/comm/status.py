"""What a rank tells the others about itself, and when those reports prove that the job cannot go on."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

from syncnorm.comm.errors import RUN_ALONE, UNEVEN_BATCHES, explain_divergence, list_places, name_ranks

# "exchange": in one of ours. "ddp": in the broadcast that starts DDP's forward. "collective": in a barrier
# or the like over all ranks. "joined": out of batches inside DDP's join().
State = Literal["running", "exchange", "ddp", "collective", "joined", "finished", "failed", "diverged"]
GONE = ("finished", "failed")

RUNNING = "running its own code"
SETTLED = 3.0  # seconds in one place, before a report counts as evidence

_ADVICE = {
    "failed": "The cause is in that rank's output.",
    "finished": UNEVEN_BATCHES,
    "joined": (
        "DDP's join() cannot stand in for a rank in synchronized layers. Pass throw_on_early_termination="
        "True and catch the error on all ranks, or give every rank the same number of batches."
    ),
}


@dataclass(frozen=True)
class Status:
    state: State = "running"
    place: str = RUNNING
    counts: dict[str, int] = field(default_factory=dict)  # exchanges reached, for each channel
    channel: str = ""  # that of the exchange, in the states "exchange" and "diverged"
    members: list[int] = field(default_factory=list)  # that channel's
    waited: float = 0.0

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, data: bytes) -> "Status":
        return cls(**json.loads(data))

    def is_ahead_of(self, other: "Status") -> bool:
        """Whether `other` has yet to reach the exchange that this rank waits in."""
        return other.counts.get(self.channel, 0) < self.counts[self.channel]


def judge(reports: Mapping[int, Status], ranks: Collection[int]) -> str | None:
    """Why the job can never go on, or None while it still may. Slowness alone is never a reason."""
    settled = {
        rank: status
        for rank, status in reports.items()
        if status.state in (*GONE, "diverged") or (status.state != "running" and status.waited >= SETTLED)
    }
    return _diverged(settled) or _abandoned(settled) or _deadlocked(settled, ranks)


def _places(reports: Mapping[int, Status]) -> dict[int, str]:
    return {rank: status.place for rank, status in reports.items()}


def _diverged(reports: Mapping[int, Status]) -> str | None:
    diverged = {rank: status for rank, status in reports.items() if status.state == "diverged"}
    for status in diverged.values():
        if all(member in diverged for member in status.members):
            return explain_divergence(_places(diverged))
    return None


def _abandoned(reports: Mapping[int, Status]) -> str | None:
    for state, advice in _ADVICE.items():
        gone = {rank: status for rank, status in reports.items() if status.state == state}
        waiting = {
            rank: status
            for rank, status in reports.items()
            if any(_needs(status, other, gone[other]) for other in gone)
        }
        if waiting:
            return (
                f"These ranks wait in vain, because {name_ranks(gone)} {state} without them:\n"
                f"{list_places(_places(waiting))}\n{advice}"
            )
    return None


def _needs(status: Status, rank: int, other: Status) -> bool:
    if status.state == "exchange":
        return rank in status.members and status.is_ahead_of(other)
    return status.state in ("ddp", "collective") and other.state in GONE


def _deadlocked(reports: Mapping[int, Status], ranks: Collection[int]) -> str | None:
    if len(reports) < len(ranks):
        return None
    exchanging = [status for status in reports.values() if status.state == "exchange"]
    # An exchange that all its members have reached will end by itself, however slow the network is.
    if not all(any(status.is_ahead_of(reports[rank]) for rank in status.members) for status in exchanging):
        return None
    if not exchanging and not {"ddp", "collective"} <= {status.state for status in reports.values()}:
        return None
    return (
        f"The ranks wait for each other in different places:\n{list_places(_places(reports))}\n"
        f"{UNEVEN_BATCHES} {RUN_ALONE}"
    )
