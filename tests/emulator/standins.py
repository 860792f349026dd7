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


def bytes_at(address):
    """The bytes object whose contents the pointer at `address` points to. The driver cannot see its size."""
    return ctypes.cast(
        ctypes.c_void_p.from_address(address).value + 1 - bytes.__basicsize__, ctypes.py_object
    ).value


def launch_kernel(function, *arguments):
    *sizes, shared, stream, parameters, _ = arguments
    function.launch(tuple(sizes[:3]), tuple(sizes[3:]), bytes_at(parameters), shared, stream)


class Function:
    def __init__(self, gpu, library, name):
        self.gpu, self.name, self.entry = gpu, name, library[f"call_{name}"]
        self.argument_size = library[f"measure_{name}"]()
        self.shared = (ctypes.c_void_p * 3)()
        library.find_shared(self.shared)

    kernel = ptr = property(lambda self: self)

    def launch(self, grid, block, argument, shared_mem, stream):
        if min(grid + block) < 1 or grid[0] >= 2**31 or max(grid[1:]) > 65535 or math.prod(block) > 1024:
            raise KernelFault(f"{self.name}: invalid grid {grid} or block {block}")
        if shared_mem > 48 << 10:
            raise KernelFault(f"{self.name}: {shared_mem} bytes of dynamic shared memory")
        if len(argument) != self.argument_size:
            raise KernelFault(f"{self.name} takes {self.argument_size} bytes, but was given {len(argument)}")
        value = np.frombuffer(argument, np.uint8).copy()
        pointers = (ctypes.c_void_p * 1)(value.ctypes.data)
        shape = (ctypes.c_uint * 6)(*grid, *block)
        order = ctypes.c_ulonglong(next(self.gpu().orders))
        self.gpu().launches.append(Launch(self.name, grid, block, stream, self.gpu().index))
        scheduler = build.scheduler()
        if self.gpu().storages is not None:
            scheduler.allow_own_memory(self.shared, shared_mem)
            regions = [(ctypes.addressof(pointers), ctypes.sizeof(pointers), PRIVATE)]
            regions += [(value.ctypes.data, value.nbytes, PRIVATE)]
            storages = reversed(self.gpu().storages.values())
            regions += [(storage.data_ptr(), storage.nbytes(), GLOBAL) for storage in storages]
            for begin, size, kind in regions:
                scheduler.allow(ctypes.c_void_p(begin), ctypes.c_void_p(begin + size), kind)
        torch.set_flush_denormal(True)  # CuPy's -ftz=true
        fault = scheduler.launch(self.entry, pointers, shape, self.shared, shared_mem, order)
        torch.set_flush_denormal(False)
        if fault:
            raise KernelFault(f"{self.name}: {fault.decode()}")


class RawModule:
    def __init__(self, gpu, *, code, options):
        self.gpu, self.code = gpu, code

    def get_function(self, name):
        return Function(self.gpu, build.kernels(self.code), name)


class Runtime:
    memcpyHostToDevice = 1

    def setDevice(self, index):
        pass

    def memcpyAsync(self, target, source, size, kind, stream):
        ctypes.memmove(target, source, size)
