"""Ends the whole job when one rank fails, whatever threads that rank has left running."""

import atexit
import contextlib
import functools
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from syncnorm.comm.environment import claim_rank
from syncnorm.comm.errors import UNEVEN_BATCHES, JobError

GRACE = 3.0  # seconds for a failing rank's own clean-up, and for the others to print their errors
_DRAIN = 0.5  # mpiexec drops output that it has not forwarded when a rank aborts
_ADVICE = {  # for torch's errors
    "by peer": f"Another rank has left the job. If it shows no error: {UNEVEN_BATCHES}",
    "default process group twice": "syncnorm.init() has already started torch.distributed. Remove either "
    "call, or put `if not torch.distributed.is_initialized():` in front of init_process_group.",
}

owner = 0  # the process that has joined a job; a forked child inherits the hooks and must not act on them
exit_code = 0  # set once this rank is failing
caught = ""  # an error that must not end in exit code 0, even if the script catches it
_rank = 0


def guard(rank: int) -> None:
    """From here on, an uncaught exception in this process ends all ranks."""
    global _rank, owner
    if sys.platform == "win32":
        raise JobError("Jobs of several ranks are not supported on Windows. Use WSL.")
    _rank = rank
    claim_rank()
    if not owner:
        owner = os.getpid()
        atexit.register(_at_exit)
        sys.excepthook = functools.partial(explain_exception, sys.excepthook)


def on_success(leave: Callable[[], object]) -> None:
    """Calls `leave` at exit, unless this rank is failing."""
    atexit.register(lambda: exit_code or is_forked() or leave())


def keep_past_exit(value: object) -> None:
    """An exiting Python does not free what a daemon thread holds."""
    threading.Thread(target=lambda _: threading.Event().wait(), args=[value], daemon=True).start()


def is_forked() -> bool:
    return owner not in (0, os.getpid())


def say(text: str) -> None:
    """In one write, so that the ranks' lines do not interleave. Labelled as torch.distributed labels."""
    label = f"[rank{_rank}]: "
    lines = (line if line.startswith(label) else label + line for line in text.splitlines())
    with contextlib.suppress(OSError, ValueError):  # a closed stream must not save the job from its end
        sys.stderr.write("\n".join(lines) + "\n")
        sys.stderr.flush()


def fail(code: int, report: str = "") -> None:
    """This rank is on its way out with an error. Does nothing in a process that has joined no job."""
    global exit_code
    if owner != os.getpid() or exit_code:
        return
    exit_code = code
    if report:
        say(report)
    if running_mpi():
        from mpi4py.run import set_abort_status

        set_abort_status(code)  # in place of MPI_Finalize, which would wait for the others
    _after(GRACE, abort, code)


def abort(code: int) -> NoReturn:
    """Ends this process now, and has its launcher end the others."""
    global exit_code
    exit_code = code
    _after(GRACE + _DRAIN, os._exit, code)  # over a dead link, MPI_Abort itself can hang
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    time.sleep(_DRAIN)
    if mpi := running_mpi():
        mpi.COMM_WORLD.Abort(code)
    os._exit(code)


def running_mpi() -> Any:
    mpi: Any = sys.modules.get("mpi4py.MPI")
    return mpi if hasattr(mpi, "Is_finalized") and mpi.Is_initialized() and not mpi.Is_finalized() else None


def explain_exception(previous: Callable[..., object], kind: type, error: BaseException, trace: Any) -> None:
    """A `sys.excepthook`. Scripts call that too, for an exception that they have caught."""
    if getattr(sys, "last_value", None) is error and sys.exception() is None:
        fail(130 if isinstance(error, KeyboardInterrupt) else 1)
    with contextlib.redirect_stderr(io.StringIO()) as report:
        previous(kind, error, trace)
    advice = [f"syncnorm: {advice}\n" for sign, advice in _ADVICE.items() if sign in report.getvalue()]
    (say if owner == os.getpid() else sys.stderr.write)("".join([report.getvalue(), *advice]))


def _after(seconds: float, action: Callable[[int], object], code: int) -> None:
    timer = threading.Timer(seconds, action, [code])
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread once it is exiting
        timer.start()


def _at_exit() -> None:
    if owner != os.getpid():
        return
    if exit_code:
        time.sleep(_DRAIN)
    elif caught:
        say(f"syncnorm: Exiting with code 1, because of an error that the script caught. {caught}")
        abort(1)
