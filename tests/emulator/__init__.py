"""Runs the real `.cu` files and the real launch code on CPU tensors. It is never a product backend."""

import itertools
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from syncnorm import kernels
from syncnorm.kernels.cuda import runtime
from tests.emulator import build, standins
from tests.emulator.standins import KernelFault

__all__ = ["ASCENDING", "DESCENDING", "KernelFault", "emulate_cuda", "forget_plans"]

ASCENDING, DESCENDING = 0, 1


class Gpu:
    """Answers what the launch code asks of `torch.cuda`. Tests may set its attributes."""

    def __init__(self, order, multiprocessors):
        self.orders = itertools.count() if order is None else itertools.repeat(order)
        self.multi_processor_count = multiprocessors
        self.shared_memory_per_multiprocessor = 228 << 10
        self.launches = []
        self.index = None  # of the current device; a CPU tensor's is None
        self.stream = 0
        self.capturing = False
        self.storages = None  # when checked, all whose address was taken

    def note_address(self, tensor):
        storage = tensor.untyped_storage()
        self.storages[storage.data_ptr()] = storage
        return torch._C.TensorBase.data_ptr(tensor)

    def is_current_stream_capturing(self):
        return self.capturing

    def get_device_properties(self, device):
        return self

    @contextmanager
    def device(self, index):
        before, self.index = self.index, index
        yield
        self.index = before


def forget_plans():
    kernels.plans.clear()


def _current_gpu():
    """Modules are cached, and outlive the context that loaded them."""
    return runtime.cuda


_CUPY = SimpleNamespace(
    RawModule=partial(standins.RawModule, _current_gpu),
    cuda=SimpleNamespace(
        driver=SimpleNamespace(launchKernel=standins.launch_kernel), runtime=standins.Runtime()
    ),
)


@contextmanager
def emulate_cuda(order=None, multiprocessors=4, checked=False):
    """Sends CPU tensors to the CUDA kernels, and yields the `Gpu`.

    `order` is that of blocks and threads: ASCENDING, DESCENDING, or a larger seed for a shuffle. By
    default it changes at each launch. Meanwhile `torch.empty` gives NaN, so a missed write shows.

    `checked` fails a launch that races or leaves its tensors. It is slow, and frees no tensor until the end.
    """
    if build.COMPILER is None:
        pytest.skip("the CUDA emulator needs g++")
    gpu = Gpu(order, multiprocessors)
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "load_cupy", lambda: _CUPY)
        patch.setattr(runtime, "cuda", gpu)
        patch.setattr(runtime, "current_gpu", lambda: gpu.index)
        patch.setattr(runtime, "current_raw_stream", lambda index: gpu.stream)
        patch.setattr(runtime, "_thread", runtime._Thread())
        patch.setitem(kernels.BACKENDS, "cpu", kernels.BACKENDS["cuda"])
        if checked:
            gpu.storages = {}
            patch.setattr(runtime, "KEPT_SCRATCH", 0)  # so that each call's has its exact size
            patch.setattr(torch.Tensor, "data_ptr", lambda tensor: gpu.note_address(tensor))
        forget_plans()
        torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public call imports Inductor
        try:
            yield gpu
        finally:
            torch._C._set_deterministic_algorithms(deterministic, warn_only=warn_only)
            forget_plans()
