"""Runs the user's script or module as Python would, and tells the shim the moment that it fails.

A failed process may never exit: Python waits for its threads, and MPI_Finalize for the other ranks.
"""

import atexit
import contextlib
import functools
import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import syncnorm
from syncnorm.cli.task import Extras, Task
from syncnorm.comm import JobError, shutdown
from syncnorm.comm.environment import claim_rank, detect_launch


def run(program: list[str], is_module: bool, extras: Extras) -> None:
    if extras.patch:
        _patch(extras.fuse)
    profiles = extras.profile or extras.profile_json
    with _profiled(extras.profile_json) if profiles else contextlib.nullcontext():
        _run_as_main(program, is_module)


def _patch(fuse: bool) -> None:
    """`init` and `patch`, for a script that may go on to call `init_process_group` itself."""
    import torch
    import torch.distributed as dist

    # A process on its own is left as `python` would leave it.
    alone = detect_launch().launcher == "none" or syncnorm.init().size == 1
    ours, process, stock = dist.is_initialized(), os.getpid(), dist.init_process_group

    @functools.wraps(stock)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        nonlocal ours
        hook, replaces, ours = sys.excepthook, ours and dist.is_initialized(), False
        if replaces:
            dist.all_reduce(torch.zeros(1, device="cpu"))  # so that no rank is still connecting to it
            dist.destroy_process_group()
        stock(*args, **kwargs)
        if replaces:  # or tracebacks would be labelled twice
            sys.excepthook = hook
        if alone and os.getpid() == process and dist.get_world_size() > 1:
            raise JobError(
                "The script has started ranks of its own, which are not patched. Start all of them with "
                "`syncnorm launch -n N --patch`, or call syncnorm.patch() at the top of the script."
            )

    syncnorm.patch(fuse=fuse).replace(stock, init_process_group)


@contextlib.contextmanager
def _profiled(json_path: str | None) -> Iterator[None]:
    with syncnorm.profile() as report:
        yield
    if detect_launch().rank == 0:
        print(report, flush=True)
        if json_path:
            Path(json_path).write_text(report.json())


def _run_as_main(program: list[str], is_module: bool) -> None:
    """Returns if the script succeeds, even by `sys.exit`."""
    name, sys.argv[:], process = program[0], program, os.getpid()
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(name)))
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            # Not runpy.run_path: that takes __main__ away again, while threads may still pickle from it.
            script = sys.modules["__main__"] = ModuleType("__main__")
            script.__file__ = os.path.abspath(name)
            exec(compile(Path(name).read_bytes(), script.__file__, "exec"), vars(script))
    except SystemExit as error:  # which no hook of Python's sees
        if code := _exit_code(error):
            shutdown.fail(code, traceback.format_exc())
        if code or os.getpid() != process:
            raise


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def main() -> None:
    shim, task, rank_process = int(sys.argv[1]), Task.decode(sys.argv[2:]), os.getpid()

    def announce(code: int) -> None:
        if os.getpid() == rank_process:
            os.write(shim, bytes([code]))

    os.set_inheritable(shim, False)
    atexit.register(announce, 0)  # os._exit skips this
    if detect_launch().size > 1:
        claim_rank()
    try:
        run(task.program, task.is_module, Extras(*task.extras))
    except BaseException as error:
        if code := _exit_code(error):
            announce(code)
        raise


if __name__ == "__main__":
    main()
