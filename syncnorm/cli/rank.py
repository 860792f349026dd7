"""The shim that mpiexec or srun starts for each rank. It runs the user's command as its child.

A parent sees what a hook inside the process would miss: output from C, a crash, the out-of-memory killer.
"""

import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from fractions import Fraction
from io import FileIO
from pathlib import Path
from types import FrameType

from syncnorm.cli.output import Stream, write_all
from syncnorm.cli.process import Guarded, Witness, exit_code, python_module
from syncnorm.cli.task import Task, failure_report
from syncnorm.comm import placement
from syncnorm.comm.environment import Launch, detect_launch

_STOPS = (signal.SIGINT, signal.SIGTERM)
_PIPE_BYTES = 2**20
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
        if meant in _STOPS:
            # Slurm signals the ranks and the launcher alike, and a second request would interrupt the first.
            if self.stop:
                return
            self.stop = meant
        self.pending.append(meant)


def run(task: Task, launch: Launch, signals: Signals) -> int:
    """Runs the program to its end. Returns its code, or minus the signal that ended it."""
    _divide_cores(task, launch)
    _keep_freed_memory()
    log = _open_log(task.log_folder, launch.rank) if task.log_folder else None
    label = f"[{launch.rank:{len(str(launch.size - 1))}}] ".encode() if task.label else b""
    parent = os.getppid()
    child, notices = _start(task)
    witness = Witness()
    streams, failure = [Stream(1, label, log), Stream(2, label, log)], bytearray()
    pipes = selectors.DefaultSelector()
    pipes.register(notices, selectors.EVENT_READ, failure.extend)
    for pipe, stream in zip((child.stdout, child.stderr), streams, strict=True):
        assert pipe
        pipes.register(pipe, selectors.EVENT_READ, stream.write)
    deadline = math.inf
    while child.poll() is None and os.getppid() == parent and time.monotonic() < deadline:
        while signals.pending:
            if not witness.saw(number := signals.pending.pop(0)):
                child.send_signal(number)
        _pump(pipes, timeout=0.05)
        for stream in streams:
            stream.release_stale()
        if failure:
            deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)
    _pump(pipes, timeout=0)
    witness.dismiss()
    child.end(patience=0.5)
    _pump(pipes, timeout=0)
    for stream in streams:
        stream.finish()
    return failure[0] if failure else child.returncode


def _start(task: Task) -> tuple[Guarded, int]:
    """The child, and the pipe on which it announces the code that it is about to fail with."""
    notices, childs_end = os.pipe()
    os.set_inheritable(childs_end, True)
    kind = "module" if task.is_module else "script"
    child = Guarded(
        python_module("syncnorm.cli.script", str(childs_end), kind, *task.program),
        patience=0,
        cwd=task.folder,
        close_fds=False,  # MPI reaches its launcher through an inherited socket
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    os.close(childs_end)
    return child, notices


def _pump(pipes: selectors.BaseSelector, timeout: float) -> None:
    for key, _ in pipes.select(timeout):
        if data := os.read(key.fd, _PIPE_BYTES):
            key.data(data)
        else:
            pipes.unregister(key.fileobj)


def _divide_cores(task: Task, launch: Launch) -> None:
    if task.cores == "leave":
        return
    cores = placement.usable_cores()
    share = Fraction(len(cores), launch.local_size)
    if task.cores == "pin":
        mine = pinned_cores(sorted(cores, key=_topology), launch.local_rank, launch.local_size)
        os.sched_setaffinity(0, mine)
    if not placement.user_set_threads():
        os.environ["OMP_NUM_THREADS"] = str(placement.thread_count(share, placement.threads_per_core()))


def _keep_freed_memory() -> None:
    """On a CPU, glibc unmaps each freed activation, and the next step faults its pages back in."""
    user_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not user_tuned and not os.path.exists("/dev/nvidiactl"):
        os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**34))


def pinned_cores(cores: list[int], local_rank: int, local_size: int) -> list[int]:
    """A run of neighbouring cores; one shared core where ranks outnumber them."""
    start = local_rank * len(cores) // local_size
    return cores[start : max(start + 1, (local_rank + 1) * len(cores) // local_size)]


def _topology(core: int) -> tuple[int, ...]:
    """Orders logical cores so that a socket's, and a physical core's, are adjacent."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    return tuple(int((folder / name).read_text()) for name in ("physical_package_id", "core_id"))


def _open_log(folder: str, rank: int) -> FileIO:
    os.makedirs(folder, exist_ok=True)
    return FileIO(os.path.join(folder, f"rank{rank}.log"), "a")


def main() -> None:
    task, launch, host = Task.decode(sys.argv[1:]), detect_launch(), socket.gethostname()
    signals = Signals(dict(task.disguises))
    try:
        returncode = run(task, launch, signals)
    except OSError as error:
        write_all(2, os.fsencode(f"syncnorm: rank {launch.rank} on {host}: {error}\n"))
        returncode = 1
    # A rank that mpiexec terminated is not the cause, and its code must not pass for the job's.
    if returncode and -returncode != signals.stop:
        write_all(2, failure_report(task.job, launch.rank, host, exit_code(returncode), max(0, -returncode)))
    sys.exit(exit_code(returncode))


if __name__ == "__main__":
    main()
