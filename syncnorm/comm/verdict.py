"""What a rank tells the others about itself, and when those reports prove that the job cannot go on."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from syncnorm.comm.errors import RUN_ALONE, UNEVEN_BATCHES, list_places, name_ranks

_ADVICE = {
    "failed": "The cause is in that rank's output.",
    "finished": f"{UNEVEN_BATCHES} A rank that calls sys.exit has finished too.",
}


class Status(NamedTuple):
    """A report that is out of date proves nothing false: counts only grow, and a wait needs all members."""

    state: str = (
        "running"  # or "waiting", "finished", "failed", or "lingering" once the main thread has ended
    )
    counts: Mapping[str, int] = {}  # the collectives reached on each channel
    # The rest describe a wait.
    place: str = ""
    channel: str = ""
    number: int = 0
    members: Sequence[int] = ()
    operation: str = ""  # for the script's own collectives, which carry no header
    on_main_thread: bool = True

    def needs(self, other: "Status") -> bool:
        """Whether this wait cannot end until `other`, a member, has moved on."""
        if (other.channel, other.number) == (self.channel, self.number):
            return other.operation != self.operation
        return other.counts.get(self.channel, 0) < self.number

    def state_of(self, other: "Status") -> str:
        """A rank whose main thread has ended may still serve a wait in another thread."""
        return "finished" if other.state == "lingering" and self.on_main_thread else other.state


def judge(reports: Mapping[int, Status]) -> str | None:
    """Why the job can never go on, or None while it still may. Slowness alone is never a reason."""
    needed = {
        rank: {other for other in status.members if other in reports and status.needs(reports[other])}
        for rank, status in reports.items()
    }
    for state, advice in _ADVICE.items():
        gone = {r: {o for o in needed[r] if reports[r].state_of(reports[o]) == state} for r in needed}
        if waiting := {rank for rank in gone if gone[rank]}:
            who, places = name_ranks(set().union(*gone.values())), _list(reports, waiting)
            return f"These ranks wait in vain, because {who} {state} without them:\n{places}\n{advice}"
    stuck = set(reports)
    while free := {rank for rank in stuck if not needed[rank] & stuck}:
        stuck -= free
    if not stuck:
        return None
    return (
        f"The ranks wait for each other in different places:\n{_list(reports, stuck)}\n"
        f"{UNEVEN_BATCHES} Without that argument, join() cannot stand in for a rank. {RUN_ALONE}"
    )


def _list(reports: Mapping[int, Status], ranks: set[int]) -> str:
    return list_places({rank: reports[rank].place for rank in ranks})
