"""`syncnorm bench` and `bench-report`: checks the request, starts ranks if need be, and writes the page."""

import json
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from enum import StrEnum
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
from typer import BadParameter, Option

from syncnorm.bench import report
from syncnorm.bench.request import SUITES, Request
from syncnorm.cli import machine
from syncnorm.cli.process import python_module
from syncnorm.comm.environment import detect_launch
from syncnorm.comm.placement import usable_cores

Device = StrEnum("Device", ["cpu", "cuda"])


def bench(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(SUITES)}.")] = None,
    full: Annotated[bool, Option("--full/--quick", help="Every case, or a few in about a minute.")] = False,
    device: Annotated[Device | None, Option(help="Default: a GPU, if any.")] = None,
    ranks: Annotated[int | None, Option("--ranks", "-n", min=1, help="Default: 2 CPU ranks, 1 GPU.")] = None,
    scaling_ranks: Annotated[str | None, Option(metavar="1,2,4", help="Default: up to every GPU.")] = None,
    shape: Annotated[list[str] | None, Option(metavar="8x64x56x56", help="Time this input instead.")] = None,
    only: Annotated[list[str] | None, Option(metavar="REGEX", help="Keep matching cases.")] = None,
    without: Annotated[list[str] | None, Option(metavar="NAME", help="Leave a contender out.")] = None,
    out: Annotated[Path | None, Option(help="For the results. Default: under runs/bench.")] = None,
    time_limit: Annotated[float, Option(min=0, help="Start no case after this many seconds.")] = math.inf,
    list_cases: Annotated[bool, Option("--list", help="Print the cases, and run nothing.")] = False,
) -> None:
    """Time the layers beside their peers. Starts its own ranks, unless a launcher has."""
    launch, gpus, cores = detect_launch(), machine.count_gpus(), len(usable_cores())
    kind = str(device or ("cuda" if gpus else "cpu"))
    if kind == "cuda" and not gpus and not list_cases:
        raise BadParameter("this machine has no GPU", param_hint="--device")
    if launch.is_job and (ranks or scaling_ranks):
        raise BadParameter(f"the launcher has already started {launch.size} ranks", param_hint="--ranks")
    ranks = launch.size if launch.is_job else ranks or (1 if kind == "cuda" else 2)
    sizes = [2**power for power in range((gpus if kind == "cuda" else min(cores, 8)).bit_length())]
    if scaling_ranks is not None:
        sizes = sorted(set(map(int, _numbers(scaling_ranks, "counts such as 1,2,4", range(1, 100)))))
    usual = ["layers"] if shape else list(SUITES) if full else ["layers", "step", "lrn"]
    request = Request(
        suites=list(dict.fromkeys(suites or usual)),
        device=kind,
        full=full,
        folder=str(out or Path("runs", "bench", f"{'full' if full else 'quick'}-{kind}-{ranks}")),
        shapes=["x".join(_numbers(text, "sizes such as 8x64x56x56", range(2, 6))) for text in shape or []],
        only=only or [],
        without=without or [],
        deadline=time.time() + time_limit,
        command=shlex.join(["syncnorm", *sys.argv[1:]]),
    )
    jobs = _jobs(request, ranks, [ranks] if launch.is_job else sizes)
    if list_cases:
        print(*(f"{job[0]}: {' '.join(case)}" for job in jobs for case in request.cases(*job)), sep="\n")
        return
    try:
        os.makedirs(request.folder, exist_ok=True)
        tempfile.TemporaryFile(dir=request.folder).close()
    except OSError as error:
        raise BadParameter(f"cannot write to {request.folder}: {error.strerror}") from None
    if launch.is_job and import_module("syncnorm.bench.rank").run(request) != 0:
        return
    for size, group in groupby([] if launch.is_job else jobs, key=lambda job: job[1]):
        # Pinned, so that two ranks never spin on one core. Slurm binds by itself.
        bind = ["--bind"] * (size <= cores and "SLURM_JOB_ID" not in os.environ)
        launcher = ["syncnorm", "launch", "--no-label", *bind, "-n", str(size), "-m"] * (size > 1)
        part = json.dumps(asdict(request) | {"suites": [suite for suite, _ in group]})
        if subprocess.run(python_module(*launcher, "syncnorm.bench.rank", part)).returncode:
            raise typer.Exit(1)
    _finish(request, jobs)


def bench_report(
    folder: Annotated[Path, typer.Argument(help="Results, or a folder of folders of them.")],
    page: Annotated[Path | None, Option(help="Default: report.md in the folder.")] = None,
) -> None:
    """Make the benchmark page and its plot from data files."""
    page = page or folder / "report.md"
    try:
        report.write_page(folder, page)
    except (ValueError, OSError) as error:
        raise BadParameter(str(error)) from None
    print(f"wrote {page}")


def _numbers(text: str, expected: str, lengths: range) -> list[str]:
    words = re.split(r"\s*[,xX×]\s*", text.strip("()[] "))
    if len(words) not in lengths or not all(word.isdecimal() and int(word) for word in words):
        raise BadParameter(f"expected {expected}, not {text!r}")
    return words


def _jobs(request: Request, ranks: int, sizes: list[int]) -> list[tuple[str, int]]:
    """Each suite and number of ranks that has a case. Refuses a name or a pattern that selects nothing."""
    if unknown := set(request.suites) - set(SUITES):
        raise BadParameter(f"there is no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    jobs = [(suite, size) for suite in request.suites for size in (sizes if suite == "scaling" else [ranks])]
    try:
        present = {name for job in jobs for names in request.cases(*job).values() for name in names}
    except re.error as error:
        raise BadParameter(str(error), param_hint="--only") from None
    if not present:
        raise BadParameter("no case matches on this device; --list alone shows their names")
    if unknown := set(request.without) - present:
        raise BadParameter(f"{min(unknown)!r} is not among {sorted(present)}", param_hint="--without")
    return [job for job in jobs if request.cases(*job)]


def _finish(request: Request, jobs: list[tuple[str, int]]) -> None:
    problems = []
    for suite, group in groupby(jobs, key=lambda job: job[0]):
        rows = [row for job in group for row in report.load(request.path(*job))]
        print(f"\n## {SUITES[suite]['title']}\n\n{report.table(suite, rows)}")
        problems += [problem for row in rows for name, problem in report.problems(row) if "syncnorm" in name]
    if not (request.shapes or request.only or request.without):
        bench_report(Path(request.folder))
    # A network whose package is not installed is no failure.
    if failed := [each for each in problems if not each.startswith((report.OUT_OF_TIME, "ModuleNotFound"))]:
        sys.exit(f"syncnorm was wrong or could not run {len(failed)} times. The first: {failed[0]}")
