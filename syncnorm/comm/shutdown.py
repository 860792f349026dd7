"""Ends the whole job when one rank fails, whatever threads that rank has left running."""

import atexit
import contextlib
import functools
import io
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from syncnorm.comm import exit_hook
from syncnorm.comm.environment import detect_launch
from syncnorm.comm.errors import UNEVEN_BATCHES

GRACE = 3.0  # seconds for a failing rank's own clean-up, and for the others to print their errors
_DRAIN = 0.5  # mpiexec drops output that it has not forwarded when a rank aborts

_rank = 0
_owner = 0  # the process that is the rank; a forked worker inherits the hooks and must not act on them
_exit_code = 0
_caught = ""
_on_success: list[Callable[[], None]] = []
on_failure: list[Callable[[], None]] = []


def guard(rank: int) -> None:
    """Makes an uncaught exception or a non-zero `sys.exit` in this process end all ranks."""
    global _rank, _owner
    _rank = rank
    if _owner == os.getpid():
        return
    _owner = os.getpid()
    _register(_owner)
    sys.excepthook = functools.partial(_on_exception, sys.excepthook)
    exit_hook.install(_on_exit)


def on_success(callback: Callable[[], None]) -> None:
    """Runs `callback` at exit, unless this rank has failed. The latest comes first."""
    _on_success.append(callback)
    _register(os.getpid())


@functools.cache
def _register(process: int) -> None:
    atexit.register(_at_exit, process)


def failing() -> bool:
    return _exit_code != 0


def fail_at_exit(reason: str) -> None:
    """For errors that must not end in exit code 0, even if the script catches them."""
    global _caught
    _caught = _caught or reason


def say(text: str) -> None:
    """In one write, so that the ranks' lines do not interleave. Labelled as torch.distributed labels."""
    label = f"[rank{_rank}]: "
    lines = (line if line.startswith(label) else label + line for line in text.splitlines())
    with contextlib.suppress(OSError, ValueError):  # a closed stream must not save the job from its end
        sys.stderr.write("\n".join(lines) + "\n")
        sys.stderr.flush()


def abort(code: int) -> NoReturn:
    """Ends this process now, and has its launcher end the others."""
    _after(GRACE + _DRAIN, os._exit, code)  # over a dead link, MPI_Abort itself can hang
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    _tell_the_others()
    time.sleep(_DRAIN)
    if mpi := running_mpi():
        mpi.COMM_WORLD.Abort(code)
    _abort_without_mpi(code)
    os._exit(code)


def _tell_the_others() -> None:
    for callback in list(on_failure):
        callback()


def _abort_without_mpi(code: int) -> None:
    """MPICH's mpiexec ignores the exit of a rank that never started MPI, but obeys PMI's abort."""
    if "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_initialized():
        return
    if detect_launch().launcher == "hydra" and "PMI_FD" in os.environ:
        descriptor = int(os.environ["PMI_FD"])
        with contextlib.suppress(OSError):
            if os.get_inheritable(descriptor):  # or else the number has been reused by this process
                os.write(descriptor, f"cmd=abort exitcode={code}\n".encode())


def running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _after(seconds: float, action: Callable[[int], object], code: int) -> None:
    timer = threading.Timer(seconds, action, [code])
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread once it is exiting
        timer.start()


def _fail(code: int) -> None:
    global _exit_code
    _exit_code = code
    if running_mpi():
        from mpi4py.run import set_abort_status

        set_abort_status(code)  # in place of MPI_Finalize, which would wait for the others
    _after(GRACE, abort, code)


def _on_exception(
    previous: Callable[..., object], kind: type[BaseException], error: BaseException, trace: TracebackType
) -> None:
    if _owner != os.getpid():
        previous(kind, error, trace)
        return
    _fail(130 if isinstance(error, KeyboardInterrupt) else 1)
    with contextlib.redirect_stderr(io.StringIO()) as report:
        previous(kind, error, trace)
    if isinstance(error, RuntimeError) and "gloo" in str(error).lower() and "by peer" in str(error):
        report.write(f"syncnorm: Another rank has left the job. If it shows no error: {UNEVEN_BATCHES}\n")
    say(report.getvalue())


def _on_exit(code: Any, trace: TracebackType | None) -> None:
    if _owner == os.getpid() and not failing():
        _fail((code % 256 or 1) if isinstance(code, int) else 1)
        say(f"Traceback (most recent call last):\n{''.join(traceback.format_tb(trace))}SystemExit: {code}")


def _at_exit(process: int) -> None:
    if process != os.getpid():
        return
    if failing():
        _tell_the_others()
        time.sleep(_DRAIN)
        _abort_without_mpi(_exit_code)
        return
    while _on_success:
        _on_success.pop()()
    if _caught:
        say(f"syncnorm: Exiting with code 1, because of an error that the script caught. {_caught}")
        abort(1)
