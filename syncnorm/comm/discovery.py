"""Finds the job that this process belongs to. Processes that cannot see each other are an error."""

import functools
import multiprocessing
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from syncnorm.comm import mpi, mpi_library, shutdown
from syncnorm.comm.distributed import TorchJob
from syncnorm.comm.environment import detect_launch, is_worker
from syncnorm.comm.errors import RUN_ALONE, JobError
from syncnorm.comm.job import Job

TRANSPORTS = ("mpi", "torch")

chosen: str | None = None  # by `init`

_mpi_jobs: dict[tuple[int, ...] | None, mpi.MpiJob] = {}  # None for COMM_WORLD
_torch_job: TorchJob | None = None
_had_peers = False
_forked_from_rank = False


def default_group_token(on_destroy: Callable[[], object] = lambda: None) -> Callable[[], object]:
    """A call that gives today's default process group, without keeping it alive."""
    if not dist.is_initialized():
        return lambda: None
    return weakref.ref(dist.group.WORLD, lambda _: on_destroy())


def in_worker() -> bool:
    return _forked_from_rank or (is_worker() and not dist.is_initialized())


@functools.cache
def guard_early() -> None:
    """A rank that fails before its first forward would leave the others waiting for it in MPI_Init."""
    launch = detect_launch()
    if launch.uses_mpi and not is_worker():
        shutdown.guard(launch.rank)


def _refuse_worker() -> None:
    if in_worker():
        raise JobError(
            "A synchronized layer is training in a process that a rank started, such as a DataLoader "
            f"worker. It is no rank, so it has nobody to synchronize with. {RUN_ALONE}"
        )


def mpi_job(comm: Any = None) -> mpi.MpiJob:
    """All MPI ranks. A communicator that comes first makes a job of its own: the rest may never join."""
    _refuse_worker()
    if comm is None or None in _mpi_jobs or comm.size == mpi_library.load().COMM_WORLD.size:
        comm = None
    key = None if comm is None else mpi_library.world_ranks(comm)
    if key not in _mpi_jobs:
        _mpi_jobs[key] = mpi.MpiJob(comm)
    return _mpi_jobs[key]


def torch_job() -> TorchJob:
    global _torch_job, _had_peers
    _refuse_worker()
    if _torch_job and not _torch_job.is_current():
        _torch_job.close()
        _torch_job = None
    if not dist.is_initialized():
        raise JobError(
            "This process is one of several, but torch.distributed is not running, so the ranks cannot "
            "synchronize. Call syncnorm.init() or torch.distributed.init_process_group() before training, "
            f"and destroy_process_group() only afterwards. {RUN_ALONE}"
        )
    _torch_job = _torch_job or TorchJob()
    _had_peers = len(_torch_job.ranks) > 1
    return _torch_job


def job_on(transport: str) -> Job:
    if transport not in TRANSPORTS:
        raise ValueError(f'transport must be "mpi" or "torch", not {transport!r}')
    if transport == "torch" and not dist.is_initialized():
        from syncnorm.comm.world import init

        init()
    return mpi_job() if transport == "mpi" else torch_job()


def automatic_transport() -> str | None:
    """None for a process on its own."""
    launch = detect_launch()
    torch_size = dist.get_world_size() if dist.is_initialized() else 0
    if launch.uses_mpi:
        # The launcher may only have started the processes that start the ranks. And srun need not speak
        # this MPI's PMI, while a process group that spans the job is known to work.
        started_by_rank = torch_size > launch.size or (torch_size and multiprocessing.parent_process())
        spans_srun = launch.launcher == "srun" and torch_size == launch.size and None not in _mpi_jobs
        return "torch" if started_by_rank or spans_srun else "mpi"
    if torch_size > 1 or launch.size > 1:
        return "torch"
    if mpi_library.started_size() > 1:
        return "mpi"  # under a launcher that we do not know
    return "torch" if _had_peers and not torch_size else None


def current_job() -> Job | None:
    transport = automatic_transport()
    if transport is None:
        return None
    if (chosen or transport) == "mpi":
        return mpi_job()
    job = torch_job()
    launch = detect_launch()
    if len(job.ranks) == 1 < launch.size:
        raise JobError(
            f"{launch.size} processes were started, but torch.distributed was given a world of one, so they "
            "cannot see each other. Pass init_process_group the launcher's rank and world size."
        )
    return job


def _after_fork() -> None:
    global _forked_from_rank
    _forked_from_rank |= any(len(job.ranks) > 1 for job in _mpi_jobs.values())
    _forked_from_rank |= dist.is_initialized() and dist.get_world_size() > 1


os.register_at_fork(after_in_child=_after_fork)
