"""The hook for an uncaught SystemExit that Python lacks.

Neither `sys.excepthook` nor `atexit` learns the exit code, so a rank that fails by exiting would look like
one that has finished. The one trace it leaves is that CPython reads the exception's `code` with no Python
caller on the stack, so that attribute is watched. It behaves as before for every other reader.
"""

import ctypes
import gc
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn


def _exit(*code: Any) -> NoReturn:
    raise SystemExit(*code)


def prepare() -> None:
    """On Python 3.11, `sys.exit` makes no exception object unless something catches it.

    This should run when the package is imported, since `sys.exit(main())` looks the function up first.
    """
    if sys.version_info < (3, 12) and type(sys.exit) is type(len):
        sys.exit = _exit


def install(hook: Callable[[Any, TracebackType | None], None]) -> None:
    """Calls `hook` with the code and traceback of a SystemExit that is about to end the process."""
    prepare()
    (attributes,) = gc.get_referents(SystemExit.__dict__)
    stored = attributes["code"]

    def read(error: SystemExit) -> Any:
        code = stored.__get__(error)
        if sys._getframe().f_back is None and code not in (None, 0):
            hook(code, error.__traceback__ or _traceback_in_flight())
        return code

    attributes["code"] = property(read, stored.__set__, stored.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def _traceback_in_flight() -> TracebackType | None:
    """Python 3.11 keeps it apart from the exception. It starts where the script's outermost frame ended."""
    traces = (found for found in gc.get_objects() if type(found) is TracebackType)
    outermost = [
        trace
        for trace in traces
        if trace.tb_frame.f_back is None and trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    ]
    return next((trace for trace in outermost if trace.tb_lasti == trace.tb_frame.f_lasti), None)
