"""Batch normalization on a GPU: two launches per direction.

The code is specialised on the dtype, the layout and any activation but ReLU and leaky ReLU. Those two and
the other fusions are branches that a whole launch takes the same way, so a model compiles a few modules.
"""

from functools import partial

import torch
from torch import Tensor

from syncnorm.kernels.batchnorm import BACKWARD, CURVED, FORWARD, Variant
from syncnorm.kernels.cuda import geometry, runtime
from syncnorm.kernels.record import Record

OPTIONS = Record("Options", "gate parameter_dtype buffer_dtype")
MASK = Record("Mask", "header mask count first outer channels inner")
_GATES = {"none": 0, "recomputed": 1, "stored": 2}  # `enum Gate` in activation.cuh
SPECIALISED = ("relu6", *CURVED)  # `enum Activation` there, after its first
_MASK_HEADER = 2  # int64 words; `MaskHeader` in mask.cuh


def source(dtype: torch.dtype, layout: geometry.Layout, activation: str | None = None, *, sums: bool) -> str:
    """The code of both directions' sums, or of both directions' outputs."""
    lanes = geometry.lanes(dtype.itemsize)
    files = "reduce.cuh batchnorm_sums.cu" if sums else "batchnorm_outputs.cu"
    return runtime.source(
        f"mask.cuh walk.cuh packets.cuh channels.cuh activation.cuh {files}",
        FORWARD,
        BACKWARD,
        OPTIONS,
        geometry.WALK,
        ELEMENT=dtype,
        ACTIVATION=1 + SPECIALISED.index(activation) if activation in SPECIALISED else 0,
        COLUMNS=layout.columns,
        RAGGED=layout.ragged,
        ANY_SIZE=layout.any_size,
        LANES=lanes,
        CHUNK=geometry.CHUNK,
        DEPTH=geometry.DEPTH,
        THREADS=geometry.THREADS,
        FAN_IN=geometry.FAN_IN,
        TICKETS=runtime.TICKETS,
        MOST_CELLS=geometry.most_cells(layout, lanes),
        FORWARD_BLOCKS=geometry.resident_blocks(layout, sums=sums, forward=True),
        BACKWARD_BLOCKS=geometry.resident_blocks(layout, sums=sums, forward=False),
    )


def mask_source() -> str:
    return runtime.source("mask.cuh mask.cu", MASK)


class Kernels:
    """See `syncnorm.kernels.batchnorm.Kernels`. Its methods are attributes, to save a call each."""

    alignment = 16
    sum_rows = 4

    def __init__(self, variant: Variant, outer: int, channels: int, inner: int, device: torch.device) -> None:
        self._shape, self._device = (outer, channels, inner), device
        dtype = variant.dtype
        lanes, multiprocessors = geometry.lanes(dtype.itemsize), runtime.multiprocessors(device)
        shared = runtime.shared_memory(device)
        codes = runtime.DTYPE_CODES
        options = OPTIONS.pack(
            _GATES[variant.gate], codes[variant.parameter_dtype], codes[variant.buffer_dtype]
        )
        partial_sums = []

        def launcher(name: str, *, forward: bool, sums: bool) -> runtime.Kernel:
            plan = geometry.plan(
                self._shape, lanes, multiprocessors, sums=sums, forward=forward, shared_memory=shared
            )
            if sums:
                partial_sums.append(plan.grid[0] * plan.grid[1] * plan.cells)
            code = source(dtype, plan.layout, variant.activation, sums=sums)
            return runtime.launcher(code, name, device, plan.grid, plan.block, options + plan.packed)

        self.sum_input = launcher("sum_input", forward=True, sums=True)
        self.normalize = launcher("normalize", forward=True, sums=False)
        self.sum_gradient = launcher("sum_gradient", forward=False, sums=True)
        self.propagate = launcher("propagate", forward=False, sums=False)
        self._mask_words = -(-outer * channels * inner // 64)
        grid, block = (-(-8 * self._mask_words // geometry.THREADS),), (geometry.THREADS,)
        self._pack_mask = runtime.launcher(mask_source(), "pack_mask", device, grid, block)
        size = 2 + 4 * channels + 2 * max(partial_sums)  # as channels.cuh divides it
        self.scratch = partial(runtime.scratch, device, size)

    def prepare_mask(self, mask: Tensor) -> Tensor:
        if self._shape[0] == 0:
            return torch.zeros(_MASK_HEADER, dtype=torch.int64, device=self._device)
        packed = torch.empty(_MASK_HEADER + self._mask_words, dtype=torch.int64, device=self._device)
        count, first = mask.sum(), mask.view(torch.uint8).argmax()
        addresses = [tensor.data_ptr() for tensor in (packed, mask, count, first)]
        self._pack_mask(MASK.pack(*addresses, *self._shape))
        return packed
