"""What every rank runs: the suites of one request, case by case."""

import ctypes
import functools
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
import warnings
from datetime import date
from importlib.metadata import distributions
from pathlib import Path

import torch

from syncnorm.bench import layers, report, steps
from syncnorm.bench.request import LAYER_SUITES, SUITES, Case, Request
from syncnorm.bench.timing import Team, race

# Loose enough for any honest way of rounding. Statistics that are not shared miss by far more.
TOLERANCES = {"float32": 1e-3, "bfloat16": 2e-2}
_PACKAGES = r"syncnorm|torch|numba|mpi4py|mpich|cupy.*|fairscale|inplace.abn|onednn.*"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def run(request: Request) -> int:
    """Returns this process's rank."""
    warnings.filterwarnings("ignore", module=r"torch|fairscale")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that finds peak memory logs every start
    os.environ.setdefault("YOLO_OFFLINE", "true")  # or importing Ultralytics looks for a network
    # Freed memory stays in glibc's heap, so that no contender's outputs are page-faulted in anew.
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
    team = Team(request.device)
    torch.set_num_threads(1)
    torch.ones(2**30 if request.full else 0, dtype=torch.uint8)  # grows the heap ahead of time
    torch.manual_seed(team.rank)
    torch.backends.cudnn.benchmark = True
    about = _describe(team) | {"command": request.command}
    for suite in request.suites:
        rows = []
        for case, names in request.cases(suite, team.size).items():
            rows.append(case._asdict() | {"results": measure(team, request, suite, case, names)})
            if team.rank == 0:
                print(report.progress(rows[-1]), flush=True)
        if team.rank == 0 and rows:
            report.save(request.path(suite, team.size), about, rows)
    return team.rank


def measure(team: Team, request: Request, suite: str, case: Case, names: list[str]) -> dict[str, dict]:
    names = [name for name in names if name not in request.without]
    if any(team.gather(time.time() > request.deadline)):
        return {name: {"problem": report.OUT_OF_TIME} for name in names}
    seconds = SUITES[suite]["seconds"]
    if request.device == "cuda" or not request.full:
        seconds = min(seconds, 0.5)
    if suite == "compiled":
        torch.compiler.reset()  # past its limit of recompilations, torch would silently run eagerly
    build = functools.partial((layers if suite in LAYER_SUITES else steps).contender, team, case)
    results = race(team, names, build, seconds)
    for result in results.values():
        if result.get("error", 0) > TOLERANCES[case.dtype]:
            result["problem"] = f"its mean error is over {TOLERANCES[case.dtype]}"
    return results


def _describe(team: Team) -> dict:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    host = f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} cores"
    versions = {each.name.lower(): each.version for each in distributions() if each.name}
    git = ["git", "-C", str(report.PACKAGE), "log", "-1", "--format=%h", "."]  # empty outside our checkout
    commit = shutil.which("git") and subprocess.run(git, capture_output=True, text=True).stdout.strip()
    return {
        "commit": os.environ.get("SYNCNORM_COMMIT") or commit or "unknown",
        "cuda_path": report.cuda_path_digest() if team.device.type == "cuda" else None,
        "date": str(date.today()),
        "hardware": torch.cuda.get_device_name() if team.device.type == "cuda" else host,
        "host": host,
        "ranks": team.size,
        "transport": team.transport,
        "versions": {name: versions[name] for name in sorted(versions) if re.fullmatch(_PACKAGES, name)},
    }


if __name__ == "__main__":
    run(Request(**json.loads(sys.argv[1])))
