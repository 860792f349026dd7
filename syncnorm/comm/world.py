"""`init`: joins the job, places this rank and starts torch.distributed."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import torch
import torch.distributed as dist

from syncnorm.comm import discovery, groups, network, placement, shutdown, watchdog
from syncnorm.comm.distributed import find_node, fresh_keys, gather
from syncnorm.comm.environment import Launch, detect_launch, order_nccl_launches, torchrun_variables
from syncnorm.comm.errors import JobError, name_ranks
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
        transport: what the layers exchange on: "mpi", "torch" (NCCL or Gloo), or "auto", which is
            `SYNCNORM_TRANSPORT` if that is set, MPI under an MPI launcher, and torch otherwise.
        timeout: seconds that a rank waits for the others before it ends the job.
    """
    global _world
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout <= 1e9:
        raise ValueError(f"timeout must be a positive number of seconds up to 1e9, not {timeout!r}")
    requested = None if device is None else str(torch.device(device))
    launch = detect_launch()
    discovery.transport(transport)  # refuses a bad one, even where nothing is started below
    if _world and requested not in (None, _world.device.type, str(_world.device)):
        raise ValueError(f"init has already placed this rank on {_world.device}, not {requested}")
    if _world and _world.size > 1 and transport not in ("auto", _world.transport):
        raise ValueError(f"init has already chosen the transport {_world.transport!r}, not {transport!r}")
    if timeout != 1800:
        watchdog.timeout = timeout
    # A spawned DataLoader worker runs the script's top level again. It may look, and starts nothing.
    if discovery.in_worker() or (not _world and _lightning_may_start_ranks(launch)):
        return _world or World(*launch[1:], _choose_device(requested, launch.local_rank))
    if not (_world and dist.is_initialized()):
        transport = (_world and discovery.chosen) or transport
        _world = _join(launch, str(_world.device) if _world else requested, discovery.transport(transport))
        discovery.chosen = transport
        groups.forget()
    return _world


def _lightning_may_start_ranks(launch: Launch) -> bool:
    """It would take a default process group for its own, and leave the ranks that it starts waiting."""
    imported = {"lightning", "pytorch_lightning", "lightning_fabric"} & sys.modules.keys()
    launched = launch.launcher not in ("none", "env") or "RANK" in os.environ
    return bool(imported) and not (
        launched or dist.is_initialized() or discovery.automatic_transport() == "mpi"
    )


def _choose_device(requested: str | None, local_rank: int) -> torch.device:
    """Ranks share the GPUs in turn when there are too few."""
    gpus = 0 if requested == "cpu" else torch.cuda.device_count()
    device = torch.device(requested or ("cuda" if gpus else "cpu"))
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= gpus:
        raise ValueError(f"device must be the CPU or one of the {gpus} CUDA GPUs in sight, not {requested!r}")
    return torch.device("cuda", local_rank % gpus if device.index is None else device.index)


def _join(launch: Launch, requested: str | None, transport: str | None) -> World:
    mpi_job = discovery.mpi_job() if "mpi" in (transport, discovery.automatic_transport()) else None
    job = mpi_job or (discovery.torch_job() if transport and dist.is_initialized() else None)
    rank, size = (job.rank, len(job.ranks)) if job else (launch.rank, launch.size)
    if size > 1:
        shutdown.guard(rank)
    if transport == "torch":
        order_nccl_launches()
    with watchdog.waiting("waiting for all ranks to start torch.distributed"):
        store = None if dist.is_initialized() else fresh_keys(_open_store(mpi_job, size))
        node = job.node if job else find_node(store, rank, size) if store else (rank,)
        device = _choose_device(requested, node.index(rank))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if len(node) == size and store:
            network.steer(network.LOOPBACK, "GLOO", "NCCL")
        if store:
            _start_torch(store, rank, size, device, sees_no_gpu=(requested, device.type) == (None, "cpu"))
    place = Launch(launch.launcher, rank, size, node.index(rank), len(node))
    _export(place, mpi_job)
    if size > 1:
        _divide_cores(mpi_job.core_share if mpi_job else Fraction(len(placement.usable_cores()), len(node)))
        if not mpi_job:
            discovery.torch_job()  # so that its watchdog runs before any layer does
    return World(*place[1:], device, transport if size > 1 else None)


def _open_store(mpi_job: MpiJob | None, size: int) -> dist.Store:
    if mpi_job:
        network.steer(mpi_job.host, "GLOO")  # or it offers its peers whatever the host name resolves to
        return mpi_job.connect()
    return next(dist.rendezvous("env://", timeout=watchdog.patience()))[0] if size > 1 else dist.HashStore()


def _start_torch(store: dist.Store, rank: int, size: int, device: torch.device, sees_no_gpu: bool) -> None:
    """The ranks agree on the backend first: with different ones they would wait until the timeout."""
    offers_nccl = device.type == "cuda" and dist.is_nccl_available()
    mine = f"GPU {torch.cuda.get_device_properties(device).uuid}" if offers_nccl else "no GPU" * sees_no_gpu
    found = gather(store, "gpu", rank, size, mine)
    gpus = {name for name in found if name.startswith("GPU")}
    if gpus and (blind := [other for other in range(size) if found[other] == "no GPU"]):
        raise JobError(
            f"No GPU is visible to {name_ranks(blind)}, while other ranks have one. Check the driver and "
            'CUDA_VISIBLE_DEVICES there, or call syncnorm.init("cpu") on ranks that are meant to have none.'
        )
    # NCCL refuses ranks that share a GPU. Indices cannot tell, since each rank may see other GPUs.
    backend = "cpu:gloo,cuda:nccl" if len(gpus) == size else "gloo"
    hook = sys.excepthook
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=watchdog.patience())
    sys.excepthook = hook if shutdown.owner else functools.partial(shutdown.explain_exception, hook)


def _export(place: Launch, mpi_job: MpiJob | None) -> None:
    """Sets those of torchrun's variables that are missing, or all of them if they describe another job."""
    if mpi_job:
        variables = torchrun_variables(place, mpi_job.node_number, mpi_job.host, mpi_job.spare_port)
        if any(os.environ.get(name, variables[name]) != variables[name] for name in ("RANK", "WORLD_SIZE")):
            os.environ.update(variables)
    elif place.size == 1 and place.launcher in ("hydra", "openmpi"):
        variables = torchrun_variables(place, 0, network.LOOPBACK, network.reserved_port().getsockname()[1])
    else:
        variables = torchrun_variables(place) if place.size > 1 and place.launcher != "none" else {}
    os.environ.update({name: value for name, value in variables.items() if name not in os.environ})


def _divide_cores(share: Fraction) -> None:
    cores, smt = len(placement.usable_cores()), placement.threads_per_core()
    # torch starts with a thread for each physical core it may use. Any other number is the script's choice.
    untouched = torch.get_num_threads() in (cores, max(1, cores // smt), (os.cpu_count() or 1) // smt)
    if untouched and (threads := placement.thread_count(share)):
        torch.set_num_threads(threads)


def connect(transport: str) -> groups.Group:
    """All ranks on "mpi" or "torch", whichever the layers use. It really exchanges, even among one rank."""
    if transport not in ("mpi", "torch"):
        raise ValueError(f'transport must be "mpi" or "torch", not {transport!r}')
    if transport == "torch" and not dist.is_initialized():
        init()
    job = discovery.mpi_job() if transport == "mpi" else discovery.torch_job()
    return groups.group_of(job, job.ranks)


@contextlib.contextmanager
def force(transport: str) -> Iterator[None]:
    """Inside, layers exchange on `transport`, even in a world of one. For benchmarks and tests."""
    before, discovery.forced = discovery.forced, connect(transport).transport
    groups.forget()
    try:
        yield
    finally:
        discovery.forced = before
        groups.forget()
