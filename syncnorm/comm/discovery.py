"""Finds the job that this process belongs to. Processes that cannot see each other are an error."""

import os
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from syncnorm.comm import mpi, shutdown
from syncnorm.comm.distributed import TorchJob
from syncnorm.comm.environment import EXPORTED, detect_launch, is_worker
from syncnorm.comm.errors import JobError
from syncnorm.comm.job import Job

chosen: str | None = None  # by `init`
forced: str | None = None  # by `force`

mpi_jobs: dict[tuple[int, ...] | None, mpi.MpiJob] = {}  # None for COMM_WORLD
_torch_job: TorchJob | None = None
_had_process_group = False


class Unreachable(JobError):
    """The other ranks cannot be reached from here, which only matters if this process trains."""


def in_worker() -> bool:
    return (
        shutdown.is_forked() or get_worker_info() is not None or (is_worker() and not dist.is_initialized())
    )


def _refuse_worker() -> None:
    if in_worker():
        raise Unreachable("This is no rank, but a process that a rank started, such as a DataLoader worker.")


def mpi_job(comm: Any = None) -> mpi.MpiJob:
    """All MPI ranks. A communicator that comes first makes a job of its own: the rest may never join."""
    _refuse_worker()
    if comm is None or None in mpi_jobs or comm.size == mpi.load().COMM_WORLD.size:
        comm = None
    key = None if comm is None else mpi.world_ranks(comm)
    if key not in mpi_jobs:
        mpi_jobs[key] = mpi.MpiJob(comm)
    return mpi_jobs[key]


def torch_job() -> TorchJob:
    global _torch_job
    _refuse_worker()
    if _torch_job and _torch_job.world() is not dist.group.WORLD:
        _torch_job.close()
    if not dist.is_initialized():
        raise Unreachable(
            "This process is one of several, but torch.distributed is not running. Call syncnorm.init() or "
            "init_process_group() before training, and destroy_process_group() only afterwards."
        )
    if not (_torch_job and _torch_job.close.alive):
        _torch_job = TorchJob()
    return _torch_job


def automatic_transport() -> str | None:
    """None for a process on its own."""
    launch = detect_launch()
    torch_size = dist.get_world_size() if dist.is_initialized() else 0
    if torch_size and is_worker():  # the launcher only started the processes that start the ranks
        return "torch" if torch_size > 1 else None
    if launch.uses_mpi:
        if None in mpi_jobs and torch_size <= len(mpi_jobs[None].ranks):
            return "mpi"
        # A scheduler need not speak this MPI's PMI, but a process group that spans the job works.
        untried = launch.launcher in ("srun", "pals", "pmix") and EXPORTED not in os.environ
        return "torch" if torch_size > launch.size or (untried and torch_size == launch.size > 1) else "mpi"
    if torch_size > 1 or launch.size > 1:
        return "torch"
    if (running := shutdown.running_mpi()) and running.COMM_WORLD.size > 1:
        return "mpi"  # under a launcher that we do not know
    return "torch" if _torch_job and len(_torch_job.ranks) > 1 and not torch_size else None


def transport(wanted: str) -> str | None:
    """What the layers exchange on, if the script asks for `wanted`."""
    found = automatic_transport()
    if wanted == "auto":
        wanted = os.environ.get("SYNCNORM_TRANSPORT") or "auto"
    if wanted not in ("auto", "mpi", "torch"):
        raise ValueError(f'transport and SYNCNORM_TRANSPORT must be "auto", "mpi" or "torch", not {wanted!r}')
    if (wanted, found) == ("mpi", "torch") and (is_worker() or not detect_launch().uses_mpi):
        raise JobError('transport="mpi" needs ranks that mpirun, srun or `syncnorm launch` started.')
    return found if wanted == "auto" or found is None else wanted


def current_job() -> Job | None:
    global _had_process_group
    name = forced or transport(chosen or "auto")
    _had_process_group |= dist.is_initialized()
    if _had_process_group and EXPORTED in os.environ and not (dist.is_initialized() or chosen or forced):
        name = name and "torch"  # a script for torchrun has ended its job, and its ranks go their own ways
    if name != "torch":
        return mpi_job() if name else None
    job, size = torch_job(), detect_launch().size
    if len(job.ranks) == 1 < size and not forced:
        raise JobError(
            f"{size} processes were started, but torch.distributed was given a world of one, so they cannot "
            "see each other. Pass init_process_group the launcher's rank and world size. If Lightning starts "
            "the ranks, import it before calling syncnorm.init()."
        )
    return job
