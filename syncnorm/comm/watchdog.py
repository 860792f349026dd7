"""Threads that sample where this rank is, tell the other ranks, and end a job that cannot go on."""

import contextlib
import faulthandler
import functools
import json
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from syncnorm import _compat
from syncnorm.comm import shutdown
from syncnorm.comm.errors import RUN_ALONE, name_ranks
from syncnorm.comm.job import Job
from syncnorm.comm.verdict import Status, judge, observe

TICK = 0.25
SETTLED = 3.0  # seconds in one place before the other ranks hear of it, so a healthy step posts nothing
STALL = 60.0  # seconds in one place before the user hears of it

timeout = 1800.0

Fault = Callable[[], str | None]  # polled for a reason to end the job
_Thread = functools.partial(threading.Thread, name="syncnorm watchdog", daemon=True)


def patience() -> timedelta:
    """A timeout for torch.distributed: longer than that of the watchdog, which has more to say."""
    return timedelta(seconds=timeout + 30)


def _end(reason: str, pause: float = 0) -> NoReturn:
    shutdown.say(f"syncnorm: {reason}")
    time.sleep(pause)
    shutdown.abort(1)


class _Clock:
    """How long this rank has been in one place."""

    def __init__(self) -> None:
        self.waited, self._next_note = 0.0, STALL
        self._last, self._cpu_time = time.monotonic(), time.process_time()

    def idle(self) -> bool:
        return time.process_time() - self._cpu_time < 0.15 * self.waited

    def advance(self, wait: str, remark: str = "") -> None:
        """`wait` is empty for a rank that waits for no other, and so may take any time."""
        last, self._last = self._last, time.monotonic()
        self.waited += min(self._last - last, 2)  # a job that was suspended has not been waiting
        if wait and self.waited >= timeout:
            faulthandler.dump_traceback(2)
            _end(
                f"Timed out after {timeout:g} s, {wait}.{remark} Another rank is stuck or busy, or the "
                f"network is down. If the wait is intended, raise syncnorm.init(timeout=...). {RUN_ALONE}"
            )
        if wait and self.waited >= self._next_note:
            self._next_note *= 2
            shutdown.say(
                f"syncnorm: Still {wait} after {self.waited:.0f} s.{remark} The job aborts at {timeout:g} s."
            )


@contextlib.contextmanager
def waiting(wait: str, fault: Fault = lambda: None) -> Iterator[None]:
    """Puts the timeout on a collective step that is not an exchange."""

    def run(clock: _Clock) -> None:
        while not done.wait(TICK):
            clock.advance(wait)
            if clock.waited >= SETTLED and (reason := fault()):
                _end(reason)

    done = threading.Event()
    _Thread(target=run, args=[_Clock()]).start()
    try:
        yield
    finally:
        done.set()


class Watch:
    """This rank's part in one job. Reports go through a store, apart from the channels that may be stuck.

    A second thread talks to that store, so that a dead network cannot stop the first one's clock.
    """

    def __init__(self, job: Job, connect: Callable[[], dist.Store], fault: Fault = lambda: None) -> None:
        self.job, self.finished, self._tell = job, False, False
        self._clock, self._closed = _Clock(), threading.Event()
        self._reports: dict[int, Status] = {}
        self._threads = []
        if len(job.ranks) > 1:
            shutdown.guard(job.rank)
            self._threads = [
                _Thread(target=self._time, args=[fault]),
                _Thread(target=self._report, args=[connect]),
            ]
        for thread in self._threads:
            thread.start()

    def close(self, tell: bool = False) -> None:
        """With `tell`, the others first hear that this rank has finished."""
        self.finished, self._tell = True, tell
        self._closed.set()
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(2)

    def _time(self, fault: Fault) -> None:
        seen = None
        while not self._closed.wait(TICK) and not shutdown.exit_code:
            if reason := fault():
                _end(reason, pause=2)  # each rank names its own place
            progress = {key: channel.progress() for key, channel in list(self.job.channels.items())}
            if seen != (seen := (progress, _compat.collective_progress())):
                self._clock = _Clock()
            waits = (
                (f"waiting in {stop.place}", self._absent(key)) for key, (_, stop) in progress.items() if stop
            )
            self._clock.advance(*next(waits, ("", "")))

    def _absent(self, key: str) -> str:
        there = {rank for rank, status in self._reports.items() if status.channel == key} | {self.job.rank}
        absent = set(self.job.channels[key].members) - there
        return f" No word from {name_ranks(absent)}." if absent and self.job.rank == self.job.ranks[0] else ""

    def _report(self, connect: Callable[[], dist.Store]) -> None:
        store, sent, ending = functools.cache(connect), Status(), False
        while not ending:
            ending = self._closed.wait(TICK) or bool(shutdown.exit_code)
            if ending and not (self._tell or shutdown.exit_code):
                return
            settled = ending or self._clock.waited >= SETTLED
            status = observe(self.job, self.finished, self._clock.idle()) if settled else Status()
            try:
                if status != sent:
                    store().set(str(self.job.rank), json.dumps(sent := status))
                self._reports = {} if ending or status.state == "running" else self._read(store())
            except dist.DistError:
                if ending or self.job.transport == "mpi":
                    return
                self._reports = {0: Status("finished")}  # without torchrun, the store ends with rank 0
            if verdict := judge(self._reports | {self.job.rank: status}):
                _end(verdict)

    def _read(self, store: Any) -> dict[int, Status]:
        """The first rank judges, so that traffic grows linearly. Once it has gone, the others do."""

        def read(ranks: tuple[int, ...]) -> dict[int, Status]:
            keys = [str(rank) for rank in ranks]
            for key in () if store.check(keys) else keys:
                store.append(key, "")  # reading a missing key would block
            texts = zip(ranks, store.multi_get(keys), strict=True)
            return {rank: Status(*json.loads(text)) for rank, text in texts if text}

        first = self.job.ranks[0]
        state = read((first,)).get(first, Status()).state
        gone = state == "failed" or (state == "finished" and self.job.transport != "mpi")
        return read(self.job.ranks) if gone or self.job.rank == first else {}
