"""`init`: joins the job, places this rank and starts torch.distributed."""

import os
import sys
from dataclasses import dataclass
from fractions import Fraction

import torch
import torch.distributed as dist

from syncnorm.comm import discovery, groups, placement, rendezvous, shutdown, watchdog
from syncnorm.comm.distributed import fresh_prefix
from syncnorm.comm.environment import Launch, detect_launch
from syncnorm.comm.errors import JobError


@dataclass(frozen=True)
class World:
    """This rank's place in the job. `transport` is "mpi" or "torch", or None for a process on its own."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    transport: str | None = None


_world: World | None = None


def init(device: torch.device | str | None = None, transport: str = "auto", timeout: float = 1800) -> World:
    """Joins the job and starts `torch.distributed`, so that stock DDP works under `mpirun`.

    Without a launcher this is a world of one. A second call returns the same world.

    Args:
        device: "cpu", "cuda" or a numbered GPU. By default each local rank takes the next GPU, if any.
        transport: what the layers exchange on: "mpi", "torch" (NCCL or Gloo), or "auto", which is MPI
            under an MPI launcher and torch otherwise.
        timeout: seconds that a rank waits for the others before it ends the job.
    """
    global _world
    if transport not in ("auto", *discovery.TRANSPORTS):
        raise ValueError(f'transport must be "auto", "mpi" or "torch", not {transport!r}')
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout <= 1e9:
        raise ValueError(f"timeout must be a positive number of seconds up to 1e9, not {timeout!r}")
    requested = None if device is None else str(torch.device(device))
    launch = detect_launch()
    if discovery.in_worker():
        # A spawned DataLoader worker runs the script's top level again. It may look, and starts nothing.
        return _world or World(*_numbers(launch), _choose_device(requested, launch.local_rank))
    if _world is not None:
        _check_repeat(_world, requested, transport)
        if timeout != 1800:
            watchdog.timeout = timeout
        if dist.is_initialized():
            return _world
        requested, transport, timeout = str(_world.device), discovery.chosen or "auto", watchdog.timeout
    watchdog.timeout = timeout
    _world = _join(launch, requested, transport)
    discovery.chosen = None if transport == "auto" else transport
    groups.forget()
    return _world


def _numbers(launch: Launch) -> tuple[int, int, int, int]:
    return launch.rank, launch.size, launch.local_rank, launch.local_size


def _choose_device(requested: str | None, local_rank: int) -> torch.device:
    gpus = 0 if requested == "cpu" else torch.cuda.device_count()
    return torch.device(placement.choose_device(requested, local_rank, gpus))


def _check_repeat(world: World, requested: str | None, transport: str) -> None:
    if requested not in (None, world.device.type, str(world.device)):
        raise ValueError(f"init has already placed this rank on {world.device}, not {requested}")
    if world.size > 1 and transport not in ("auto", world.transport):
        raise ValueError(f"init has already chosen the transport {world.transport!r}, not {transport!r}")


def _join(launch: Launch, requested: str | None, transport: str) -> World:
    found = discovery.automatic_transport()
    if transport == "mpi" and found == "torch":
        if not launch.uses_mpi:
            raise JobError('transport="mpi" needs ranks that mpirun, srun or `syncnorm launch` started.')
        found = "mpi"
    mpi_job = discovery.mpi_job() if found == "mpi" else None
    if launch.size > 1 and not mpi_job:
        shutdown.guard(launch.rank)

    job = mpi_job or (discovery.torch_job() if found and dist.is_initialized() else None)
    if job:
        node = job.node()
        launch = Launch(launch.launcher, job.rank, len(job.ranks), node.index(job.rank), len(node))
    device = _choose_device(requested, launch.local_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if launch.size > 1:
        _divide_cores(mpi_job.core_share if mpi_job else None, launch.local_size)

    if not dist.is_initialized():
        if mpi_job:
            with watchdog.waiting("waiting for all ranks to start torch.distributed"):
                mpi_job.rendezvous.steer_backends()
                _start_torch(mpi_job.rendezvous.connect(), launch, device)
        elif launch.size > 1:
            if launch.local_size == launch.size:
                rendezvous.stay_on_loopback()
            with watchdog.waiting("waiting for all ranks to start torch.distributed"):
                _start_torch(next(dist.rendezvous("env://", timeout=watchdog.patience()))[0], launch, device)
            discovery.torch_job()
        else:
            rendezvous.stay_on_loopback()
            _start_torch(dist.HashStore(), launch, device)
    return World(*_numbers(launch), device, found and (found if transport == "auto" else transport))


def _divide_cores(share: Fraction | None, local_size: int) -> None:
    cores, smt = len(placement.usable_cores()), placement.threads_per_core()
    # torch starts with a thread for each physical core it may use. Any other number is the script's choice.
    untouched = torch.get_num_threads() in (cores, max(1, cores // smt), (os.cpu_count() or 1) // smt)
    if untouched and not placement.user_set_threads():
        torch.set_num_threads(placement.thread_count(share or Fraction(cores, local_size), smt))


def _start_torch(store: dist.Store, launch: Launch, device: torch.device) -> None:
    nccl = device.type == "cuda" and dist.is_nccl_available() and _gpus_are_distinct(store, launch, device)
    hook = sys.excepthook
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if nccl else "gloo",
        store=dist.PrefixStore(fresh_prefix(), store),
        rank=launch.rank,
        world_size=launch.size,
        timeout=watchdog.patience(),
    )
    sys.excepthook = hook  # ours labels tracebacks already


def _gpus_are_distinct(store: dist.Store, launch: Launch, device: torch.device) -> bool:
    """NCCL refuses ranks that share a GPU. Indices cannot tell, since each rank may see other GPUs."""
    store.set(f"syncnorm/gpu/{launch.rank}", str(torch.cuda.get_device_properties(device).uuid))
    return len(set(store.multi_get([f"syncnorm/gpu/{rank}" for rank in range(launch.size)]))) == launch.size
