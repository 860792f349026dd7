"""Batch normalization on the CPU. Each kernel is compiled when it is first needed."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from syncnorm.kernels.batchnorm import Variant
from syncnorm.kernels.cpu import batchnorm_kernels as build
from syncnorm.kernels.cpu.batchnorm_walks import scratch_size
from syncnorm.kernels.cpu.mask import spread
from syncnorm.kernels.cpu.runtime import ELEMENTS_PER_THREAD, Kernel, compile_kernel, launcher, scratch
from syncnorm.kernels.cpu.simd_memory import STORAGE

_MOST_THREADS = 256


class Kernels:
    alignment = 1
    sum_rows = 2

    def __init__(self, variant: Variant, outer: int, channels: int, inner: int, device: torch.device) -> None:
        self._variant, self._shape = variant, (outer, channels, inner)
        self._stored, self._parameter = STORAGE[variant.dtype], STORAGE[variant.parameter_dtype]
        # Backward needs to know of a residual only to find the activation's slope.
        residual = variant.residual and variant.activation is not None
        self._backward_fusion = variant.activation, residual, variant.masked
        # Each thread keeps sums for every channel, so it should see each channel several times.
        elements_per_thread = max(ELEMENTS_PER_THREAD, 16 * channels)
        self._threads = max(1, min(_MOST_THREADS, outer * channels * inner // elements_per_thread))
        self.scratch = partial(scratch, scratch_size(channels, inner, self._threads))

    def prepare_mask(self, mask: Tensor) -> Tensor:
        return spread(mask, *self._shape)

    def _kernel(self, builder: Any, *options: Any) -> Kernel:
        return launcher(compile_kernel(builder, self._stored, *options), self._threads)

    @cached_property
    def sum_input(self) -> Kernel:
        return self._kernel(build.sum_input, self._variant.masked)

    @cached_property
    def normalize(self) -> Kernel:
        variant = self._variant
        dtypes = self._parameter, STORAGE[variant.buffer_dtype]
        return self._kernel(build.normalize, *dtypes, variant.activation, variant.residual, variant.masked)

    @cached_property
    def sum_gradient(self) -> Kernel:
        return self._kernel(build.sum_gradient, self._parameter, *self._backward_fusion)

    @cached_property
    def propagate(self) -> Kernel:
        return self._kernel(build.propagate, *self._backward_fusion)
