"""`syncnorm bench` and `bench-report`: checks the request, starts ranks if need be, and writes the page."""

import math
import os
import re
import shlex
import sys
import tempfile
import time
from dataclasses import replace
from enum import StrEnum
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from syncnorm.bench import report, sections, targets
from syncnorm.bench.cases import SUITES, Scope, select
from syncnorm.bench.request import Request
from syncnorm.bench.results import Data
from syncnorm.bench.tables import show
from syncnorm.cli import machine
from syncnorm.cli.output import say
from syncnorm.cli.process import Guarded, exit_code, python_module
from syncnorm.comm.environment import detect_launch
from syncnorm.comm.placement import usable_cores

_PATIENCE = 5  # seconds that interrupted ranks get to stop


class Device(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


def bench(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(SUITES)}.")] = None,
    full: Annotated[
        bool, typer.Option("--full/--quick", help="Every case (15 minutes), or a few (one minute).")
    ] = False,
    device: Annotated[Device | None, typer.Option(help="Default: a GPU, if any.")] = None,
    ranks: Annotated[
        int | None, typer.Option("--ranks", "-n", min=1, help="Default: 2 on a CPU, 1 on a GPU.")
    ] = None,
    scaling_ranks: Annotated[
        str | None, typer.Option(metavar="1,2,4", help="Job sizes for scaling. Default on a CPU: 1,2,4.")
    ] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="REGEX", help="Keep matching cases.")] = None,
    without: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave a contender out.")] = None,
    out: Annotated[Path | None, typer.Option(help="For the results. Default: under runs/bench.")] = None,
    time_limit: Annotated[
        float, typer.Option(min=0, help="Start no case after this many seconds.")
    ] = math.inf,
    list_cases: Annotated[bool, typer.Option("--list", help="Print the cases, and run nothing.")] = False,
) -> None:
    """Time the layers against their peers. Starts its own ranks, unless a launcher has."""
    launch, gpus = detect_launch(), machine.count_gpus()
    launched = launch.size > 1 or launch.launcher not in ("none", "srun")  # a Slurm shell is a step of one
    gpu = device == "cuda" or (device is None and gpus > 0)
    if gpu and not gpus and not list_cases:
        raise typer.BadParameter("this machine has no GPU", param_hint="--device")
    if launched and (ranks or scaling_ranks):
        raise typer.BadParameter(
            f"the launcher has already started {launch.size} ranks", param_hint="--ranks"
        )
    ranks = launch.size if launched else ranks or (1 if gpu else 2)
    sizes = {"scaling": _counts(scaling_ranks, gpus if gpu else 4), "threads": [1]}
    usual = [
        name for name, suite in SUITES.items() if suite.quick or (full and not (gpu and name == "threads"))
    ]
    kind = "cuda" if gpu else "cpu"
    request = Request(
        suites=list(dict.fromkeys(suites or usual)),
        device=kind,
        full=full,
        folder=str(out or Path("runs", "bench", f"{kind}-{ranks}-{'full' if full else 'quick'}")),
        only=only or [],
        without=without or [],
        deadline=time.time() + time_limit,
        command=shlex.join(["syncnorm", *sys.argv[1:]]),
    )
    jobs = [
        (size, suite) for suite in request.suites for size in ({} if launched else sizes).get(suite, [ranks])
    ]
    names = _case_names(request, jobs)
    if list_cases:
        typer.echo("\n".join(f"{suite}: {name}" for (_, suite), cases in names.items() for name in cases))
        return
    _check_writable(Path(request.folder))
    if launched:
        from syncnorm.bench import rank

        if rank.run(request) != 0:
            return
    else:
        for size, group in groupby(names, key=lambda job: job[0]):
            _start(size, replace(request, suites=[suite for _, suite in group]))
    _finish(request, [request.path(suite, size) for size, suite in names])


def bench_report(
    folder: Annotated[Path, typer.Argument(help="Results, or a folder of folders of them.")],
    page: Annotated[Path | None, typer.Option(help="Default: report.md in the folder.")] = None,
) -> None:
    """Make the benchmark page and its plots from data files."""
    page = page or folder / "report.md"
    try:
        runs = report.find_runs(folder)
        if find_spec("matplotlib"):
            from syncnorm.bench import plots

            for path, datasets in runs.items():
                plots.draw(path, datasets)
        else:
            say("no plots: Matplotlib is not installed")
        page.write_text(report.page(runs, page.parent), encoding="utf-8")
    except (ValueError, OSError) as error:
        say(str(error))
        raise typer.Exit(2) from None
    for datasets in runs.values():
        show(targets.summary(datasets))
    say(f"wrote {page}")


def _counts(text: str | None, most: int) -> list[int]:
    if text is None:
        return [2**power for power in range(most.bit_length())]
    if not re.fullmatch(r"\s*[1-9]\d*\s*(,\s*[1-9]\d*\s*)*", text):
        raise typer.BadParameter(f"expected counts such as 1,2,4, not {text!r}", param_hint="--scaling-ranks")
    return sorted({int(count) for count in text.split(",")})


def _case_names(request: Request, jobs: list[tuple[int, str]]) -> dict[tuple[int, str], list[str]]:
    """For each job size and suite that has any. Refuses a name or a pattern that selects nothing."""
    if unknown := set(request.suites) - set(SUITES):
        raise typer.BadParameter(f"there is no suite {min(unknown)!r}; choose from {', '.join(SUITES)}")
    gpu = request.device == "cuda"
    try:
        chosen = {job: select(job[1], Scope(gpu, request.full, job[0]), request.only, []) for job in jobs}
    except re.error as error:
        raise typer.BadParameter(str(error), param_hint="--only") from None
    if not any(chosen.values()):
        raise typer.BadParameter("no case matches; --list alone shows their names", param_hint="--only")
    present = {name for cases in chosen.values() for case in cases for name in case.contenders}
    if unknown := set(request.without) - present:
        raise typer.BadParameter(f"{min(unknown)!r} is not among {sorted(present)}", param_hint="--without")
    return {job: [case.name for case in cases] for job, cases in chosen.items() if cases}


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise typer.BadParameter(f"cannot write to {folder}: {error.strerror}", param_hint="--out") from None


def _start(ranks: int, request: Request) -> None:
    program = "syncnorm.bench.rank", request.encode()
    # Pinned, so that two ranks never spin on one core. Slurm binds by itself.
    bind = ["--bind"] * (ranks <= len(usable_cores()) and "SLURM_JOB_ID" not in os.environ)
    launcher = ["syncnorm", "launch", "--no-label", *bind, "-n", str(ranks), "-m"] * (ranks > 1)
    job = Guarded(python_module(*launcher, *program), patience=_PATIENCE)
    try:
        code = job.wait()
    finally:
        job.end(_PATIENCE)
    if code:
        raise typer.Exit(exit_code(code))


def _finish(request: Request, paths: list[Path]) -> None:
    datasets = [Data.load(path) for path in paths]
    for suite in request.suites:
        if chosen := report.of_suite(datasets, suite):
            show(f"## {suite}\n\n{sections.tables(chosen)}")
    if not request.filtered:
        bench_report(Path(request.folder))
    if failed := [row for data in datasets for row in data.rows if row.ours_failed()]:
        say(f"syncnorm was wrong or could not run in {len(failed)} cases, such as {failed[0].progress()}")
        raise typer.Exit(1)
