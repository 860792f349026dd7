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


def _idle_shell(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", script, "syncnorm", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


class Guarded(subprocess.Popen[bytes]):
    """Runs in a session of its own, so it gets only the signals that its owner passes on.

    If the owner dies, the child's process group is terminated, and killed `patience` seconds later.
    """

    def __init__(self, command: list[str], *, patience: int, **options: Any) -> None:
        super().__init__(command, start_new_session=True, **options)
        self._sweeper = _idle_shell(_SWEEP, str(self.pid), str(patience))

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


class Witness:
    """Tells a signal for this process from one for all its descendants, as Slurm and systemd may send.

    Passing on the second kind would deliver it twice. The witness is an idle child, which only that kills.
    """

    def __init__(self) -> None:
        self._process = _idle_shell("read _")

    def saw(self, number: int) -> bool:
        try:
            returncode = self._process.wait(timeout=0.2)
        except subprocess.TimeoutExpired:
            return False
        self.dismiss()
        self._process = _idle_shell("read _")
        return returncode == -number

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def python_module(name: str, *arguments: str) -> list[str]:
    # -P: a signal.py in the user's folder must not replace our imports.
    return [sys.executable, "-P", "-m", name, *arguments]


def exit_code(returncode: int) -> int:
    """The code a shell would give: 128 plus the signal's number, for a process that a signal ended."""
    return 128 - returncode if returncode < 0 else returncode
