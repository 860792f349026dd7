"""What a rank tells the others about itself, and when those reports prove that the job cannot go on."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist

from syncnorm import _compat
from syncnorm.comm import shutdown
from syncnorm.comm.errors import RUN_ALONE, UNEVEN_BATCHES, list_places, name_ranks
from syncnorm.comm.job import Job

_ADVICE = {
    "failed": "The cause is in that rank's output.",
    "finished": f"{UNEVEN_BATCHES} A rank that calls sys.exit has finished too.",
}


class Status(NamedTuple):
    """A report that is out of date proves nothing false: counts only grow, and a wait needs all members."""

    state: str = "running"  # or "waiting", "finished", "failed", or "lingering" after the main thread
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


@functools.lru_cache(1)
def _collectives(_progress: object) -> dict[str, list[tuple[int, str]]]:
    """The default process group's, from torch's flight recorder. Reading that is slow, hence the cache."""
    return _compat.default_group_collectives()


def observe(job: Job, finished: bool, idle: bool) -> Status:
    """This rank's report."""
    channels, collectives = job.channels.copy(), _collectives(_compat.collective_progress())
    progress = {key: channel.progress() for key, channel in channels.items()}
    counts = {key: count for key, (count, _) in progress.items()}
    counts |= {key: log[-1][0] for key, log in collectives.items() if log}
    if finished or shutdown.exit_code:
        return Status("failed" if shutdown.exit_code else "finished", counts)
    main, world = threading.main_thread(), dist.group.WORLD
    others = {thread.ident for thread in threading.enumerate() if not thread.daemon} - {main.ident}
    threaded = any(channel.thread in others for channel in channels.values())
    waiting = functools.partial(Status, "waiting", counts, on_main_thread=main.is_alive() and not threaded)
    for key, (number, stop) in progress.items():
        if stop:
            return waiting(f"waiting in {stop.place}", key, number, channels[key].members)
    for key, log in collectives.items() if world and world.size() == len(job.ranks) else ():
        for number, name in log:
            # A rank that computes has only started the collective. Waiting for NCCL looks like computing.
            if name and (idle or key == "nccl"):
                return waiting(f"waiting in torch.distributed's {name}", key, number, job.ranks, name)
    return Status() if main.is_alive() or threaded else Status("lingering", counts)


def judge(reports: Mapping[int, Status]) -> str | None:
    """Why the job can never go on, or None while it still may. Slowness alone is never a reason."""
    needed = {
        rank: {other for other in status.members if other in reports and status.needs(reports[other])}
        for rank, status in reports.items()
    }
    for state, advice in _ADVICE.items():
        gone = {r: {o for o in needed[r] if reports[r].state_of(reports[o]) == state} for r in needed}
        if places := list_places({rank: reports[rank].place for rank in gone if gone[rank]}):
            who = name_ranks(set().union(*gone.values()))
            return f"These ranks wait in vain, because {who} {state} without them:\n{places}\n{advice}"
    stuck = {rank: status.place for rank, status in reports.items()}
    while free := {rank for rank in stuck if needed[rank].isdisjoint(stuck)}:
        stuck = {rank: place for rank, place in stuck.items() if rank not in free}
    if not stuck:
        return None
    advice = f"{UNEVEN_BATCHES} Without that argument, join() cannot stand in for a rank. {RUN_ALONE}"
    if any("the backward of" in place for place in stuck.values()):
        advice = "The usual cause is that some ranks skipped a backward, as after a NaN loss. Skip it on all."
    return f"The ranks wait for each other in different places:\n{list_places(stuck)}\n{advice}"
