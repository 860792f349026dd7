"""Folds any dense layout to (outer, C, inner), the only shape that kernels know."""

from dataclasses import dataclass

import torch
from torch import Tensor

from syncnorm._compat import is_zero_tensor


def has_memory(tensor: Tensor) -> bool:
    """Whether its storage reaches its last element, which it stops doing when FSDP frees it."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    return not tensor.numel() or (tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() >= needed)


def is_readable(tensor: Tensor) -> bool:
    """Whether its memory holds its values."""
    return has_memory(tensor) and not tensor.is_neg()


def readable(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy whose memory holds its values."""
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if not has_memory(tensor):
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no memory: was its storage freed?")
    return tensor.resolve_neg()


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
        return is_readable(tensor) and not tensor.data_ptr() % alignment and self._holds(tensor)

    def conform(self, tensor: Tensor, alignment: int) -> Tensor:
        """`tensor` if it fits, or else a copy."""
        if self.fits(tensor, alignment):
            return tensor
        copy = torch.empty_strided(self.shape, self.strides, dtype=tensor.dtype, device=tensor.device)
        return copy.copy_(readable(tensor))

    def _holds(self, tensor: Tensor) -> bool:
        # The stride of an axis of length 1 says nothing about the order in memory.
        axes = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return all(length == 1 or ours == theirs for length, ours, theirs in axes)

    def fold_positions(self, positions: Tensor) -> Tensor:
        """A tensor of this shape less the channel axis, made contiguous in (outer, inner) order."""
        strides = self.strides[:1] + self.strides[2:]
        return positions.permute(sorted(range(len(strides)), key=lambda axis: -strides[axis])).contiguous()
