"""From real weights to the mix of real and binary filters, with a straight-through gradient."""

import torch
from torch import Tensor, nn

from syncnorm import kernels
from syncnorm.binary.state import Draw
from syncnorm.kernels.binary import QUANTIZE
from syncnorm.layout import has_memory

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel can read this tensor through its address."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


def quantize(weight: Tensor, draw: Draw, dtype: torch.dtype, straight_through: bool = False) -> Tensor:
    if weight.dtype not in _DTYPES:
        raise TypeError(
            f"binary layers take float16, bfloat16, float32 or float64 weights, not {weight.dtype}"
        )
    if not has_memory(weight):
        raise RuntimeError("the weight's memory has been freed; gather sharded parameters before using them")
    weight = by_filter(weight).resolve_neg()
    elements, device = weight.numel(), weight.device
    # A cast hands its gradient back without calling Python. The kernel then replaces its values.
    result = weight.to(dtype, copy=True) if straight_through else torch.empty_like(weight, dtype=dtype)
    if not elements:
        return result
    filters = weight.shape[0]
    size = elements // filters
    key = ("binary", weight.dtype, dtype, filters, size, device)
    plan = kernels.plans.get(key) or kernels.remember(key, kernels.load("binary", device).Kernels(*key[1:]))
    keys = weight.new_empty(2 * filters, dtype=torch.int64) if 0 < draw.kept < filters else None
    addresses = weight.data_ptr(), result.data_ptr(), 0 if keys is None else keys.data_ptr()
    plan.quantize(QUANTIZE.pack(filters, size, *addresses, *draw, (1 << filters.bit_length()) - 1))
    return result


def exported_weight(weight: Tensor, kept: int) -> Tensor:
    """Evaluation's weights from stock operators, for a graph that must run without syncnorm."""
    rows = weight.detach().flatten(1)
    magnitudes = rows.abs().double()
    scale = magnitudes.mean(1, keepdim=True)
    rounded = scale.to(weight.dtype)
    mixed = torch.where(rows < 0, -rounded, rounded)
    if kept:
        error = (magnitudes - scale).abs().mean(1, keepdim=True) / torch.where(scale > 0, scale, 1)
        chosen = error.topk(kept, dim=0).indices.expand(-1, rows.shape[1])
        mixed = mixed.scatter(0, chosen, rows.gather(0, chosen))
    return mixed.reshape(weight.shape) + (weight - weight.detach())


def by_filter(weight: Tensor) -> Tensor:
    """The weights with each filter in one dense run."""
    return weight if weight.is_contiguous(memory_format=torch.channels_last) else weight.contiguous()


def result_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    if weight.dtype == torch.float32 and kind in kernels.BACKENDS and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return weight.dtype
