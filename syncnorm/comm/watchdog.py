"""A thread that samples where this rank is, tells the other ranks, and ends a job that cannot go on."""

import contextlib
import dataclasses
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from syncnorm.comm import shutdown
from syncnorm.comm.errors import RUN_ALONE, name_ranks
from syncnorm.comm.stack import torch_wait
from syncnorm.comm.status import SETTLED, Status, judge

if TYPE_CHECKING:
    from syncnorm.comm.job import Job

TICK = 0.5
QUIET = 1.0  # seconds in one place before the other ranks hear of it, so a healthy step posts nothing
STALL = 60.0

timeout = 1800.0
lock = threading.RLock()  # held for a tick; whoever closes a board takes it first


class _Clock:
    """How long this rank has been in one place. Says so after a minute, and gives up at the timeout."""

    def __init__(self) -> None:
        self.waited = 0.0
        self._next_note = STALL
        self._last = time.monotonic()

    def advance(self) -> None:
        now = time.monotonic()
        # A job that its scheduler suspended has not been waiting.
        self.waited += min(now - self._last, 10 * TICK)
        self._last = now

    def enforce(self, place: str, thread: threading.Thread, absent: str = "") -> None:
        if self.waited >= timeout:
            stack = sys._current_frames().get(thread.ident or 0)
            _end(
                f"Timed out after {timeout:g} s, {place}.{absent} Another rank is stuck or busy, or the "
                f"network is down. If the wait is intended, raise syncnorm.init(timeout=...). {RUN_ALONE}\n"
                + ("".join(traceback.format_stack(stack)) if stack else "")
            )
        if self.waited >= self._next_note:
            self._next_note *= 2
            shutdown.say(
                f"syncnorm: Still {place} after {self.waited:.0f} s.{absent} The job aborts at {timeout:g} s."
            )


class _Watch:
    """This rank's part in one job."""

    def __init__(self, job: "Job", threaded: bool) -> None:
        self.job, self.threaded = job, threaded
        self._seen, self._clock = Status(), _Clock()
        self._posted = Status()
        self._reports: dict[int, tuple[Status, float]] = {}

    def observe(self) -> Status:
        channels = list(self.job.channels.values())
        progress = {channel.key: channel.progress() for channel in channels}
        counts = {key: count for key, (count, _) in progress.items()}
        for channel in channels:
            if stop := channel.late_mismatch():
                return Status("diverged", stop.describe(), counts, channel.key, list(channel.members))
        for channel in channels:
            if stop := progress[channel.key][1]:
                return Status(
                    "exchange", f"waiting in {stop.place}", counts, channel.key, list(channel.members)
                )
        if _finished or not (threading.main_thread().is_alive() or self.job.thread.is_alive()):
            return Status("finished", "finished", counts)
        if waiting := torch_wait(threading.main_thread()):
            return Status(*waiting, counts)
        return Status(counts=counts)

    def tick(self, use_board: bool) -> None:
        status = self.observe()
        if status != self._seen and not status.state == self._seen.state == "diverged":
            self._seen, self._clock = status, _Clock()
        self._clock.advance()
        status = dataclasses.replace(status, waited=self._clock.waited)
        if use_board:
            self._post(status)
            if self._posted.state != "running" and (verdict := judge(self._fresh_reports(), self.job.ranks)):
                _end(verdict)
        if status.state == "diverged" and status.waited >= 2 * SETTLED:
            _end(judge({self.job.rank: status}, self.job.ranks) or "")  # the judging rank is silent
        if status.state == "exchange":
            self._clock.enforce(status.place, self.job.thread, self._absent(status))

    def _post(self, status: Status) -> None:
        if status.state == "running" or (
            status.state not in ("finished", "diverged") and status.waited < QUIET
        ):
            status = Status()
        elif status.state == "finished":
            status = dataclasses.replace(status, waited=0.0)
        if status != self._posted:
            self.job.post(status)
            self._posted = status

    def _fresh_reports(self) -> dict[int, Status]:
        """A waiting rank reports at every tick. One that falls silent may have moved on."""
        now = time.monotonic()
        for rank, status in self.job.read().items():
            if rank not in self._reports or self._reports[rank][0] != status:
                self._reports[rank] = status, now
        return {
            rank: status
            for rank, (status, heard) in self._reports.items()
            if status.state in ("finished", "diverged") or now - heard < 4 * TICK
        }

    def _absent(self, status: Status) -> str:
        now = time.monotonic()
        present = {
            rank
            for rank, (other, heard) in self._reports.items()
            if other.channel == status.channel and now - heard < 4 * TICK
        }
        absent = set(status.members) - present
        return f" No word from {name_ranks(absent)}." if present and absent else ""


_watches: list[_Watch] = []
_steps: list[tuple[str, threading.Thread, _Clock]] = []
_finished = False
_thread: threading.Thread | None = None
_stop = threading.Event()


def watch(job: "Job", threaded: bool = True) -> None:
    """Without `threaded`, only the thread that calls `tick` may use the job's board."""
    _start()
    _watches.append(_Watch(job, threaded))


def unwatch(job: "Job") -> None:
    with lock:
        _watches[:] = [watch for watch in _watches if watch.job is not job]


@contextlib.contextmanager
def waiting(place: str) -> Iterator[None]:
    """Puts the timeout on a collective step that is not an exchange."""
    _start()
    step = (place, threading.current_thread(), _Clock())
    _steps.append(step)
    try:
        yield
    finally:
        _steps.remove(step)


def tick() -> None:
    with lock:
        if shutdown.failing():
            return
        for watch in list(_watches):
            watch.tick(watch.threaded or threading.current_thread() is not _thread)
        for place, thread, clock in list(_steps):
            clock.advance()
            clock.enforce(place, thread)


def finish() -> None:
    """This rank will enter no more exchanges. Says so, once the device has run those it was given."""
    global _finished
    _finished = True
    tick()
    while any(watch.observe().state != "finished" for watch in list(_watches)) and not shutdown.failing():
        time.sleep(0.01)
        tick()
    tick()
    for watch in list(_watches):
        watch.job.leave()
        unwatch(watch.job)
    _stop.set()
    if _thread:
        _thread.join()


def _start() -> None:
    global _thread
    if _thread is None:
        _thread = threading.Thread(target=_run, name="syncnorm watchdog", daemon=True)
        _thread.start()
        shutdown.on_success(finish)


def _run() -> None:
    while not _stop.wait(TICK):
        tick()


def _end(reason: str) -> NoReturn:
    shutdown.say(f"syncnorm: {reason}")
    shutdown.abort(1)


def _forget() -> None:
    global lock, _thread
    lock, _thread = threading.RLock(), None
    _watches.clear()
    _steps.clear()


os.register_at_fork(after_in_child=_forget)
