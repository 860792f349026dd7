"""Folds any dense layout to (outer, C, inner), the only shape that kernels know."""

from dataclasses import dataclass

import torch
from torch import Tensor


def has_memory(tensor: Tensor) -> bool:
    """False once its storage is freed, when the address of a view is just its offset."""
    return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize


@dataclass(frozen=True)
class Layout:
    outer: int
    channels: int
    inner: int
    shape: torch.Size
    strides: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        """x's own layout if it is dense, and otherwise that of `torch.empty_like(x)`."""
        strides = torch.empty_like(x, device="meta").stride()
        size, channels = x.numel(), x.shape[1]
        if size == 0:
            return cls(0, channels, 1, x.shape, strides)
        inner = strides[1] if channels > 1 else size
        return cls(size // (channels * inner), channels, inner, x.shape, strides)

    def fits(self, tensor: Tensor, alignment: int) -> bool:
        """Whether a kernel can read `tensor` in this layout."""
        aligned = has_memory(tensor) and not tensor.data_ptr() % alignment
        return aligned and (tensor.stride() == self.strides or self._holds(tensor))

    def conform(self, tensor: Tensor, alignment: int) -> Tensor:
        """`tensor` if it fits, or else a copy."""
        if self.fits(tensor, alignment):
            return tensor
        zeros = tensor._is_zerotensor()  # autograd's gradient of a step function
        if not has_memory(tensor) and self.outer and not zeros:
            raise ValueError(f"a tensor of shape {tuple(self.shape)} has no memory: was its storage freed?")
        copy = torch.empty_strided(self.shape, self.strides, dtype=tensor.dtype, device=tensor.device)
        return copy.zero_() if zeros else copy.copy_(tensor)

    def _holds(self, tensor: Tensor) -> bool:
        # The stride of an axis of length 1 says nothing about the order in memory.
        axes = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return all(length == 1 or ours == theirs for length, ours, theirs in axes)

    def fold_positions(self, positions: Tensor) -> Tensor:
        """A tensor of this shape less the channel axis, made contiguous in (outer, inner) order."""
        strides = self.strides[:1] + self.strides[2:]
        return positions.permute(sorted(range(len(strides)), key=lambda axis: -strides[axis])).contiguous()
