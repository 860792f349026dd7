"""The shim that mpiexec or srun starts for each rank. It runs the user's command as its child.

A parent sees what a hook inside the process would miss: output from C, a crash, the out-of-memory killer.
"""

import bisect
import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from fractions import Fraction
from io import FileIO
from pathlib import Path
from types import FrameType

from syncnorm.cli.output import relay, say
from syncnorm.cli.process import Guarded, Witness, exit_code, python_module
from syncnorm.cli.task import Task
from syncnorm.comm import network, placement
from syncnorm.comm.environment import Launch, detect_launch, order_nccl_launches, torchrun_variables

_STOPS = (signal.SIGINT, signal.SIGTERM)
_EXIT_SECONDS = 3  # for a failed script to print its traceback and run its exit handlers


class Signals:
    """Collects the signals for the child."""

    def __init__(self, disguises: dict[int, int]) -> None:
        self.pending: list[int] = []
        self.stop: int | None = None
        self._disguises = disguises
        for number in (*_STOPS, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, *disguises):
            signal.signal(number, self._note)

    def _note(self, arrived: int, _: FrameType | None) -> None:
        meant = self._disguises.get(arrived, arrived)
        # Slurm signals the ranks and the launcher alike, and a second request would interrupt the first.
        if not (meant in _STOPS and self.stop):
            self.stop = meant if meant in _STOPS else self.stop
            self.pending.append(meant)


def run(task: Task, launch: Launch, signals: Signals) -> tuple[int, bool]:
    """The program's code, or minus the signal that ended it, and whether it skipped its exit handlers."""
    log = None
    if task.log_folder:
        os.makedirs(task.log_folder, exist_ok=True)
        log = FileIO(os.path.join(task.log_folder, f"rank{launch.rank}.log"), "a")
    label = f"[{launch.rank:{len(str(launch.size - 1))}}] ".encode() if task.label else b""
    notices, childs_end = os.pipe()  # on which the child announces the code that it is about to end with
    os.set_inheritable(childs_end, True)
    os.set_blocking(notices, False)
    child = Guarded(
        python_module("syncnorm.cli.script", str(childs_end), *task.encode()),
        patience=0,
        cwd=task.folder,
        close_fds=False,  # MPI reaches its launcher through an inherited socket
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    relays = [
        threading.Thread(target=relay, args=(pipe.fileno(), target, label, log), daemon=True)
        for target, pipe in enumerate(filter(None, (child.stdout, child.stderr)), 1)
    ]
    for thread in relays:
        thread.start()
    witness, parent, announced, deadline, running = Witness(), os.getppid(), b"", math.inf, True
    while running:
        time.sleep(0.02)
        while signals.pending:
            if not witness.saw(number := signals.pending.pop(0)):
                child.send_signal(number)
        running = child.poll() is None and os.getppid() == parent and time.monotonic() < deadline
        with contextlib.suppress(BlockingIOError):
            announced += os.read(notices, 1)
        if any(announced):
            deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)
    witness.dismiss()
    child.end(patience=0.5)
    for thread in relays:
        thread.join(1)  # a process that has left the group may keep the pipe open
    return max(announced, default=0) or child.returncode, not announced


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
    node = bisect.bisect(task.first_ranks, launch.rank) - 1 if task.first_ranks else None
    if node is None:
        node = (
            int(os.environ["SLURM_NODEID"]) if launch.launcher == "srun" else launch.rank // launch.local_size
        )
    address, port = (
        os.environ.get("MASTER_ADDR") or task.first_host,
        os.environ.get("MASTER_PORT") or task.port,
    )
    os.environ.update(torchrun_variables(launch, node, address, int(port)))


def divide_cores(task: Task, launch: Launch) -> None:
    cores = placement.usable_cores()
    if task.cores == "pin":
        os.sched_setaffinity(
            0, pinned_cores(sorted(cores, key=_topology), launch.local_rank, launch.local_size)
        )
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
    task, launch, host = Task.decode(sys.argv[1:]), detect_launch(), socket.gethostname()
    signals = Signals(dict(task.disguises))
    try:
        set_variables(task, launch)
        divide_cores(task, launch)
        returncode, abrupt = run(task, launch, signals)
    except OSError as error:
        say(f"rank {launch.rank} on {host}: {error}")
        returncode, abrupt = 1, False
    code, left = exit_code(returncode), abrupt and not returncode and launch.size > 1
    cause = f", {signal.strsignal(-returncode)}" if returncode < 0 else ", by os._exit" * left
    # A rank that mpiexec terminated is not the cause, and its code must not pass for the job's.
    if -returncode != signals.stop:
        say(f"rank {launch.rank} on {host} ended with code {code}{cause} (job {task.job})")
    if left:
        time.sleep(_EXIT_SECONDS)  # for the others to finish: mpiexec kills them if MPI was not finalized
    sys.exit(code)


if __name__ == "__main__":
    main()
