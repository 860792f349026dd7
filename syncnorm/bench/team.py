"""The ranks that measure together, and the machine they are on."""

import ctypes
import platform
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm import comm
from syncnorm.comm import mpi, placement

Value = TypeVar("Value")

_MALLOC_OPTIONS = {
    "M_MMAP_MAX": (-4, 0),
    "M_TRIM_THRESHOLD": (-1, -1),
}  # glibc's code for each, and our value
_PACKAGES = r"syncnorm|torch|numba|numpy|mpi4py|cupy.*|fairscale|brevitas"


class Team:
    def __init__(self, device: str) -> None:
        world = comm.init(device, timeout=600)
        self.rank, self.size, self.device = world.rank, world.size, world.device
        self.gpu = self.device.type == "cuda"
        self.transport = world.transport or "mpi"
        self.all_threads = torch.get_num_threads()
        self._mpi: Any = None
        places = self.gather((platform.node(), placement.usable_cores()))
        self.hosts = len({host for host, _ in places})
        cores = {(host, core) for host, usable in places for core in usable}
        gpus = (
            set(self.gather(str(torch.cuda.get_device_properties(self.device).uuid))) if self.gpu else cores
        )
        self.oversubscribed = self.size > min(len(cores), len(gpus))
        # MPI releases the ranks within microseconds of each other, but it spins.
        if world.transport == "mpi" and not self.oversubscribed:
            self._mpi = mpi.load().COMM_WORLD
        self._touched = 0
        self._most_touched = min(4 << 30, psutil.virtual_memory().available // (2 * world.local_size))
        # Freed memory stays in the heap, so no contender's outputs are page-faulted in anew.
        self.allocator = {
            name: value
            for name, (code, value) in _MALLOC_OPTIONS.items()
            if ctypes.CDLL(None).mallopt(code, value)
        }

    def gather(self, value: Value) -> list[Value]:
        if self._mpi is not None:
            return self._mpi.allgather(value)
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def total(self, values: Tensor) -> Tensor:
        """The sum over all ranks, without the exchange that is being checked."""
        return torch.from_numpy(np.sum(self.gather(values.cpu().numpy()), axis=0)).to(values.device)

    def barrier(self) -> None:
        if self._mpi is not None:
            self._mpi.Barrier()
        elif self.size > 1:
            dist.all_reduce(torch.zeros(1))

    def now(self) -> float:
        """The host's clock, once the device has finished."""
        if self.gpu:
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def touch_heap(self, size: int) -> None:
        """Faults `size` bytes in ahead of time. Aligned blocks keep a heap growing for several calls."""
        size = min(size, self._most_touched)
        if not self.gpu and size > self._touched:
            self._touched = torch.ones(size, dtype=torch.uint8).numel()

    @contextmanager
    def exchanging(self, transport: str) -> Iterator[None]:
        """Layers exchange on `transport`, even in a world of one."""
        with comm.force(transport):
            comm.resolve(None)  # a job looks its group up once, so that is not timed
            yield

    def describe(self) -> dict[str, Any]:
        caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        cache = max((int(path.read_text().strip("K\n")) * 1024 for path in caches), default=0)
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = {
            "cpu": named[1] if named else platform.machine(),
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "cores": psutil.cpu_count(),
            "memory_bytes": psutil.virtual_memory().total,
            "cache_bytes": cache,
        }
        installed = {package.name.lower(): package.version for package in distributions() if package.name}
        versions = {name: installed[name] for name in sorted(installed) if re.fullmatch(_PACKAGES, name)}
        versions["Python"] = platform.python_version()
        if self.transport == "mpi":
            vendor, release = mpi.load().get_vendor()
            versions[vendor] = ".".join(map(str, release))
        if self.gpu:
            card = torch.cuda.get_device_properties(self.device)
            hardware |= {"gpu": card.name, "cache_bytes": card.L2_cache_size}
            versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
        return {
            "device": self.device.type,
            "ranks": self.size,
            "hosts": self.hosts,
            "transport": self.transport,
            "oversubscribed": self.oversubscribed,
            "hardware": hardware,
            "versions": versions,
            "allocator": self.allocator,
        }
