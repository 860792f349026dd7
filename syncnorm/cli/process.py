"""A child process that cannot outlive its parent, and whose own children cannot outlive it."""

import contextlib
import os
import signal
import sys
import time
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any

# The read returns when the owner's end of the pipe closes, which even SIGKILL brings about.
_SWEEP = 'trap "" HUP INT TERM USR1 USR2; read _; kill -s TERM -- "-$1" && sleep "$2"; kill -s KILL -- "-$1"'


def _idle_shell(script: str, *arguments: str) -> Popen[bytes]:
    command = ["/bin/sh", "-c", script, "syncnorm", *arguments]
    return Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)


class Guarded(Popen[bytes]):
    """Runs in a session of its own, so it gets only the signals that its owner passes on.

    If the owner dies, the child's process group is terminated, and killed `patience` seconds later.
    """

    def __init__(self, command: list[str], *, patience: int, **options: Any) -> None:
        super().__init__(command, start_new_session=True, **options)
        self._sweeper = _idle_shell(_SWEEP, str(self.pid), str(patience))
        self._witness = _idle_shell("read _")

    def pass_on(self, number: int) -> None:
        """Unless the child has had it: Slurm and systemd signal all descendants, which ends the witness."""
        try:
            self._witness.wait(0.2)
            self._witness = _idle_shell("read _")
        except TimeoutExpired:
            self.send_signal(number)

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
        for shell in self._sweeper, self._witness:
            shell.kill()
            shell.communicate()


def catch(*numbers: int) -> list[int]:
    """The list that these signals go to from now on."""
    arrived: list[int] = []
    for number in numbers:
        signal.signal(number, lambda number, _: arrived.append(number))
    return arrived


def python_module(*arguments: str) -> list[str]:
    # -P: a signal.py in the user's folder must not replace our imports.
    return [sys.executable, "-P", "-m", *arguments]


def exit_code(returncode: int) -> int:
    """The code a shell would give: 128 plus the signal's number, for a process that a signal ended."""
    return 128 - returncode if returncode < 0 else returncode
