"""Watches over a running job: passes signals on, ends it when a rank fails, and leaves nothing behind."""

import contextlib
import glob
import math
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import psutil

from syncnorm.cli.output import say, write_all
from syncnorm.cli.process import Guarded, Witness, exit_code
from syncnorm.cli.task import REPORT

_LAST_WORDS_SECONDS = 3  # after a rank fails, for the starter to end the job by itself
_CLEANUP_SECONDS = 3  # for mpiexec to remove its files
_MPICH_FILES = "/dev/shm/mpich_shm_*"
_CARRIER_NOTICE = re.compile(rb"^\S+: Forwarding signal \d+ to job\n", re.MULTILINE)  # names the wrong one


@contextlib.contextmanager
def _removing_mpich_files() -> Iterator[None]:
    """MPICH keeps a file in /dev/shm until MPI_Finalize, which a failed job never reaches."""
    before = set(glob.glob(_MPICH_FILES))
    yield
    left = set(glob.glob(_MPICH_FILES)) - before
    time.sleep(0.5 if left else 0)  # for the killed ranks to go
    for maps in Path("/proc").glob("[0-9]*/maps") if left else ():  # other jobs have theirs mapped
        with contextlib.suppress(OSError):
            left -= set(maps.read_text(errors="replace").split())
    for name in left:
        with contextlib.suppress(OSError):
            if os.stat(name).st_uid == os.getuid():
                os.unlink(name)


class Supervisor:
    def __init__(self, ranks: int, carriers: dict[signal.Signals, signal.Signals], grace: float) -> None:
        self._ranks, self._carriers, self._grace = ranks, carriers, grace
        self._succeeded: set[int] = set()
        self._signals: list[signal.Signals] = []
        self._stop: signal.Signals | None = None
        self._stopped_at = self._deadline = self._left_at = math.inf
        self._failure: int | None = None
        self._catch_signals()
        self._witness = Witness()

    @_removing_mpich_files()
    def run(self, command: list[str], environment: dict[str, str]) -> int:
        """The job's exit code: that of the first rank to fail."""
        starter = Guarded(
            command, patience=_CLEANUP_SECONDS, env=environment, stdin=_input(), stderr=subprocess.PIPE
        )
        assert starter.stderr
        relay = threading.Thread(target=self._relay, args=[starter.stderr.fileno()], daemon=True)
        relay.start()
        while starter.poll() is None and time.monotonic() < self._deadline:
            while self._signals:
                self._act(starter, self._signals.pop(0))
            if len(self._succeeded) < self._ranks and time.monotonic() > self._left_at + _LAST_WORDS_SECONDS:
                say("ending the job, because a rank left by os._exit while others were still running")
                self._failure, self._deadline = self._failure or 1, 0
            time.sleep(0.02)
        forced = starter.returncode is None
        if forced and self._failure is None:
            say("killing the ranks that have not stopped")
        failure = self._failure
        self._witness.dismiss()
        members = psutil.Process().children(recursive=True)
        starter.end(_CLEANUP_SECONDS)
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        relay.join(_CLEANUP_SECONDS)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # an exiting Python drops its handlers
        if forced:  # what ranks report from here on is our own doing
            return failure or 128 + (self._stop or signal.SIGKILL)
        if self._failure is None and self._stop and starter.returncode:
            return 128 + self._stop
        if self._failure is None and self._left_at < math.inf:  # mpiexec may call that a success or not
            return int(len(self._succeeded) < self._ranks)
        return self._failure or exit_code(starter.returncode)

    def _catch_signals(self) -> None:
        def note(number: int, _: FrameType | None) -> None:
            self._signals.append(signal.Signals(number))

        for name in ("SIGINT", "SIGTERM", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTSTP"):
            signal.signal(getattr(signal, name), note)
        # Under nohup, ignoring again also displaces the handler that loading UCX installs.
        ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        signal.signal(signal.SIGHUP, signal.SIG_IGN if ignored else note)

    def _act(self, starter: Guarded, number: signal.Signals) -> None:
        now = time.monotonic()
        if number == signal.SIGTSTP:
            _suspend()
        elif number in (signal.SIGUSR1, signal.SIGUSR2):
            self._pass_on(starter, number)
        elif number == signal.SIGQUIT:
            self._stop, self._deadline = number, now
        elif self._stop is None:
            self._stop, self._stopped_at = number, now
            self._deadline = min(self._deadline, now + self._grace)
            self._pass_on(starter, signal.SIGTERM if number == signal.SIGHUP else number)
            say(f"{number.name}: the ranks have {self._grace:g} s to stop; Ctrl-C ends them now")
        elif number == signal.SIGINT and now > self._stopped_at + 0.5:  # wrappers repeat one key press
            self._deadline = now

    def _pass_on(self, starter: Guarded, number: signal.Signals) -> None:
        if not self._witness.saw(number):
            starter.send_signal(self._carriers.get(number, number))

    def _relay(self, descriptor: int) -> None:
        tail = b""
        while data := os.read(descriptor, 2**16):
            # A report that arrives in two pieces is read, but shown.
            for report in REPORT.finditer(tail + data):
                rank, code, cause, job = report.groups()
                if int(job) == os.getpid() and not int(code):
                    self._succeeded.add(int(rank))
                    self._left_at = min(self._left_at, time.monotonic() if cause else math.inf)
                    data = data if cause else data.replace(report[0], b"")
                elif int(job) == os.getpid() and self._failure is None:
                    self._failure = int(code)
                    self._deadline = min(self._deadline, time.monotonic() + _LAST_WORDS_SECONDS)
            tail = (tail + data)[-400:]
            write_all(2, _CARRIER_NOTICE.sub(b"", data))


def _input() -> int | None:
    """Our standard input, unless it is a terminal that belongs to the foreground."""
    with contextlib.suppress(OSError):
        if os.tcgetpgrp(0) != os.getpgrp():
            return subprocess.DEVNULL
    return None


def _suspend() -> None:
    members = psutil.Process().children(recursive=True)
    for group, action in ((members, "suspend"), ([psutil.Process()], "suspend"), (members, "resume")):
        for member in group:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(member, action)()
