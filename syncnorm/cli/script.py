"""Runs the user's script or module as Python would, and tells the shim the moment that it fails.

A failed process may never exit: Python waits for its threads, and MPI_Finalize for the other ranks.
"""

import atexit
import contextlib
import os
import runpy
import sys
import traceback
from pathlib import Path
from types import ModuleType

from syncnorm.cli.task import ScriptExtras, Task
from syncnorm.comm import shutdown
from syncnorm.comm.environment import claim_rank, detect_launch


def run(program: list[str], is_module: bool, extras: ScriptExtras) -> None:
    with contextlib.ExitStack() as stack:
        if any(extras):  # otherwise the script is the first to import torch
            from syncnorm.cli.extras import patch, profiled

            if extras.patch:
                patch(extras.fuse)
            if extras.profile or extras.profile_json:
                stack.enter_context(profiled(extras.profile_json))
        _run_as_main(program, is_module)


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
        run(task.program, task.is_module, ScriptExtras(*task.extras))
    except BaseException as error:
        if code := _exit_code(error):
            announce(code)
        raise


if __name__ == "__main__":
    main()
