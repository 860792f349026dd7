"""The mpi4py transport."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from syncnorm.comm import placement, shutdown, watchdog
from syncnorm.comm.environment import Launch, claim_rank, detect_launch
from syncnorm.comm.errors import JobError
from syncnorm.comm.job import Job
from syncnorm.comm.status import Status

_YIELDING = 0.02  # seconds of yielding before the first sleep


def started_size() -> int:
    """The size of COMM_WORLD, or 0 if nobody has started MPI."""
    mpi = shutdown.running_mpi()
    return mpi.COMM_WORLD.size if mpi else 0


def load() -> Any:
    """`mpi4py.MPI`, started, and known to hold all the processes that the launcher announced."""
    launch = detect_launch()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise JobError(
            "mpi4py found no MPI library. Load your cluster's MPI module, or run "
            '`pip install "syncnorm[mpich]"`, or start the job with torchrun.'
        ) from error
    if MPI.Is_finalized():
        raise JobError("MPI has been finalized, so the ranks can no longer synchronize.")
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
        shutdown.on_success(MPI.Finalize)
    if launch.uses_mpi and MPI.COMM_WORLD.size != launch.size:
        raise JobError(_explain_isolation(launch, MPI.get_vendor()[0], MPI.COMM_WORLD.size))
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise JobError(
            "MPI was started below MPI_THREAD_SERIALIZED, but a CUDA backward runs on a thread of its own. "
            "Leave mpi4py.rc.thread_level and MPI4PY_RC_THREAD_LEVEL at their defaults."
        )
    return MPI


def _explain_isolation(launch: Launch, vendor: str, size: int) -> str:
    seen = f"{launch.size} processes were started, but {vendor}, which mpi4py loaded, sees a world of {size}."
    if launch.launcher == "srun":
        return (
            f"{seen} srun gave it no PMI to find the others with. Use `srun --mpi=pmi2` for MPICH or "
            "`srun --mpi=pmix` for Open MPI (`srun --mpi=list` shows what there is), or `syncnorm launch`."
        )
    return (
        f"{seen} The mpirun belongs to another MPI. Use `syncnorm launch` or {vendor}'s own mpiexec, or "
        "point MPI4PY_LIBMPI at the library of the mpirun that you want."
    )


class MpiLink:
    def __init__(self, job: "MpiJob", comm: Any) -> None:
        self._job, self._comm = job, comm

    def bind(self, local: np.ndarray, total: np.ndarray) -> Callable[[], object]:
        mpi = self._job.mpi
        buffers = (mpi.buffer(local), mpi.DOUBLE), (mpi.buffer(total), mpi.DOUBLE)
        if self._job.blocking:
            return functools.partial(self._comm.Allreduce, *buffers)
        start, wait = functools.partial(self._comm.Iallreduce, *buffers), self._job.wait
        return lambda: wait(start())


class MpiJob(Job):
    """The ranks of a communicator, numbered as in COMM_WORLD. The first of them keeps the board."""

    transport = "mpi"

    def __init__(self, comm: Any = None) -> None:
        launch = detect_launch()
        if launch.size > 1:
            claim_rank()
            shutdown.guard(launch.rank)
        with watchdog.waiting("waiting for all ranks to start MPI"):
            self.mpi = mpi = load()
            comm = mpi.COMM_WORLD if comm is None else comm
            super().__init__(mpi.COMM_WORLD.rank, world_ranks(comm))
            if mpi.COMM_WORLD.size > 1:
                claim_rank()
                shutdown.guard(self.rank)
            # Private, so that nothing the script sends can match what we do.
            self.comm = comm.Dup()
            machine = self.comm.Split_type(mpi.COMM_TYPE_SHARED)
            self._node = world_ranks(machine)
            cores = machine.allgather(placement.usable_cores())
            self.core_share = placement.core_share(cores[machine.rank], cores)
            machine.Free()
            self._threaded = mpi.Query_thread() == mpi.THREAD_MULTIPLE
            # Blocking and nonblocking collectives do not match each other, so all ranks must choose alike.
            self.blocking = self.comm.allreduce(self._threaded and self.core_share >= 1, mpi.LAND)
        self._reports: dict[int, Status] = {}
        self._sending: list[Any] = []
        self._left = False
        watchdog.watch(self, self._threaded)
        # MPI_Finalize begins by deleting this, so a script that calls it stops the watchdog in time.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=self._on_finalize), None)

    def host_link(self, key: str, members: tuple[int, ...]) -> MpiLink:
        everyone = self.comm.Get_group()
        group = everyone.Incl([self.ranks.index(member) for member in members])
        comm = self.comm.Create_group(group, tag=1 + int(key[-3:], 16))
        group.Free()
        everyone.Free()
        return MpiLink(self, comm)

    def node(self) -> tuple[int, ...]:
        return self._node

    def wait(self, request: Any) -> None:
        """Unlike MPI's own wait, this gives the core to the ranks that it is waiting for."""
        test = request.Test
        if test():
            return
        deadline = time.monotonic() + _YIELDING
        while time.monotonic() < deadline:
            os.sched_yield()
            if test():
                return
        next_tick = time.monotonic() + watchdog.TICK
        while not test():
            time.sleep(0.0005)
            if not self._threaded and time.monotonic() > next_tick:
                watchdog.tick()
                next_tick += watchdog.TICK

    def post(self, status: Status) -> None:
        if self.comm.rank == 0:
            self._reports[self.rank] = status
            return
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending.append(self.comm.Issend(status.encode(), 0))

    def read(self) -> dict[int, Status]:
        envelope = self.mpi.Status()
        # Twice, because a probe that finds nothing is what makes MPI fetch the next message.
        while self.comm.rank == 0 and any(self.comm.Iprobe(tag=0, status=envelope) for _ in range(2)):
            data = bytearray(envelope.count)
            self.comm.Recv(data, envelope.source, tag=0)
            self._reports[self.ranks[envelope.source]] = Status.decode(data)
        return self._reports

    def leave(self) -> None:
        """Sleeps until all ranks are done, however long one of them goes on saving or evaluating."""
        self._left = True
        self._sleep_until(lambda: self.mpi.Request.Testall(self._sending))
        self._sleep_until(self.comm.Ibarrier().Test)

    def _sleep_until(self, done: Callable[[], bool]) -> None:
        while True:
            with watchdog.lock:
                watchdog.tick()
                if done():
                    return
            time.sleep(0.01)

    def _on_finalize(self, *_: object) -> None:
        if not self._left and not shutdown.failing():
            watchdog.finish()
        for channel in self.channels.values():
            channel.failure = JobError("MPI has been finalized, so the ranks can no longer synchronize.")


def world_ranks(comm: Any) -> tuple[int, ...]:
    mpi = sys.modules["mpi4py.MPI"]
    group, world = comm.Get_group(), mpi.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    group.Free()
    world.Free()
    if mpi.UNDEFINED in ranks:
        raise ValueError("process_group holds processes from outside COMM_WORLD")
    return tuple(ranks)
