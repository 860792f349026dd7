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
from syncnorm.comm.verdict import Status, judge

TICK = 0.25
SETTLED = 3.0  # seconds in one place before the other ranks hear of it, so a healthy step posts nothing
STALL = 60.0  # seconds in one place before the user hears of it

timeout = 1800.0

Fault = Callable[[], str | None]  # polled for a reason to end the job


def patience() -> timedelta:
    """A timeout for torch.distributed: longer than that of the watchdog, which has more to say."""
    return timedelta(seconds=timeout + 30)


def _start(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="syncnorm watchdog", daemon=True)
    thread.start()
    return thread


def _end(reason: str, pause: float = 0) -> NoReturn:
    shutdown.say(f"syncnorm: {reason}")
    time.sleep(pause)
    shutdown.abort(1)


class _Clock:
    """How long this rank has been in one place."""

    def __init__(self) -> None:
        self.waited, self._next_note = 0.0, STALL
        self._last, self._cpu_time = time.monotonic(), time.process_time()

    def advance(self) -> None:
        last, self._last = self._last, time.monotonic()
        self.waited += min(self._last - last, 2)  # a job that was suspended has not been waiting

    def idle(self) -> bool:
        return time.process_time() - self._cpu_time < 0.15 * self.waited

    def enforce(self, place: str, remark: str) -> None:
        if self.waited >= timeout:
            faulthandler.dump_traceback(2)
            _end(
                f"Timed out after {timeout:g} s, {place}.{remark} Another rank is stuck or busy, or the "
                f"network is down. If the wait is intended, raise syncnorm.init(timeout=...). {RUN_ALONE}"
            )
        if self.waited >= self._next_note:
            self._next_note *= 2
            shutdown.say(
                f"syncnorm: Still {place} after {self.waited:.0f} s.{remark} The job aborts at {timeout:g} s."
            )


@contextlib.contextmanager
def waiting(place: str, fault: Fault = lambda: None) -> Iterator[None]:
    """Puts the timeout on a collective step that is not an exchange."""

    def run(clock: _Clock) -> None:
        while not done.wait(TICK):
            clock.advance()
            clock.enforce(place, "")
            if clock.waited >= SETTLED and (reason := fault()):
                _end(reason)

    done = threading.Event()
    _start(run, _Clock())
    try:
        yield
    finally:
        done.set()


@functools.lru_cache(1)
def _collectives(_progress: object) -> dict[str, list[tuple[int, str]]]:
    """The default process group's, from torch's flight recorder. Reading that is slow, hence the cache."""
    return _compat.default_group_collectives()


class Watch:
    """This rank's part in one job. Reports go through a store, apart from the channels that may be stuck.

    A second thread talks to that store, so that a dead network cannot stop the first one's clock.
    """

    def __init__(self, job: Job, connect: Callable[[], dist.Store], fault: Fault = lambda: None) -> None:
        self.job, self.finished, self._tell = job, False, False
        self._status = Status()
        self._reports: dict[int, Status] = {}
        self._closed = threading.Event()
        self._threads = _start(self._sample, fault), _start(self._report, connect)

    def close(self, tell: bool = False) -> None:
        """With `tell`, the others first hear that this rank has finished."""
        self.finished, self._tell = True, tell
        self._closed.set()
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(2)

    def _progress(self) -> dict[str, Any]:
        return {key: channel.progress() for key, channel in list(self.job.channels.items())}

    def _sample(self, fault: Fault) -> None:
        seen, clock = None, _Clock()
        while not self._closed.wait(TICK) and not shutdown.exit_code:
            if reason := fault():
                _end(reason, pause=2)  # each rank names its own place
            progress = self._progress()
            if seen != (seen := (progress, _compat.collective_progress())):
                clock = _Clock()
            clock.advance()
            self._status = self._observe(clock.idle()) if clock.waited >= SETTLED else Status()
            for key, (_, stop) in progress.items():
                if stop:
                    clock.enforce(f"waiting in {stop.place}", self._absent(key))

    def _observe(self, idle: bool = False) -> Status:
        progress, collectives = self._progress(), _collectives(_compat.collective_progress())
        counts = {key: count for key, (count, _) in progress.items()}
        counts |= {key: log[-1][0] for key, log in collectives.items() if log}
        main = threading.main_thread()
        others = {thread.ident for thread in threading.enumerate() if not thread.daemon} - {main.ident}
        threaded = any(self.job.channels[key].thread in others for key in progress)
        on_main = main.is_alive() and not threaded
        for key, (number, stop) in progress.items():
            if stop:
                members = self.job.channels[key].members
                return Status(
                    "waiting", counts, f"waiting in {stop.place}", key, number, members, "", on_main
                )
        if self.finished:
            return Status("finished", counts)
        world = dist.group.WORLD
        pending = ((key, number, name) for key, log in collectives.items() for number, name in log if name)
        for key, number, name in pending if world and world.size() == len(self.job.ranks) else ():
            # A rank that computes has only started the collective. Waiting for NCCL looks like computing.
            if idle or key == "nccl":
                place = f"waiting in torch.distributed's {name}"
                return Status("waiting", counts, place, key, number, self.job.ranks, name, on_main)
        return Status() if main.is_alive() or threaded else Status("lingering", counts)

    def _absent(self, key: str) -> str:
        there = {rank for rank, status in self._reports.items() if status.channel == key} | {self.job.rank}
        absent = set(self.job.channels[key].members) - there
        return f" No word from {name_ranks(absent)}." if absent and self.job.rank == self.job.ranks[0] else ""

    def _report(self, connect: Callable[[], dist.Store]) -> None:
        store, sent, closed = functools.cache(connect), Status(), False
        while not closed:
            closed = self._closed.wait(TICK)
            status = self._status if not closed else self._observe() if self._tell else sent
            status = Status("failed", status.counts) if shutdown.exit_code else status
            try:
                if status != sent:
                    store().set(str(self.job.rank), json.dumps(sent := status))
                if closed or shutdown.exit_code or status.state == "running":
                    continue
                self._reports = self._read(store())
            except dist.DistError:
                if closed or shutdown.exit_code or self.job.transport == "mpi":
                    return
                # Without torchrun, the store lives in rank 0 and ends with it.
                self._reports = {0: Status("finished")}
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
