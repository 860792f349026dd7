"""Runs the user's script or module as Python would, and tells the shim the moment that it fails.

A failed process may never exit: Python waits for its threads, and MPI_Finalize for the other ranks.
"""

import os
import runpy
import signal
import sys
from pathlib import Path
from types import ModuleType


def main() -> None:
    _, descriptor, kind, name, *arguments = sys.argv
    shim, rank_process = int(descriptor), os.getpid()
    os.set_inheritable(shim, False)
    sys.argv[:] = [name, *arguments]
    try:
        if kind == "module":
            sys.path.insert(0, os.getcwd())
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(name)))
            # Not runpy.run_path: that takes __main__ away again, while threads may still pickle from it.
            script = sys.modules["__main__"] = ModuleType("__main__")
            script.__file__ = os.path.abspath(name)
            exec(compile(Path(name).read_bytes(), script.__file__, "exec"), vars(script))
    except BaseException as error:
        if (code := _exit_code(error)) and os.getpid() == rank_process:
            os.write(shim, bytes([code]))
        raise


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


if __name__ == "__main__":
    main()
