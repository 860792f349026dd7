"""The shim that mpiexec or srun starts for each rank. It runs the user's command as its child.

A parent sees what a hook inside the process would miss: output from C, a crash, the out-of-memory killer.
"""

import bisect
import contextlib
import math
import os
import signal
import socket
import sys
import threading
import time
from fractions import Fraction
from io import FileIO
from pathlib import Path
from subprocess import PIPE

from syncnorm.cli.output import relay, say
from syncnorm.cli.process import Guarded, catch, exit_code, python_module
from syncnorm.cli.task import Task
from syncnorm.comm import network, placement
from syncnorm.comm.environment import Launch, detect_launch, order_nccl_launches, torchrun_variables

_STOPS = (signal.SIGINT, signal.SIGTERM)
_EXIT_SECONDS = 3  # for a failed script to print its traceback and run its exit handlers


def run(task: Task, launch: Launch) -> tuple[int, str | None]:
    """The program's exit code, and what ended it, which is None if it was told to stop."""
    meanings, log = dict(task.signal_meanings), None
    arrived = catch(*_STOPS, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, *meanings)
    if task.log_folder:
        os.makedirs(task.log_folder, exist_ok=True)
        log = FileIO(os.path.join(task.log_folder, f"rank{launch.rank}.log"), "a")
    label = f"[{launch.rank:{len(str(launch.size - 1))}}] ".encode() if task.label else b""
    notices, childs_end = os.pipe()  # on which the child announces the code that it is about to end with
    os.set_inheritable(childs_end, True)
    os.set_blocking(notices, False)
    command = python_module("syncnorm.cli.script", str(childs_end), *task.encode())
    # MPI reaches its launcher through an inherited socket.
    child = Guarded(command, patience=0, cwd=task.folder, close_fds=False, stdout=PIPE, stderr=PIPE)
    relays = [
        threading.Thread(target=relay, args=(pipe.fileno(), target, label, log), daemon=True)
        for target, pipe in enumerate(filter(None, (child.stdout, child.stderr)), 1)
    ]
    for thread in relays:
        thread.start()
    parent, stop, announced, deadline, running = os.getppid(), None, b"", math.inf, True
    while running:
        time.sleep(0.02)
        while arrived:
            meant = meanings.get(number := arrived.pop(0), number)
            # Slurm signals the ranks and the launcher alike, and a second request would interrupt the first.
            if not (meant in _STOPS and stop):
                stop = meant if meant in _STOPS else stop
                child.pass_on(meant)
        running = child.poll() is None and os.getppid() == parent and time.monotonic() < deadline
        with contextlib.suppress(BlockingIOError):
            announced += os.read(notices, 1)
        if any(announced):
            deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)
    child.end(patience=0.5)
    for thread in relays:
        thread.join(1)  # a process that has left the group may keep the pipe open
    if (code := max(announced, default=0) or child.returncode) < 0:
        return exit_code(code), None if -code == stop else f", {signal.strsignal(-code)}"
    return code, "" if code or announced or launch.size == 1 else ", by os._exit"


def set_variables(task: Task, launch: Launch) -> None:
    """torchrun's variables, and on one machine those that keep libraries off the network."""
    os.environ.update(task.variables)
    if os.environ.get("SYNCNORM_TRANSPORT") == "torch":
        order_nccl_launches()
    if socket.gethostname() in task.visible_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = task.visible_gpus[socket.gethostname()]
    if launch.local_size == launch.size:
        os.environ.update(torchrun_variables(launch, 0, network.LOOPBACK, task.port))
        network.steer(network.LOOPBACK, "GLOO", "NCCL")
        loopback = os.environ.setdefault("FI_TCP_IFACE", network.interface_towards(network.LOOPBACK))
        if "UCX_TLS" not in os.environ:
            os.environ.setdefault("UCX_NET_DEVICES", loopback)
        if not os.path.exists(os.path.expanduser("~/.openmpi/mca-params.conf")):
            os.environ.setdefault("OMPI_MCA_btl", "^tcp,ofi,openib,uct,usnic")
        return
    first_ranks = task.first_ranks or range(0, launch.size, launch.local_size)
    node = (
        os.environ["SLURM_NODEID"]
        if launch.launcher == "srun"
        else bisect.bisect(first_ranks, launch.rank) - 1
    )
    master = os.environ.get("MASTER_ADDR") or task.first_host, os.environ.get("MASTER_PORT") or task.port
    os.environ.update(torchrun_variables(launch, node, *master))


def divide_cores(task: Task, launch: Launch) -> None:
    cores = placement.usable_cores()
    if task.cores == "pin":
        os.sched_setaffinity(0, pinned_cores(sorted(cores, key=_topology), *launch[3:]))
    if task.cores != "leave" and (threads := placement.thread_count(Fraction(len(cores), launch.local_size))):
        os.environ["OMP_NUM_THREADS"] = str(threads)


def pinned_cores(cores: list[int], local_rank: int, local_size: int) -> list[int]:
    """A run of neighbouring cores; one shared core where ranks outnumber them."""
    start = local_rank * len(cores) // local_size
    return cores[start : max(start + 1, (local_rank + 1) * len(cores) // local_size)]


def _topology(core: int) -> tuple[int, ...]:
    """Orders logical cores so that a socket's, and a physical core's, are adjacent."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    return tuple(int((folder / name).read_text()) for name in ("physical_package_id", "core_id"))


def main() -> None:
    for name in ("WORLD_SIZE", "TORCHELASTIC_RUN_ID"):  # inherited ones would hide srun's variables
        os.environ.pop(name, None)
    task, launch = Task.decode(sys.argv[1:]), detect_launch()
    who = f"rank {launch.rank} on {socket.gethostname()}"
    try:
        set_variables(task, launch)
        divide_cores(task, launch)
        code, cause = run(task, launch)
    except OSError as error:
        say(f"{who}: {error}")
        code, cause = 1, ""
    if cause is not None:  # the code of a rank that mpiexec terminated must not pass for the job's
        say(f"{who} ended with code {code}{cause} (job {task.job})")
    if cause and not code:
        time.sleep(_EXIT_SECONDS)  # for the others to finish: mpiexec kills them if MPI was not finalized
    sys.exit(code)


if __name__ == "__main__":
    main()
