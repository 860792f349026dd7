"""The layer under torch.compile, export and torch.func.

A call that needs no other rank is spelled in torch's own operators, which compilers fuse and exporters
understand. A synchronized call becomes one opaque operator per direction.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from syncnorm import tracing
from syncnorm.batchnorm import operators
from syncnorm.batchnorm.checks import Settings, check_call
from syncnorm.batchnorm.passes import Buffers
from syncnorm.batchnorm.site import Site


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    buffers: Buffers,
    settings: Settings,
    site: Site | None,
) -> Tensor:
    check_call(x, weight, bias, residual, mask, *buffers, settings)
    portable = tracing.is_exporting() or tracing.is_transformed()
    if settings.batch_statistics and not portable:
        return operators.batch_norm(x, weight, bias, residual, mask, buffers, settings, site)
    if x.dtype == torch.int8 and x.is_cpu and torch.compiler.is_dynamo_compiling() and not portable:
        # Inductor's C++ for it takes over three times as long as the kernel.
        with torch.no_grad():
            return operators.int8_inference(x, weight, bias, residual, mask, *buffers[:2], *settings[2:4])
    if settings.batch_statistics and (
        mask is not None or (site is not None and not _is_ordinary(settings, site))
    ):
        raise RuntimeError(
            "torch.export, ONNX, torch.jit.trace, torch.func and forward-mode differentiation cannot "
            "follow batch statistics that are synchronized, masked, cumulative or kept biased. "
            "Call model.eval() first."
        )
    y = _in_torch_operators(x, weight, bias, residual, mask, buffers, settings)
    if buffers[2] is not None:
        buffers[2].add_(1)
    return y


def _is_ordinary(settings: Settings, site: Site) -> bool:
    """Whether this training call is what torch's own layer would do, now and whenever it is replayed."""
    recorded = tracing.is_exporting() or torch.jit.is_tracing()
    return not recorded and settings.unbiased and settings.momentum is not None and site.peers(False) is None


def _in_torch_operators(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    buffers: Buffers,
    settings: Settings,
) -> Tensor:
    mean, var, _ = buffers
    # Half types are rounded once, at the end, as in the kernels.
    fused = residual is not None or settings.slope is not None
    y = x.float() if x.dtype == torch.int8 or (fused and x.dtype != torch.float64) else x
    dtypes = [tensor.dtype for tensor in (weight, bias, mean) if tensor is not None]
    if any(dtype != y.dtype for dtype in dtypes):
        weight, bias, mean, var = (
            None if tensor is None else tensor.float() for tensor in (weight, bias, mean, var)
        )
    if mask is not None:
        y = y.where(mask.unsqueeze(1), 0)
    y = F.batch_norm(
        y, mean, var, weight, bias, settings.batch_statistics, settings.momentum or 0.0, settings.eps
    )
    if settings.batch_statistics:
        for buffer, updated in zip(buffers[:2], (mean, var), strict=True):
            if buffer is not None and updated is not None and buffer is not updated:
                buffer.copy_(updated)
    if residual is not None:
        y = y + residual
    if settings.slope is not None:
        y = F.leaky_relu(y, settings.slope) if settings.slope else F.relu(y)
    if mask is not None:
        y = y.where(mask.unsqueeze(1), 0)
    if x.dtype == torch.int8:
        y = y.clamp(-128, 127).round()
        y = y.where(y == y, 0)  # NaN; this compiles to faster code than nan_to_num
    return y.to(x.dtype)
