"""The mpi4py transport."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist

from syncnorm.comm import placement, shutdown, watchdog
from syncnorm.comm.board import Board
from syncnorm.comm.environment import claim_rank, detect_launch
from syncnorm.comm.job import Job
from syncnorm.comm.mpi_library import FINALIZED, load, world_ranks
from syncnorm.comm.rendezvous import Rendezvous

_YIELDING = 0.02  # seconds of yielding before the first sleep


def _wait(done: Callable[[], bool]) -> None:
    """Unlike MPI's own wait, this gives the core to the ranks that it is waiting for."""
    if done():
        return
    deadline = time.monotonic() + _YIELDING
    while not done():
        if time.monotonic() < deadline:
            os.sched_yield()
        else:
            time.sleep(0.0005)


class MpiLink:
    def __init__(self, mpi: Any, comm: Any, blocking: bool) -> None:
        self._mpi, self._comm, self._blocking = mpi, comm, blocking

    def bind(self, local: np.ndarray, total: np.ndarray) -> Callable[[], object]:
        buffers = [(self._mpi.buffer(array), self._mpi.DOUBLE) for array in (local, total)]
        if self._blocking:
            return functools.partial(self._comm.Allreduce, *buffers)
        start = functools.partial(self._comm.Iallreduce, *buffers)
        return lambda: _wait(start().Test)


class MpiJob(Job):
    """The ranks of a communicator, by default COMM_WORLD, and numbered as in COMM_WORLD."""

    transport = "mpi"

    def __init__(self, comm: Any = None) -> None:
        launch = detect_launch()
        if launch.size > 1:
            shutdown.guard(launch.rank)
        with watchdog.waiting("waiting for all ranks to start MPI"):
            self._mpi = mpi = load()
            comm = mpi.COMM_WORLD if comm is None else comm
            super().__init__(mpi.COMM_WORLD.rank, world_ranks(comm))
            if mpi.COMM_WORLD.size > 1:
                claim_rank()
                shutdown.guard(self.rank)
            self._comm = comm.Dup()  # private, so that nothing the script sends can match what we do
            machine = self._comm.Split_type(mpi.COMM_TYPE_SHARED)
            self._node = world_ranks(machine)
            cores = machine.allgather(placement.usable_cores())
            self.core_share = placement.core_share(cores[machine.rank], cores)
            self.rendezvous = Rendezvous(self._comm, machine.rank)
            machine.Free()
            # Blocking and nonblocking collectives do not match each other, so all ranks must choose alike.
            self.blocking = self._comm.allreduce(self._prefers_blocking(), mpi.LAND)
        self.board = Board(self._connect_board, self.rank, self.ranks)
        self._left = False
        watchdog.watch(self)
        # MPI_Finalize begins by deleting this, which tells us of a script that calls it itself.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=self._on_finalize), None)

    def _prefers_blocking(self) -> bool:
        """A blocking allreduce spins, which starves ranks that share a core. Otherwise it is the faster,
        except on MPICH at THREAD_MULTIPLE."""
        mpi = self._mpi
        slow = mpi.get_vendor()[0] == "MPICH" and mpi.Query_thread() == mpi.THREAD_MULTIPLE
        return self.core_share >= 1 and not slow

    def _connect_board(self) -> dist.Store:
        return dist.PrefixStore("syncnorm/board", self.rendezvous.connect())

    def host_link(self, key: str, members: tuple[int, ...]) -> MpiLink:
        everyone = self._comm.Get_group()
        group = everyone.Incl([self.ranks.index(member) for member in members])
        # Ranks that come to different groups at once must not meet, so each group has a tag of its own.
        comm = self._comm.Create_group(group, tag=int(key[-4:], 16) % 2**15)
        group.Free()
        everyone.Free()
        return MpiLink(self._mpi, comm, self.blocking)

    def node(self) -> tuple[int, ...]:
        return self._node

    def leave(self) -> None:
        """Sleeps until all ranks are done, however long one of them goes on saving or evaluating."""
        self._left = True
        everyone_done = self._comm.Ibarrier()
        while not everyone_done.Test():
            time.sleep(0.005)
        watchdog.unwatch(self)
        self.board.close()
        self._comm.Barrier()  # the store ends with the first rank, so no board may still be using it

    def _on_finalize(self, *_: object) -> None:
        if not self._left and not shutdown.failing():
            watchdog.finish()
        for channel in self.channels.values():
            channel.close(FINALIZED)
