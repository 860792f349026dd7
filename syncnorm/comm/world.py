"""`init`: joins the job, places this rank and starts torch.distributed."""

import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction

import torch
import torch.distributed as dist

from syncnorm.comm import discovery, groups, placement, rendezvous, shutdown, watchdog
from syncnorm.comm.distributed import find_node, fresh_prefix
from syncnorm.comm.environment import Launch, detect_launch
from syncnorm.comm.errors import JobError
from syncnorm.comm.mpi import MpiJob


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
        placed = _choose_device(requested, launch.local_rank)
        return _world or World(launch.rank, launch.size, launch.local_rank, launch.local_size, placed)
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
    job = mpi_job or (discovery.torch_job() if found and dist.is_initialized() else None)
    rank, size = (job.rank, len(job.ranks)) if job else (launch.rank, launch.size)

    with watchdog.waiting("waiting for all ranks to start torch.distributed") if size > 1 else nullcontext():
        store = None if dist.is_initialized() else _open_store(mpi_job, launch)
        node = job.node() if job else _find_node(store, rank, size)
        local_rank = node.index(rank)
        device = _choose_device(requested, local_rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if store is not None:
            if len(node) == size:
                rendezvous.stay_on_loopback()
            _start_torch(store, rank, size, device)
    if size > 1:
        _divide_cores(mpi_job.core_share if mpi_job else None, len(node))
        if not mpi_job:
            discovery.torch_job()  # so that its watchdog runs before any layer does
    return World(
        rank, size, local_rank, len(node), device, found if transport == "auto" else found and transport
    )


def _open_store(mpi_job: MpiJob | None, launch: Launch) -> dist.Store:
    if mpi_job:
        mpi_job.rendezvous.steer_gloo()
        store = mpi_job.rendezvous.connect()
    elif launch.size > 1:
        shutdown.guard(launch.rank)
        store, _, _ = next(dist.rendezvous("env://", timeout=watchdog.patience()))
    else:
        store = dist.HashStore()
    return dist.PrefixStore(fresh_prefix(), store)


def _find_node(store: dist.Store | None, rank: int, size: int) -> tuple[int, ...]:
    """Asks the ranks themselves, because a job that was set up by hand may lack LOCAL_RANK."""
    return find_node(dist.PrefixStore("node", store), rank, size) if store and size > 1 else (rank,)


def _divide_cores(share: Fraction | None, local_size: int) -> None:
    cores, smt = len(placement.usable_cores()), placement.threads_per_core()
    # torch starts with a thread for each physical core it may use. Any other number is the script's choice.
    untouched = torch.get_num_threads() in (cores, max(1, cores // smt), (os.cpu_count() or 1) // smt)
    if untouched and not placement.user_set_threads():
        torch.set_num_threads(placement.thread_count(share or Fraction(cores, local_size), smt))


def _start_torch(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    nccl = device.type == "cuda" and dist.is_nccl_available() and _gpus_differ(store, rank, size, device)
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    hook = sys.excepthook
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=watchdog.patience())
    sys.excepthook = hook  # ours labels tracebacks already


def _gpus_differ(store: dist.Store, rank: int, size: int, device: torch.device) -> bool:
    """NCCL refuses ranks that share a GPU. Indices cannot tell, since each rank may see other GPUs."""
    store.set(f"gpu/{rank}", str(torch.cuda.get_device_properties(device).uuid))
    return len(set(store.multi_get([f"gpu/{other}" for other in range(size)]))) == size
