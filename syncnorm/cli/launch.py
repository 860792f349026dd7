"""`syncnorm launch`: checks the request, builds one mpiexec or srun command, and supervises it."""

import itertools
import os
import re
import shlex
import socket
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from syncnorm.cli import LaunchError, afterwards, machine, script, starters
from syncnorm.cli.hosts import parse_list, place, read_file
from syncnorm.cli.output import say
from syncnorm.cli.process import python_module
from syncnorm.cli.supervisor import Supervisor
from syncnorm.cli.task import ScriptExtras, Task
from syncnorm.comm import network
from syncnorm.comm.environment import detect_launch

Transport = StrEnum("Transport", ["auto", "mpi", "torch"])
Program = Annotated[
    list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="A Python script and its arguments.")
]
Module = Annotated[bool, typer.Option("--module", "-m", help="SCRIPT names a module.")]
Fuse = Annotated[bool, typer.Option("--fuse", help="Also fuse activations into the patched layers.")]
Profile = Annotated[bool, typer.Option("--profile", help="Print what synchronizing cost and changed.")]
ProfileJson = Annotated[
    Path | None, typer.Option(dir_okay=False, metavar="FILE", help="Also write the whole profile as JSON.")
]


def run(
    program: Program,
    module: Module = False,
    fuse: Fuse = False,
    profile: Profile = False,
    profile_json: ProfileJson = None,
) -> None:
    """Run one rank of an unedited script with synchronized batch norm, under mpirun, srun or torchrun."""
    if not module:
        _check_script(program[0])
    afterwards.append(partial(script.run, program, module, _extras(True, fuse, profile, profile_json)))


def launch(
    program: Program,
    ranks: Annotated[
        int | None,
        typer.Option("--ranks", "-n", "-np", min=1, max=100_000, help="Ranks in all. Default: one per GPU."),
    ] = None,
    module: Module = False,
    patch: Annotated[bool, typer.Option("--patch", help="Synchronize an unedited script's models.")] = False,
    fuse: Fuse = False,
    profile: Profile = False,
    profile_json: ProfileJson = None,
    host_list: Annotated[
        str | None, typer.Option("--hosts", "-H", metavar="A:4,B:4", help="Hosts, with optional slots.")
    ] = None,
    hostfile: Annotated[Path | None, typer.Option(help="A host file of MPICH or Open MPI.")] = None,
    transport: Annotated[
        Transport | None, typer.Option(envvar="SYNCNORM_TRANSPORT", help="What the layers exchange on.")
    ] = None,
    bind: Annotated[bool, typer.Option("--bind", help="Pin each rank to its share of the cores.")] = False,
    label: Annotated[bool, typer.Option(help="Start each line of output with its rank.")] = True,
    log_dir: Annotated[
        Path | None, typer.Option(file_okay=False, help="Also append output to rankN.log here.")
    ] = None,
    grace: Annotated[
        int, typer.Option(min=0, help="Seconds that ranks get to stop after Ctrl-C or SIGTERM.")
    ] = 30,
    mpiexec: Annotated[
        str | None,
        typer.Option(envvar="SYNCNORM_MPIEXEC", metavar="PROGRAM", help="Use this mpiexec, even in Slurm."),
    ] = None,
    mpi_args: Annotated[str, typer.Option(help="More options for mpiexec or srun, in one string.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the command, and start no rank.")] = False,
) -> None:
    """Run a script on several ranks. Everything after SCRIPT goes to the script unchanged."""
    outer = detect_launch()
    if outer.size > 1 and outer.launcher != "env" and "SLURM_PTY_PORT" not in os.environ:
        raise LaunchError(
            f"this is already rank {outer.rank} of {outer.size} under {outer.launcher}, and every rank would "
            "start a job of its own. Run `syncnorm launch` once, with no mpirun, srun or torchrun in front"
        )
    if not module:
        _check_script(program[0])
    extras = _extras(patch, fuse, profile, profile_json)
    if host_list is not None and hostfile:
        raise LaunchError("give --hosts or --hostfile, not both")
    hosts = read_file(hostfile) if hostfile else [] if host_list is None else parse_list(host_list)
    library, gpus, extra = machine.find_library(), machine.count_gpus(), _split(mpi_args)
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    in_slurm = bool(os.environ.get("SLURM_JOB_ID")) and not hosts
    placed = place(hosts, ranks, max(gpus, 1)) if hosts else {}
    if library.is_open_mpi:  # which numbers this machine's ranks first, wherever it is listed
        placed = {name: placed[name] for name in sorted(placed, key=_is_elsewhere)}
    ranks = sum(placed.values()) or ranks or _default_ranks(gpus, in_slurm)
    starter = starters.srun(library, ranks, extra) if in_slurm and not mpiexec else None
    visible = None if starter else os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # mpiexec would pass it on
    starter = starter or starters.mpiexec(
        machine.find_mpiexec(library, mpiexec), library, ranks, placed, extra
    )
    if bind and not (starter.leaves_unbound and sys.platform == "linux"):
        raise LaunchError("--bind needs Linux, and cannot add to srun's binding or one given to mpiexec")
    task = Task(
        job=os.getpid(),
        program=program,
        is_module=module,
        extras=extras,
        folder=os.getcwd(),
        label=label and ranks > 1,
        log_folder=str(log_dir.absolute()) if log_dir else None,
        cores="pin" if bind else "share" if starter.leaves_unbound else "leave",
        signal_meanings=starter.signal_meanings,
        first_host=_first_host(placed, in_slurm),
        port=network.reserved_port().getsockname()[1],
        first_ranks=list(itertools.accumulate(placed.values(), initial=0))[:-1],
        variables={"SYNCNORM_TRANSPORT": transport} if transport else {},
        visible_gpus={} if visible is None else {socket.gethostname(): visible},
    )
    command = [*starter.command, *python_module("syncnorm.cli.rank", *task.encode())]
    if dry_run:
        print(f"# The last argument encodes what each of the {ranks} ranks runs: {program!a}")
        print(shlex.join(command))
    else:
        raise typer.Exit(Supervisor(ranks, starter.carriers, grace).run(command))


def _extras(patch: bool, fuse: bool, profile: bool, profile_json: Path | None) -> ScriptExtras:
    if fuse and not patch:
        raise LaunchError("--fuse needs --patch. A script that converts its model passes fuse=True there")
    if profile_json and not profile_json.parent.is_dir():  # now, and not when the training has ended
        raise LaunchError(f"--profile-json: there is no folder {str(profile_json.parent)!r}")
    return ScriptExtras(patch, fuse, profile, str(profile_json.absolute()) if profile_json else None)


def _default_ranks(gpus: int, in_slurm: bool) -> int:
    if in_slurm and (tasks := os.environ.get("SLURM_NTASKS")):
        return int(tasks)
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", gpus))
    if gpus <= 1:
        say("no second GPU here, so one rank a machine; -n starts more")
    return int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) * max(gpus, 1)


def _is_elsewhere(host: str) -> bool:
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind((host, 0))
    except OSError:
        return True
    return False


def _first_host(placed: dict[str, int], in_slurm: bool) -> str:
    """Rank 0's. Schedulers other than Slurm run their job scripts there."""
    names = machine.ask(["scontrol", "show", "hostnames"]).split() if in_slurm else list(placed)
    return names[0] if names and names[0] not in ("localhost", network.LOOPBACK) else socket.gethostname()


def _check_script(name: str) -> None:
    if re.fullmatch(r"python[\d.]*", os.path.basename(name)):
        raise LaunchError(
            f"leave out {name}: the launcher runs scripts with its own Python, {sys.executable}"
        )
    if not os.path.isfile(name):
        raise LaunchError(f"there is no script {name!r} in {os.getcwd()}. For a module, add -m")


def _split(options: str) -> list[str]:
    try:
        return shlex.split(options)
    except ValueError as error:
        raise LaunchError(f"--mpi-args: {error}") from None
