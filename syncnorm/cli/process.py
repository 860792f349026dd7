"""A child process that cannot outlive its parent, and whose own children cannot outlive it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import Any

# The read returns when the owner's end of the pipe closes, which even SIGKILL brings about.
_SWEEP = 'trap "" HUP INT TERM USR1 USR2; read _; kill -s TERM -- "-$1" && sleep "$2"; kill -s KILL -- "-$1"'


class Guarded(subprocess.Popen[bytes]):
    """Runs in a session of its own, so it gets only the signals that its owner passes on.

    If the owner dies, the child's process group is terminated, and killed `patience` seconds later.
    """

    def __init__(self, command: list[str], *, patience: int, **options: Any) -> None:
        super().__init__(command, start_new_session=True, **options)
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", _SWEEP, "sweeper", str(self.pid), str(patience)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def end(self, patience: float) -> None:
        """Ends whatever is left of the process group, by force after `patience` seconds."""
        deadline = time.monotonic() + patience
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGTERM)
            while time.monotonic() < deadline:
                time.sleep(0.02)
                self.poll()
                os.killpg(self.pid, 0)
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        self._sweeper.kill()
        self._sweeper.communicate()


def python_module(name: str, *arguments: str) -> list[str]:
    # -P: a signal.py in the user's folder must not replace our imports.
    return [sys.executable, "-P", "-m", name, *arguments]


def exit_code(returncode: int) -> int:
    """The code a shell would give: 128 plus the signal's number, for a process that a signal ended."""
    return 128 - returncode if returncode < 0 else returncode
