"""`syncnorm launch`: checks the request, builds one mpiexec or srun command, and supervises it."""

import os
import re
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from syncnorm.cli import LaunchError, machine, starters
from syncnorm.cli.hosts import Host, parse_list, place, read_file
from syncnorm.cli.process import python_module
from syncnorm.cli.supervisor import Supervisor, say
from syncnorm.cli.task import Task
from syncnorm.comm.environment import detect_launch
from syncnorm.comm.errors import JobError

GRACE_SECONDS = 30


@dataclass(frozen=True)
class Request:
    program: list[str]
    is_module: bool = False
    ranks: int | None = None
    hosts: list[Host] = field(default_factory=list)
    bind: bool = False
    label: bool = True
    log_folder: Path | None = None
    grace: float = GRACE_SECONDS
    mpiexec: str | None = None
    extra: list[str] = field(default_factory=list)
    dry_run: bool = False


def launch(
    program: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="A Python script and its arguments.")
    ],
    ranks: Annotated[
        int | None,
        typer.Option("--ranks", "-n", "-np", min=1, max=100_000, help="Ranks in all. Default: one per GPU."),
    ] = None,
    module: Annotated[bool, typer.Option("--module", "-m", help="SCRIPT names a module.")] = False,
    host_list: Annotated[
        str | None, typer.Option("--hosts", "-H", metavar="A:4,B:4", help="Hosts, with optional slots.")
    ] = None,
    hostfile: Annotated[Path | None, typer.Option(help="A host file of MPICH or Open MPI.")] = None,
    bind: Annotated[bool, typer.Option("--bind", help="Pin each rank to its share of the cores.")] = False,
    label: Annotated[bool, typer.Option(help="Start each line of output with its rank.")] = True,
    log_dir: Annotated[
        Path | None, typer.Option(file_okay=False, help="Also append output to rankN.log here.")
    ] = None,
    grace: Annotated[
        int, typer.Option(min=0, help="Seconds that ranks get to stop after Ctrl-C or SIGTERM.")
    ] = GRACE_SECONDS,
    mpiexec: Annotated[
        str | None,
        typer.Option(envvar="SYNCNORM_MPIEXEC", metavar="PROGRAM", help="Use this mpiexec, even in Slurm."),
    ] = None,
    mpi_args: Annotated[str, typer.Option(help="More options for mpiexec or srun, in one string.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the command, and start no rank.")] = False,
) -> None:
    """Run a script on several ranks. Everything after SCRIPT goes to the script unchanged."""
    try:
        if not module:
            _check_script(program[0])
        request = Request(
            program=program,
            is_module=module,
            ranks=ranks,
            hosts=_read_hosts(host_list, hostfile),
            bind=bind,
            label=label,
            log_folder=log_dir,
            grace=grace,
            mpiexec=mpiexec,
            extra=_split(mpi_args),
            dry_run=dry_run,
        )
        code = start(request)
    except (LaunchError, JobError) as error:
        say(str(error))
        code = 2
    raise typer.Exit(code)


def start(request: Request) -> int:
    """Runs the job to its end, and returns its exit code."""
    outer = detect_launch()
    if outer.size > 1 and outer.launcher != "env" and "SLURM_PTY_PORT" not in os.environ:
        raise LaunchError(
            f"this is already rank {outer.rank} of {outer.size} under {outer.launcher}, and every rank would "
            "start a job of its own. Run `syncnorm launch` once, with no mpirun, srun or torchrun in front"
        )
    gpus = machine.count_gpus()
    environment = {"PYTHONUNBUFFERED": "1"} | os.environ.copy()
    ranks, starter = _choose_starter(request, gpus, environment)
    if request.bind and not (starter.leaves_unbound and sys.platform == "linux"):
        raise LaunchError("--bind needs Linux, and cannot add to srun's binding or one given to mpiexec")
    task = Task(
        job=str(os.getpid()),
        program=request.program,
        is_module=request.is_module,
        folder=os.getcwd(),
        label=request.label and ranks > 1,
        log_folder=str(request.log_folder.absolute()) if request.log_folder else None,
        cores="pin" if request.bind else "share" if starter.leaves_unbound else "leave",
        disguises=starter.disguises,
    )
    command = [*starter.command, *python_module("syncnorm.cli.rank", *task.encode())]
    if request.dry_run:
        print(f"# The last argument encodes what each of the {ranks} ranks runs: {request.program!a}")
        print(shlex.join(command))
        return 0
    return Supervisor(task.job, starter.carriers, request.grace).run(command, environment)


def _choose_starter(request: Request, gpus: int, environment: dict[str, str]) -> tuple[int, starters.Starter]:
    library = machine.find_library()
    in_slurm = bool(environment.get("SLURM_JOB_ID")) and not request.hosts
    placed = place(request.hosts, request.ranks, max(gpus, 1)) if request.hosts else {}
    ranks = sum(placed.values()) or request.ranks or (starters.slurm_tasks(environment) if in_slurm else None)
    if ranks is None:
        nodes = int(environment.get("SLURM_JOB_NUM_NODES", 1))
        ranks = nodes * (int(environment.get("SLURM_GPUS_ON_NODE", gpus)) or 1)
        if ranks == nodes:
            say("no second GPU here, so one rank a machine; -n starts more")
    if (
        in_slurm
        and not request.mpiexec
        and (step := starters.srun(library, ranks, request.extra, environment))
    ):
        return ranks, step
    program = machine.find_mpiexec(library, request.mpiexec)
    return ranks, starters.mpiexec(program, library, ranks, placed, request.extra, environment)


def _check_script(name: str) -> None:
    if re.fullmatch(r"python[\d.]*", os.path.basename(name)):
        raise LaunchError(
            f"leave out {name}: the launcher runs scripts with its own Python, {sys.executable}"
        )
    if not os.path.isfile(name):
        raise LaunchError(f"there is no script {name!r} in {os.getcwd()}. For a module, add -m")


def _read_hosts(host_list: str | None, hostfile: Path | None) -> list[Host]:
    if host_list is not None and hostfile:
        raise LaunchError("give --hosts or --hostfile, not both")
    if hostfile:
        return read_file(hostfile)
    return [] if host_list is None else parse_list(host_list)


def _split(options: str) -> list[str]:
    try:
        return shlex.split(options)
    except ValueError as error:
        raise LaunchError(f"--mpi-args: {error}") from None
