"""What `syncnorm doctor` measures on each rank."""

import math
import os
import platform
import socket
import statistics
import timeit
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist

import syncnorm
from syncnorm import comm
from syncnorm.cli import machine
from syncnorm.cli.diagnosis import EXCHANGE_DOUBLES, Record, Trial, show
from syncnorm.comm import discovery, placement

_CHANNELS = 4
_BURST = 20  # exchanges in one timing, since NCCL's are queued


def examine() -> bool:
    """Whether the job has no problem. Rank 0 prints the report."""
    world = syncnorm.init(timeout=120)
    gpu = torch.cuda.get_device_properties(world.device) if world.device.type == "cuda" else None
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "mpi4py"))
    # With a GPU for each rank of an MPI job, either transport may be the faster.
    both = discovery.mpi_jobs and "nccl" in dist.get_backend_config()
    transports = ["mpi", "torch"] if both else [world.transport] if world.transport else []
    # A rank whose kernels fail would leave the others waiting in the layer.
    failure = _kernel_failure(world.device)
    trials = {} if any(_gather(failure)) else {name: _try(name, world) for name in transports}
    record = Record(
        rank=world.rank,
        host=socket.gethostname(),
        device=f"{world.device} {gpu.name}" if gpu else "cpu",
        gpu_id=str(gpu.uuid) if gpu else None,
        driver_gpus=machine.count_gpus(),
        cores=placement.usable_cores(),
        host_cores=os.cpu_count() or 1,
        threads=torch.get_num_threads(),
        software=f"syncnorm {syncnorm.__version__}, {packages}, Python {platform.python_version()}",
        kernel_failure=failure,
        trials=trials,
    )
    records = _gather(record)
    healthy = world.rank > 0 or show(records, _transport(world))
    return all(_gather(healthy))  # after the report, since the first rank to fail ends the job


def _gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _try(transport: str, world: comm.World) -> Trial:
    try:
        with comm.force(transport):
            return Trial(*_prove(world), _time_exchange(comm.connect(transport), world.device))
    except RuntimeError as error:
        return Trial(math.nan, [], 0, f"{type(error).__name__}: {error}")


def _transport(world: comm.World) -> str:
    if world.transport != "mpi":
        return f"torch.distributed, {dist.get_backend()}" if world.transport else "none"
    from mpi4py import MPI

    levels = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
    level = next(name for name in levels if getattr(MPI, f"THREAD_{name}") == MPI.Query_thread())
    return f"{machine.find_library()}, MPI_THREAD_{level}"


def _kernel_failure(device: torch.device) -> str | None:
    try:
        with syncnorm.local():
            _results(syncnorm.SyncBatchNorm2d(_CHANNELS), *_shard(0), device)
    except Exception as error:  # whatever it is, it belongs in the report
        return f"{type(error).__name__}: {error}"
    return None


def _shard(rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """An input and a gradient, of a size and a mean that give local statistics away."""
    generator = torch.Generator().manual_seed(rank)
    values, gradient = torch.randn(2, 1 + rank % 3, _CHANNELS, 5, 5, generator=generator)
    return values + 2 * (rank % 7), gradient


def _results(layer: Any, values: torch.Tensor, gradient: torch.Tensor, where: Any) -> list[torch.Tensor]:
    output = layer.to(where)(values := values.to(where).requires_grad_())
    (input_gradient,) = torch.autograd.grad(output, values, gradient.to(where))
    return [one.detach().cpu() for one in (output, input_gradient, layer.running_mean, layer.running_var)]


def _prove(world: comm.World) -> tuple[float, list[float]]:
    """The largest difference from float64 PyTorch on all ranks' data, and the running statistics."""
    ours = _results(syncnorm.SyncBatchNorm2d(_CHANNELS), *_shard(world.rank), world.device)
    values, gradients = zip(*map(_shard, range(world.size)), strict=True)
    whole = _results(torch.nn.BatchNorm2d(_CHANNELS), torch.cat(values), torch.cat(gradients), torch.float64)
    sizes = [len(shard) for shard in values]
    expected = [result.split(sizes)[world.rank] for result in whole[:2]] + whole[2:]
    errors = torch.stack([(got - want).abs().max() for got, want in zip(ours, expected, strict=True)])
    return errors.max().item(), torch.cat(ours[2:]).tolist()


def _time_exchange(group: comm.Group, device: torch.device) -> float:
    exchange = group.exchange("doctor", "forward", EXCHANGE_DOUBLES)

    def burst() -> None:
        for _ in range(_BURST):
            exchange.open(device).allreduce()
        exchange.open(device).first()

    return statistics.median(timeit.repeat(burst, number=1, repeat=11)) / _BURST
