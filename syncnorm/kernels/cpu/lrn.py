"""Local response normalization on the CPU: lays out the pipeline of `lrn_kernel` for one box."""

import itertools

import torch

from syncnorm.kernels.cpu.lrn_blocks import BLOCK
from syncnorm.kernels.cpu.lrn_kernel import CHUNK, STAGE, STREAM, local_response_norm
from syncnorm.kernels.cpu.runtime import ELEMENTS_PER_THREAD, compile_kernel, launcher
from syncnorm.kernels.cpu.simd_memory import STORAGE
from syncnorm.kernels.lrn import Box

# Long rows are cut into strips, so that a window's rows stay in the cache. Narrow strips read memory badly.
_WINDOW_CHUNKS, _NARROWEST_STRIP = 60, 2


def _chunks(elements: int) -> int:
    return -(-elements // CHUNK)


def _ring_length(chunks: int) -> int:
    """A power of two, so that a mask wraps an index."""
    return CHUNK << (chunks - 1).bit_length()


class Kernel:
    """See `syncnorm.kernels.lrn.Kernel`."""

    alignment = 1

    def __init__(self, dtype: torch.dtype, box: Box, device: torch.device, backward: bool) -> None:
        rows, inner, axes = 1, box.elements, list(box.axes)
        strips, parts = 1, _chunks(inner)
        if box.inner > CHUNK:
            rows, inner = box.rows, box.inner
            window_rows = (axes[-1].before + 1 + axes[-1].after) * axes[-1].stride // inner
            strips = -(-_chunks(inner) // max(_NARROWEST_STRIP, _WINDOW_CHUNKS // window_rows))
            parts = -(-_chunks(inner) // strips)
            axes = [axis._replace(stride=axis.stride // inner * parts * CHUNK) for axis in axes]
        if backward:
            axes += [axis.mirrored() for axis in axes]
        chunks = box.elements // inner * strips * parts

        behind = [_chunks(axis.before * axis.stride) for axis in axes]
        ahead = [_chunks(axis.after * axis.stride) for axis in axes]
        lags = list(itertools.accumulate(ahead))
        # Each stage's source, then the ring between the power and the last stage.
        spans = [back + 1 + on for back, on in zip(behind, ahead, strict=True)]
        rings = [_ring_length(span) for span in (*spans, lags[-1] - lags[len(box.axes) - 1] + 1)]
        starts = [0, *itertools.accumulate(length + BLOCK for length in rings)]
        self._stages = b"".join(
            STAGE.pack(
                axis.stride, axis.period, axis.before * axis.stride, axis.after * axis.stride,
                sum(1 << bit for bit in range(0, BLOCK - 1, axis.period)), BLOCK % axis.period, lags[i],
                starts[i], rings[i] - 1, starts[i + 1], rings[i + 1] - 1,
            )
            for i, axis in enumerate(axes)
        )  # fmt: skip

        real = torch.promote_types(dtype, torch.float32)
        self._scratch_bytes = starts[-1] * real.itemsize
        reach = sum(axis.after * axis.stride for axis in box.axes)
        walk = chunks, rows, inner, strips, parts, sum(behind), reach
        self._stream = *walk, len(box.axes), len(axes), starts[-2], rings[-1] - 1
        # Each thread fills the pipeline for itself, which should be the smaller part of its work.
        filling = sum(behind) + lags[-1] + 1
        self._threads = max(1, min(box.elements // ELEMENTS_PER_THREAD, chunks // filling))
        self._run = launcher(
            compile_kernel(local_response_norm, STORAGE[dtype], STORAGE[real]), self._threads
        )

    def __call__(self, call: bytes) -> None:
        threads = min(self._threads, torch.get_num_threads())
        scratch = torch.empty(threads * self._scratch_bytes, dtype=torch.uint8, device="cpu")
        self._run(call + STREAM.pack(scratch.data_ptr(), self._scratch_bytes, *self._stream) + self._stages)
