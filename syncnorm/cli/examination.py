"""What `syncnorm doctor` measures on each rank."""

import os
import platform
import socket
import statistics
import time
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist

import syncnorm
from syncnorm import comm
from syncnorm.cli import machine
from syncnorm.cli.diagnosis import EXCHANGE_DOUBLES, Record
from syncnorm.comm import placement

_CHANNELS = 4
_TIMED_EXCHANGES = 200


def examine() -> tuple[comm.World, list[Record]]:
    """Every rank's record, on every rank."""
    world = syncnorm.init(timeout=120)
    on_gpu = world.device.type == "cuda"
    gpu = torch.cuda.get_device_properties(world.device) if on_gpu else None
    failure = _kernel_failure(world.device)
    # A rank whose kernels fail would leave the others waiting in the layer.
    healthy = not any(_gather(failure))
    error, moving = _prove(world) if healthy else (None, [])
    record = Record(
        rank=world.rank,
        host=socket.gethostname(),
        device=f"{world.device} {gpu.name}" if gpu else "cpu",
        gpu_id=str(gpu.uuid) if gpu else None,
        driver_gpus=machine.count_gpus(),
        cores=placement.usable_cores(),
        host_cores=os.cpu_count() or 1,
        threads=torch.get_num_threads(),
        software=_software(),
        transport=_transport(world),
        kernel_failure=failure,
        error=error,
        moving_statistics=moving,
        exchange_seconds=_time_exchange(world.device) if healthy else None,
    )
    return world, _gather(record)


def wait_for_all() -> None:
    _gather(None)


def _gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _software() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "mpi4py"))
    return f"syncnorm {syncnorm.__version__}, {packages}, Python {platform.python_version()}"


def _transport(world: comm.World) -> str:
    if world.transport == "torch":
        return f"torch.distributed, {dist.get_backend()}"
    if world.transport is None:
        return "none"
    from mpi4py import MPI

    levels = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
    level = next(name for name in levels if getattr(MPI, f"THREAD_{name}") == MPI.Query_thread())
    return f"{machine.find_library()}, MPI_THREAD_{level}"


def _kernel_failure(device: torch.device) -> str | None:
    try:
        with syncnorm.local():
            _run_layer(*_shard(0), device)
    except Exception as error:  # whatever it is, it belongs in the report
        return f"{type(error).__name__}: {error}"
    return None


def _shard(rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """An input and a gradient, of a size and a mean that give local statistics away."""
    generator = torch.Generator().manual_seed(rank)
    values, gradient = torch.randn(2, 1 + rank % 3, _CHANNELS, 5, 5, generator=generator)
    return values + 2 * (rank % 7), gradient


def _run_layer(values: torch.Tensor, gradient: torch.Tensor, device: torch.device) -> list[torch.Tensor]:
    layer = syncnorm.SyncBatchNorm2d(_CHANNELS).to(device)
    return _results(layer, values.to(device), gradient.to(device))


def _results(layer: Any, values: torch.Tensor, gradient: torch.Tensor) -> list[torch.Tensor]:
    output = layer(values.requires_grad_())
    (input_gradient,) = torch.autograd.grad(output, values, gradient)
    return [output.detach(), input_gradient, layer.running_mean, layer.running_var]


def _prove(world: comm.World) -> tuple[float, list[float]]:
    """The largest difference from float64 PyTorch on all ranks' data, and the moving statistics."""
    ours = [result.cpu() for result in _run_layer(*_shard(world.rank), world.device)]
    values, gradients = zip(*map(_shard, range(world.size)), strict=True)
    whole = _results(
        torch.nn.BatchNorm2d(_CHANNELS).double(), torch.cat(values).double(), torch.cat(gradients)
    )
    sizes = [len(shard) for shard in values]
    expected = [result.split(sizes)[world.rank] for result in whole[:2]] + whole[2:]
    errors = torch.stack([(got - want).abs().max() for got, want in zip(ours, expected, strict=True)])
    return errors.max().item(), torch.cat(ours[2:]).tolist()


def _time_exchange(device: torch.device) -> float | None:
    if (group := comm.resolve(None)) is None:
        return None
    exchange = group.exchange("doctor", "forward", EXCHANGE_DOUBLES)
    seconds = []
    for _ in range(_TIMED_EXCHANGES):
        began = time.perf_counter()
        message = exchange.open(device)
        if message.allreduce() is None:
            message.first()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)
