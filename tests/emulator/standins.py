"""Stand-ins for the parts of CuPy that the launch code uses."""

import ctypes
import math
from dataclasses import dataclass

import numpy as np
import torch

from tests.emulator import build

GLOBAL, PRIVATE = 0, 2  # kinds of `Region` in checker.cpp


class KernelFault(AssertionError):
    """Something that a GPU would have refused, crashed on, or silently got wrong."""


@dataclass
class Launch:
    name: str
    grid: tuple
    block: tuple
    stream: int
    device: int | None


def pack(argument):
    """CuPy's rules, which never look at the kernel's signature."""
    if isinstance(argument, np.ndarray):
        if argument.size != 1:
            raise TypeError("only NumPy arrays of size one can be passed by value")
        return argument.copy()
    if argument is None:
        return np.array(0, np.int64)
    if isinstance(argument, bool | int | float | np.number | np.bool_):
        return np.array(argument)
    raise TypeError(f"Unsupported type {type(argument)}")


class Function:
    def __init__(self, gpu, library, name):
        self.gpu, self.name, self.entry = gpu, name, library[f"call_{name}"]
        described = (ctypes.c_int * 256)()
        count = library[f"describe_{name}"](described)
        self.parameters = [f"{chr(described[2 * i])}{described[2 * i + 1]}" for i in range(count)]
        self.shared = (ctypes.c_void_p * 3)()
        library.find_shared(self.shared)

    @property
    def kernel(self):
        return self

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        grid, block = (grid + (1, 1))[:3], (block + (1, 1))[:3]  # noqa: RUF005 (CuPy refuses a list too)
        if min(grid + block) < 1 or grid[0] >= 2**31 or max(grid[1:]) > 65535 or math.prod(block) > 1024:
            raise KernelFault(f"{self.name}: invalid grid {grid} or block {block}")
        if shared_mem > 48 << 10:
            raise KernelFault(f"{self.name}: {shared_mem} bytes of dynamic shared memory")
        values = [pack(argument) for argument in args]
        given = [
            f"{value.dtype.kind if value.dtype.kind in 'fV' else 'i'}{value.itemsize}" for value in values
        ]
        if given != self.parameters:
            raise KernelFault(f"{self.name} takes {self.parameters}, but was given {given}")
        pointers = (ctypes.c_void_p * len(values))(*[value.ctypes.data for value in values])
        shape = (ctypes.c_uint * 6)(*grid, *block)
        order = ctypes.c_ulonglong(next(self.gpu().orders))
        self.gpu().launches.append(Launch(self.name, grid, block, stream.ptr, self.gpu().index))
        scheduler = build.scheduler()
        if self.gpu().storages is not None:
            scheduler.allow_own_memory(self.shared, shared_mem)
            regions = [(ctypes.addressof(pointers), ctypes.sizeof(pointers), PRIVATE)]
            regions += [(value.ctypes.data, value.nbytes, PRIVATE) for value in values]
            storages = [*reversed(self.gpu().storages.values()), *Runtime.allocations]
            regions += [(storage.data_ptr(), storage.nbytes(), GLOBAL) for storage in storages]
            for begin, size, kind in regions:
                scheduler.allow(ctypes.c_void_p(begin), ctypes.c_void_p(begin + size), kind)
        torch.set_flush_denormal(True)  # CuPy's -ftz=true
        fault = scheduler.launch(self.entry, pointers, shape, self.shared, shared_mem, order)
        torch.set_flush_denormal(False)
        if fault:
            for tickets in Runtime.allocations:  # left half counted, they would fail later tests too
                tickets.fill_(0)
            raise KernelFault(f"{self.name}: {fault.decode()}")


class RawModule:
    def __init__(self, gpu, *, code, options):
        self.gpu, self.code = gpu, code

    def get_function(self, name):
        return Function(self.gpu, build.kernels(self.code), name)


@dataclass
class Stream:
    ptr: int

    @classmethod
    def from_external(cls, stream):
        return cls(stream.__cuda_stream__()[1])


class Runtime:
    allocations = []  # noqa: RUF012 (never freed, like the product's)

    def malloc(self, size):
        self.allocations.append(torch.full((size,), 0xFF, dtype=torch.uint8).untyped_storage())
        return self.allocations[-1].data_ptr()

    def memsetAsync(self, address, value, size, stream):
        ctypes.memset(address, value, size)
