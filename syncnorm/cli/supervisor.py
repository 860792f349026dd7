"""Watches over a running job: passes signals on, ends it when a rank fails, and leaves nothing behind."""

import contextlib
import glob
import math
import os
import re
import signal
import threading
import time
from io import BufferedReader
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2
from subprocess import DEVNULL, PIPE

import psutil

from syncnorm.cli.output import say, write_all
from syncnorm.cli.process import Guarded, catch, exit_code
from syncnorm.cli.task import REPORT

_PATIENCE = 3  # seconds for the starter to end a failed job by itself, and then to remove its files
_MPICH_FILES = "/dev/shm/mpich_shm_*"
_CARRIER_NOTICE = re.compile(rb"^\S+: Forwarding signal \d+ to job\n", re.MULTILINE)  # names the wrong one


class Supervisor:
    def __init__(self, ranks: int, carriers: dict[int, int], grace: float) -> None:
        self._ranks, self._carriers, self._grace = ranks, carriers, grace
        self._codes: dict[int, int] = {}  # by rank, in the order in which they ended
        self._stop: int | None = None
        self._stopped_at = self._deadline = self._upset_at = math.inf

    def run(self, command: list[str]) -> int:
        """The job's exit code: that of the first rank to fail."""
        under_nohup, others_files = signal.getsignal(SIGHUP) == signal.SIG_IGN, set(glob.glob(_MPICH_FILES))
        arrived = catch(SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGHUP)
        if under_nohup:  # ignoring it again displaces the handler that loading UCX installs
            signal.signal(SIGHUP, signal.SIG_IGN)
        starter = Guarded(command, patience=_PATIENCE, env=os.environ, stdin=_input(), stderr=PIPE)
        relay = threading.Thread(target=self._relay, args=[starter.stderr], daemon=True)
        relay.start()
        while starter.poll() is None and time.monotonic() < min(self._deadline, self._upset_at + _PATIENCE):
            while arrived:
                self._act(starter, arrived.pop(0))
            time.sleep(0.02)
        if starter.returncode is not None:
            relay.join(_PATIENCE)
        code = self._outcome(starter.returncode)  # what ranks report from here on is our own doing
        members = psutil.Process().children(recursive=True)
        starter.end(_PATIENCE)
        _signal_all(members, SIGKILL)
        relay.join(_PATIENCE)
        signal.signal(SIGINT, signal.SIG_IGN)  # an exiting Python drops its handlers
        _remove_unmapped(set(glob.glob(_MPICH_FILES)) - others_files)
        return code

    def _outcome(self, returncode: int | None) -> int:
        if failure := next(filter(None, self._codes.copy().values()), 0):
            return failure
        if len(self._codes) == self._ranks:
            return 0
        if self._upset_at < math.inf:
            say("ending the job, because a rank left by os._exit while others were still running")
            return 1
        if returncode is None:
            say("killing the ranks that have not stopped")
        return 128 + self._stop if self._stop and returncode != 0 else exit_code(returncode or 0)

    def _act(self, starter: Guarded, number: int) -> None:
        now, meant = time.monotonic(), SIGTERM if number == SIGHUP else number
        if number == SIGTSTP:
            members = psutil.Process().children(recursive=True)
            _signal_all([*members, psutil.Process()], signal.SIGSTOP)
            _signal_all(members, signal.SIGCONT)
        elif number in (SIGUSR1, SIGUSR2):
            starter.pass_on(self._carriers.get(meant, meant))
        elif number == SIGQUIT or (number == SIGINT and now > self._stopped_at + 0.5):  # wrappers repeat it
            self._stop, self._deadline = number, now
        elif self._stop is None:
            self._stop, self._stopped_at, self._deadline = number, now, now + self._grace
            starter.pass_on(self._carriers.get(meant, meant))
            say(f"{signal.strsignal(number)}: the ranks have {self._grace:g} s to stop; Ctrl-C ends them now")

    def _relay(self, stream: BufferedReader) -> None:
        tail = b""
        while data := os.read(stream.fileno(), 2**16):
            for report in REPORT.finditer(tail + data):  # one that arrives in two pieces is read, but shown
                rank, code, cause, job = report.groups()
                if int(job) != os.getpid():
                    continue
                self._codes[int(rank)] = int(code)
                if int(code) or cause:
                    self._upset_at = min(self._upset_at, time.monotonic())
                else:
                    data = data.replace(report[0], b"")
                if len(self._codes) == self._ranks and not any(self._codes.values()):
                    self._upset_at = math.inf  # os._exit was only how the script ends
            tail = (tail + data)[-400:]
            write_all(2, _CARRIER_NOTICE.sub(b"", data))


def _input() -> int | None:
    """Our standard input, unless it is a terminal that belongs to the foreground."""
    with contextlib.suppress(OSError):
        return DEVNULL if os.tcgetpgrp(0) != os.getpgrp() else None
    return None


def _signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _remove_unmapped(files: set[str]) -> None:
    """MPICH keeps a file in /dev/shm until MPI_Finalize, which a failed job never reaches."""
    time.sleep(0.5 if files else 0)  # for the killed ranks to go
    for maps in Path("/proc").glob("[0-9]*/maps") if files else ():  # other jobs have theirs mapped
        with contextlib.suppress(OSError):
            files -= set(maps.read_text(errors="replace").split())
    for name in files:
        with contextlib.suppress(OSError):
            if os.stat(name).st_uid == os.getuid():
                os.unlink(name)
