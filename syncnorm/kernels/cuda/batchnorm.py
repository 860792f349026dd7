"""Batch normalization on a GPU: two launches per direction.

The code is specialised on the dtype, the layout and any activation but ReLU and leaky ReLU. Those two and
the other fusions are branches that a whole launch takes the same way, so a model compiles a few modules.
"""

from functools import partial

import torch
from torch import Tensor

from syncnorm.kernels.batchnorm import BACKWARD, CURVED, FORWARD, Variant
from syncnorm.kernels.cuda import geometry, runtime
from syncnorm.kernels.cuda.geometry import THREADS, parts
from syncnorm.kernels.record import Record

OPTIONS = Record("Options", "gate parameter_dtype buffer_dtype")
MASK = Record("Mask", "header positions mask outer channels inner")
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
        THREADS=THREADS,
        FAN_IN=geometry.FAN_IN,
        TICKETS=runtime.TICKETS,
        MOST_CELLS=geometry.most_cells(layout, lanes),
        FORWARD_BLOCKS=geometry.resident_blocks(layout, forward=True),
        BACKWARD_BLOCKS=geometry.resident_blocks(layout, forward=False),
    )


def mask_source() -> str:
    return runtime.source("mask.cuh mask.cu", MASK)


class Kernels:
    """See `syncnorm.kernels.batchnorm.Kernels`. Its methods are attributes, to save a call each."""

    alignment = 16
    sum_rows = 4

    def __init__(self, variant: Variant, outer: int, channels: int, inner: int, device: torch.device) -> None:
        self._shape = outer, channels, inner
        dtype, codes = variant.dtype, runtime.DTYPE_CODES
        lanes, card = geometry.lanes(dtype.itemsize), runtime.card(device)
        gate = _GATES[variant.gate]
        options = OPTIONS.pack(gate, codes[variant.parameter_dtype], codes[variant.buffer_dtype])
        partial_sums = []

        def launcher(name: str, *, forward: bool, sums: bool) -> runtime.Kernel:
            plan = geometry.plan(self._shape, lanes, card, sums=sums, forward=forward)
            partial_sums.append(plan.partial_sums)
            code = source(dtype, plan.layout, variant.activation, sums=sums)
            return runtime.launcher(code, name, device, plan.grid, plan.block, options + plan.packed)

        self.sum_input = launcher("sum_input", forward=True, sums=True)
        self.normalize = launcher("normalize", forward=True, sums=False)
        self.sum_gradient = launcher("sum_gradient", forward=False, sums=True)
        self.propagate = launcher("propagate", forward=False, sums=False)
        size = 2 + 4 * channels + 2 * max(partial_sums)  # as channels.cuh divides it
        self.scratch = partial(runtime.scratch, device, size, any(partial_sums))

        self._mask_words = parts(outer * channels * inner, 64)
        blocks = min(parts(outer * inner, THREADS), 8 * card.multiprocessors)
        on_mask = partial(runtime.launcher, mask_source(), device=device, block=(THREADS,))
        self._pack_positions = on_mask("pack_positions", grid=(blocks,))
        self._spread_positions = on_mask("spread_positions", grid=(parts(self._mask_words, THREADS),))

    def prepare_mask(self, mask: Tensor) -> Tensor:
        words = _MASK_HEADER + self._mask_words  # the positions' own bits follow, with a word to spare
        packed = mask.new_empty(words + mask.numel() // 64 + 2, dtype=torch.int64)
        packed[:_MASK_HEADER].zero_()
        call = MASK.pack(packed.data_ptr(), packed.data_ptr() + 8 * words, mask.data_ptr(), *self._shape)
        self._pack_positions(call)
        self._spread_positions(call)
        return packed
