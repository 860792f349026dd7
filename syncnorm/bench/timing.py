"""Checks contenders, then times them in turns on all ranks at once."""

import gc
import math
import random
import resource
import statistics
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from syncnorm.bench.team import Team
from syncnorm.comm import JobError

Result = dict[str, Any]

# Shorter calls are timed in a loop of this length. A GPU idles at the start of each loop.
_SAMPLE_SECONDS = {"cpu": 0.002, "cuda": 0.01}
_PILOTS = 3
_MOST_SAMPLES = 100


@dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    error: Callable[[Any], float] | None = None  # of what `run` returned, against float64; may be collective
    tolerance: float = 0.0
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered outside the timed part
    facts: Mapping[str, Any] | None = None  # go into the result as they are


Builders = Mapping[str, Callable[[], Contender]]


class Sample(NamedTuple):
    seconds: float
    faults: float


def race(team: Team, builders: Builders, seconds: float, memory: bool) -> dict[str, Result]:
    """A result for every builder. One that is wrong or cannot run has a `problem`, and no time."""
    contenders, results = {}, {}
    for name, build in builders.items():
        contender, results[name] = _admit(team, build)
        if contender is not None:
            contenders[name] = contender
    gc.disable()
    try:
        samples = _take_samples(team, contenders, seconds)
    finally:
        gc.enable()
    peaks = {name: _peak_bytes(team, contender) for name, contender in contenders.items() if memory}
    everyone = team.gather((samples, peaks))
    for name in contenders:
        results[name] |= _summarize_ranks([taken[name] for taken, _ in everyone])
        if memory:
            results[name]["peak_bytes"] = max(peak[name] for _, peak in everyone)
    return results


def _admit(team: Team, build: Callable[[], Contender]) -> tuple[Contender | None, Result]:
    problem = None
    try:
        contender = build()
        with contender.context():
            outputs = contender.run()
    except JobError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:120]
        problem = f"cannot run: {type(error).__name__}: {cause}"
    if problem := next(filter(None, team.gather(problem)), None):
        return None, {"problem": problem}
    if contender.error is None:
        return contender, dict(contender.facts or {})
    with contender.context():
        errors = team.gather(contender.error(outputs))
    worst = max(math.inf if math.isnan(error) else error for error in errors)
    if worst > contender.tolerance:
        return None, {"problem": f"wrong: error {worst:.1e}, over {contender.tolerance:.0e}"}
    return contender, {"error": _rounded(worst, 2), **(contender.facts or {})}


def _take_samples(team: Team, contenders: dict[str, Contender], seconds: float) -> dict[str, list[Sample]]:
    calls = dict.fromkeys(contenders, 1)
    pilots = _take_turns(team, contenders, calls, dict.fromkeys(contenders, _PILOTS))
    # Every rank must plan the same calls, so they agree on the cost first.
    costs = team.gather({name: min(taken).seconds for name, taken in pilots.items()})
    counts = {}
    for name in contenders:
        cost = max(rank[name] for rank in costs)
        calls[name] = math.ceil(_SAMPLE_SECONDS[team.device.type] / cost)
        if calls[name] > 1:
            pilots[name] = []
        fewest = _PILOTS if cost > 0.2 else 5
        counts[name] = max(fewest, min(_MOST_SAMPLES, int(seconds / (calls[name] * cost)))) - len(
            pilots[name]
        )
    rest = _take_turns(team, contenders, calls, counts)
    return {name: pilots[name] + rest[name] for name in contenders}


def _take_turns(
    team: Team, contenders: dict[str, Contender], calls: dict[str, int], counts: dict[str, int]
) -> dict[str, list[Sample]]:
    """Spreads each contender's samples over the same stretch of time, and varies who follows whom."""
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    rounds = max(counts.values(), default=0)
    for turn in range(rounds):
        for name in random.Random(turn).sample(list(contenders), len(contenders)):  # alike on all ranks
            if len(samples[name]) * rounds <= turn * counts[name] and len(samples[name]) < counts[name]:
                samples[name].append(_sample(team, contenders[name], calls[name]))
    return samples


def _sample(team: Team, contender: Contender, calls: int) -> Sample:
    run = contender.run
    with contender.context():
        faults = _page_faults()
        team.barrier()
        start = team.now()
        for _ in range(calls):
            run()
        seconds = team.now() - start
    return Sample(seconds / calls, (_page_faults() - faults) / calls)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _summarize_ranks(ranks: list[list[Sample]]) -> Result:
    slowest_in_each_turn = [max(turn).seconds for turn in zip(*ranks, strict=True)]
    slowest_rank = max(map(_summarize, ranks), key=lambda one: one["seconds"])
    return slowest_rank | {"together": _rounded(statistics.median(slowest_in_each_turn), 4)}


def _summarize(samples: list[Sample]) -> Result:
    low, median, high = statistics.quantiles([sample.seconds for sample in samples], method="inclusive")
    return {
        "seconds": _rounded(median, 4),
        "spread": _rounded((high - low) / median, 2),
        "samples": len(samples),
        "faults": round(statistics.median(sample.faults for sample in samples)),
    }


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _peak_bytes(team: Team, contender: Contender) -> int:
    with contender.context():
        return allocations(team, contender.run)[0]


def allocations(team: Team, run: Callable[[], Any]) -> tuple[int, int]:
    """The most that a call takes from torch's allocator, and what it still holds while its result lives."""
    if team.gpu:
        torch.cuda.reset_peak_memory_stats(team.device)
        before, _result = torch.cuda.memory_allocated(team.device), run()
        peak, held = torch.cuda.max_memory_allocated(team.device), torch.cuda.memory_allocated(team.device)
        return peak - before, held - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _result = run()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    totals = list(accumulate((event.nbytes() for event in events), initial=0))
    return max(totals), totals[-1]
