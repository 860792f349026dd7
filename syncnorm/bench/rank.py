"""What every rank runs: the suites of one request, case by case."""

import functools
import gc
import os
import sys
import time
import warnings
from datetime import date

import torch

from syncnorm.bench import layers, memory, results, startup, steps, timing
from syncnorm.bench.cases import COMPILED, PASSES, SUITES, TORCH_COMPILED, Case, Scope, select
from syncnorm.bench.request import Request
from syncnorm.bench.team import Team

# A core's speed swings most on small inputs, and the worst case is the least of many such medians.
_SMALL_BYTES, _SMALL_SECONDS = 512 << 10, 0.2


def run(request: Request) -> int:
    """Returns this process's rank."""
    warnings.filterwarnings("ignore", module=r"torch|fairscale|brevitas")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that finds peak memory logs every start
    os.environ.setdefault("YOLO_OFFLINE", "true")  # or importing Ultralytics looks for a network
    team = Team(request.device)
    torch.manual_seed(team.rank)
    torch.backends.cudnn.benchmark = True
    about = team.describe() | {"full": request.full, "command": request.command, "date": str(date.today())}
    for suite in request.suites:
        started = time.monotonic()
        chosen = select(suite, Scope(team.gpu, request.full, team.size), request.only, request.without)
        rows = []
        for number, case in enumerate(chosen, 1):
            measured = _measure(team, request, suite, case)
            rows.append(results.Row(case, measured, torch.get_num_threads()))
            if team.rank == 0:
                print(f"{suite} {number}/{len(chosen)}  {rows[-1].progress()}", flush=True)
        data = results.Data(suite, about | {"seconds": round(time.monotonic() - started)}, rows)
        if team.rank == 0 and rows:
            data.save(request.path(suite, team.size))
    return team.rank


def _measure(team: Team, request: Request, suite: str, case: Case) -> dict[str, timing.Result]:
    if any(team.gather(time.time() > request.deadline)):
        return {name: {"problem": results.OUT_OF_TIME} for name in case.contenders}
    torch.set_num_threads(team.all_threads if case.all_threads else 1)
    if case.feature == "startup":
        waits = {name: team.gather(startup.measure(case, name, team.device)) for name in case.contenders}
        return {name: _longest(ranks) for name, ranks in waits.items()}
    if {COMPILED, TORCH_COMPILED} & set(case.contenders):
        torch.compiler.reset()  # past its limit of recompilations, torch would silently run eagerly
    # Freezing what survives keeps this collection, and the next, short.
    gc.collect()
    gc.freeze()
    team.touch_heap(32 * case.bytes)
    contender = (layers if case.feature in PASSES else memory if suite == "memory" else steps).contender
    builders = {name: functools.partial(contender, team, case, name) for name in case.contenders}
    seconds = SUITES[suite].seconds if request.full else min(SUITES[suite].seconds / 3, 4)
    if team.gpu:
        seconds = min(seconds, 1)
    elif request.full and case.bytes <= _SMALL_BYTES:
        seconds = max(seconds, _SMALL_SECONDS)
    return timing.race(team, builders, seconds, SUITES[suite].memory)


def _longest(ranks: list[timing.Result]) -> timing.Result:
    failed = [rank for rank in ranks if "problem" in rank]
    return failed[0] if failed else {cache: max(rank[cache] for rank in ranks) for cache in ranks[0]}


if __name__ == "__main__":
    run(Request.decode(sys.argv[1]))
