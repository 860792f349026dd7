"""Times contenders in turns, on all ranks at once."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import syncnorm

# Shorter calls are timed in a loop of this length. A GPU idles at the start of each loop.
_LOOP_SECONDS = {"cpu": 0.002, "cuda": 0.01}
_PILOTS, _FEWEST_SAMPLES, _MOST_SAMPLES = 3, 5, 100


class Contender(NamedTuple):
    run: Callable[[], Any]  # what is timed
    figures: Callable[[], dict[str, float]] = dict  # any others. The largest on any rank counts.


class Team:
    """The ranks that measure together."""

    def __init__(self, device: str) -> None:
        world = syncnorm.init(device, "torch" if device == "cuda" else "auto", timeout=600)
        self.rank, self.size, self.device = world.rank, world.size, world.device
        self.transport = "torch" if device == "cuda" else world.transport or "mpi"
        self._mpi = import_module("mpi4py.MPI").COMM_WORLD if world.transport == "mpi" else None

    def gather(self, value: Any) -> list[Any]:
        """Also the barrier. MPI releases the ranks within microseconds of each other, and Gloo does not."""
        if self._mpi:
            return self._mpi.allgather(value)
        dist.all_gather_object(values := [value] * self.size, value)
        return values

    def context(self, name: str) -> AbstractContextManager[Any]:
        """Has syncnorm's layers exchange on the contender's transport, even in a world of one."""
        if name == "syncnorm, local()":
            return syncnorm.local()
        transport = "mpi" if name == "syncnorm, MPI" else self.transport
        needed = "syncnorm" in name and (self.size == 1 or transport != self.transport)
        return syncnorm.comm.force(transport) if needed else nullcontext()

    def time(self, name: str, run: Callable[[], Any], calls: int) -> float:
        """The slowest rank's seconds for one call."""
        with self.context(name):
            self.gather(None)
            start = now(self.device)
            for _ in range(calls):
                run()
            return max(self.gather(now(self.device) - start)) / calls


def now(device: torch.device) -> float:
    """The host's clock, once the device has finished."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def race(team: Team, names: Iterable[str], build: Callable[[str], Contender], seconds: float) -> dict:
    """Each contender's figures, from about `seconds` of samples, or the `problem` that stopped it."""
    results: dict[str, dict[str, Any]] = {}
    loops = {}
    for name in names:
        try:
            with team.context(name):
                (run, figures), problem = build(name), None
                run()
        except Exception as error:
            problem = f"{type(error).__name__}: {error}".splitlines()[0][:140]
        if problem := next(filter(None, team.gather(problem)), None):
            results[name] = {"problem": problem}
            continue
        with team.context(name):
            found = team.gather(figures())
        results[name] = {key: max(rank[key] for rank in found) for key in found[0]}
        if seconds:
            warm = min(team.time(name, run, 1) for _ in range(_PILOTS))
            loops[name] = run, math.ceil(_LOOP_SECONDS[team.device.type] / warm)
    samples: dict[str, list[float]] = {name: [] for name in loops}
    spent, turn = 0.0, 0
    while turn < _FEWEST_SAMPLES or (spent < seconds * len(loops) and turn < _MOST_SAMPLES):
        turn += 1
        for name in random.Random(turn).sample(list(loops), len(loops)):  # alike on all ranks
            samples[name].append(team.time(name, *loops[name]))
            spent += samples[name][-1] * loops[name][1]
    for name, taken in samples.items():
        low, median, high = statistics.quantiles(taken, method="inclusive")
        results[name].update(seconds=round(median, 9), spread=round((high - low) / median, 3), samples=turn)
    return results
