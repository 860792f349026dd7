"""A thread that samples where this rank is, tells the other ranks, and ends a job that cannot go on."""

import contextlib
import dataclasses
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, NoReturn

from syncnorm.comm import shutdown
from syncnorm.comm.errors import RUN_ALONE, explain_divergence, name_ranks
from syncnorm.comm.stack import torch_wait
from syncnorm.comm.status import GONE, SETTLED, Status, judge

if TYPE_CHECKING:
    from syncnorm.comm.job import Job

TICK = 0.5
QUIET = 1.0  # seconds in one place before the other ranks hear of it, so a healthy step posts nothing
STALL = 60.0  # seconds in one place before the user hears of it

timeout = 1800.0


def patience() -> timedelta:
    """A timeout for torch.distributed: longer than that of the watchdog, which has more to say."""
    return timedelta(seconds=timeout + 30)


class _Clock:
    """How long this rank has been in one place."""

    def __init__(self) -> None:
        self.waited = 0.0
        self._next_note = STALL
        self._last = time.monotonic()

    def advance(self) -> None:
        now = time.monotonic()
        self.waited += min(now - self._last, 4 * TICK)  # a job that was suspended has not been waiting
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

    def __init__(self, job: "Job") -> None:
        self.job = job
        self._seen, self._clock = Status(), _Clock()
        self._heard: dict[int, tuple[Status, float]] = {}

    def observe(self) -> Status:
        channels = list(self.job.channels.values())
        progress = {channel.key: channel.progress() for channel in channels}
        counts = {key: count for key, (count, _) in progress.items()}
        for channel in channels:
            if stop := channel.late_mismatch():
                return Status("diverged", stop.describe(), {}, channel.key, list(channel.members))
        for channel in channels:
            if stop := progress[channel.key][1]:
                return Status("exchange", f"waiting in {stop.place}", counts, channel.key, [*channel.members])
        if _finished or not (threading.main_thread().is_alive() or self.job.thread.is_alive()):
            return Status("finished", "finished", counts)
        return Status(*torch_wait(threading.main_thread()), counts)

    def tick(self) -> None:
        status = self.observe()
        if status != self._seen:
            self._seen, self._clock = status, _Clock()
        self._clock.advance()
        if status.state != "finished":
            status = dataclasses.replace(status, waited=self._clock.waited)
        quiet = status.state not in ("finished", "diverged") and status.waited < QUIET
        self.job.board.post(Status() if quiet or status.state == "running" else status)

        reports = self._fresh_reports() | {self.job.rank: status}
        if verdict := judge(reports, self.job.ranks):
            _end(verdict)
        if status.state == "diverged" and status.waited >= 2 * SETTLED:
            _end(explain_divergence({self.job.rank: status.place}))  # the first rank has not spoken for all
        if status.state == "exchange":
            self._clock.enforce(status.place, self.job.thread, self._absent(status, reports))

    def _fresh_reports(self) -> dict[int, Status]:
        """A waiting rank reports anew at every tick. One that falls silent may have moved on."""
        now = time.monotonic()
        for rank, status in self.job.reports().items():
            if rank not in self._heard or self._heard[rank][0] != status:
                self._heard[rank] = status, now
        return {
            rank: status
            for rank, (status, when) in self._heard.items()
            if status.state in (*GONE, "diverged") or now - when < 4 * TICK
        }

    def _absent(self, status: Status, reports: dict[int, Status]) -> str:
        absent = set(status.members) - {rank for rank in reports if reports[rank].channel == status.channel}
        return f" No word from {name_ranks(absent)}." if absent and self.job.rank == self.job.ranks[0] else ""


_watches: list[_Watch] = []
_steps: list[tuple[str, threading.Thread, _Clock]] = []
_finished = False
_thread: threading.Thread | None = None
_stop = threading.Event()


def watch(job: "Job") -> None:
    _start()
    _watches.append(_Watch(job))


def unwatch(job: "Job") -> None:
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


def finish() -> None:
    """This rank will enter no more exchanges. Leaves its jobs, the latest first."""
    global _finished
    _finished = True
    for watch in _watches[::-1]:
        watch.job.leave()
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
    # A failing rank has its own error to show, and must not be reported as finished.
    while not _stop.wait(TICK) and not shutdown.failing():
        for watch in list(_watches):
            watch.tick()
        for place, thread, clock in list(_steps):
            clock.advance()
            clock.enforce(place, thread)


def _end(reason: str) -> NoReturn:
    shutdown.say(f"syncnorm: {reason}")
    shutdown.abort(1)


def _forget() -> None:
    global _thread
    _thread = None
    _watches.clear()
    _steps.clear()


os.register_at_fork(after_in_child=_forget)
