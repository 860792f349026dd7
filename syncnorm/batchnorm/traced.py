"""The layer where kernels cannot be called directly: under tracers and transforms, or on unusual tensors.

A call that needs no other rank is spelled in torch's own operators, which every tool understands. Under
torch.compile, and for other ranks, batch statistics become one opaque operator per direction.
"""

import operator
import sys
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from syncnorm import _compat, tracing
from syncnorm.batchnorm import operators, profiling, scope
from syncnorm.batchnorm.activations import activate
from syncnorm.batchnorm.checks import Settings, Tensors, check_call
from syncnorm.batchnorm.member import Member, functional_member, numbered
from syncnorm.batchnorm.moments import batch_moments, update_running
from syncnorm.batchnorm.plan import NO_BUFFERS, group_of
from syncnorm.comm.groups import is_communicator, resolve

GRAPHED_DEVICE = "cuda"


def batch_norm(tensors: Tensors, settings: Settings, member: Member | None) -> Tensor:
    x = tensors[0]
    if not torch.jit.is_tracing():  # which would record the checks
        check_call(tensors, settings)
    portable = tracing.is_exporting() or tracing.is_transformed()
    if torch.compiler.is_dynamo_compiling() and not portable:
        if settings.batch_statistics and not x.is_meta:
            return operators.batch_norm(tensors, settings, member, _is_replayable(x, member))
        if x.dtype == torch.int8 and x.is_cpu:  # Inductor's C++ takes over three times as long as the kernel
            with torch.no_grad():
                return operators.quantized(*tensors[:7], *settings[2:5])
    elif member is not None and (member.collected is not None or _needs_other_ranks(x, member)):
        if portable:
            raise RuntimeError(
                "torch.export, ONNX, torch.jit.trace, torch.func and forward-mode differentiation cannot "
                "follow statistics that are synchronized across ranks. Call model.eval() first, or use "
                "`with syncnorm.local():`."
            )
        if any(isinstance(tensor, DTensor) for tensor in tensors):
            raise TypeError(
                "Synchronized batch norm takes each rank's own part of the batch and whole parameters, "
                "not a DTensor: pass x.to_local()."
            )
        return operators.batch_norm(tensors, settings, member, False)
    elif member is not None and not (portable or tracing.is_recorded()) and tracing.in_backward():
        tensors = *tensors[:5], *NO_BUFFERS  # checkpointing's second run
    return _in_torch_operators(tensors, settings)


def _is_replayable(x: Tensor, member: Member | None) -> bool:
    """Whether a CUDA graph may hold this call. What is read here, the compiler checks again at each call."""
    if x.device.type != GRAPHED_DEVICE or member is None:
        return member is None
    if scope.open_blocks or member.local_spans or member.lost:
        return False
    if profiling.run is not None or member.collected is not None:
        return False
    group, started = member.process_group, torch.distributed.group.WORLD is not None
    return not is_communicator(group) and _needs_no_host(group, x.device, started)


@torch.compiler.assume_constant_result
def _needs_no_host(process_group: Any, device: torch.device, started: bool) -> bool:
    group = resolve(process_group)
    return group is None or group.job.adds_on(device)


def compiled_member(process_group: Any) -> Member:
    """`functional_member` under torch.compile."""
    if not is_communicator(process_group):
        return _constant_member(process_group, None, 0)
    # torch 2.11 cannot take an mpi4py communicator as a constant. `index` keeps its handle static.
    return _constant_member(None, operator.index(process_group.handle), id(process_group))


@torch.compiler.assume_constant_result
def _constant_member(process_group: Any, mpi_handle: int | None, identity: int) -> Member:
    """Taking a communicator's `identity` makes a graph check it before it is reused."""
    if mpi_handle is not None:
        process_group = sys.modules["mpi4py.MPI"].Intracomm.fromhandle(mpi_handle)
    return functional_member(process_group)


@torch.compiler.assume_constant_result
def _is_alone_when_exported(number: int) -> bool:
    return group_of(numbered[number]) is None


def _needs_other_ranks(x: Tensor, member: Member) -> bool:
    if tracing.is_exporting():
        return not _is_alone_when_exported(member.number)
    only_shapes = x.is_meta or (isinstance(x, _compat.FakeTensor) and not tracing.is_recorded())
    return not only_shapes and tracing.uncompiled(group_of)(member) is not None


def _in_torch_operators(tensors: Tensors, settings: Settings) -> Tensor:
    """For a plain layer, exactly the operators that torch's would run."""
    x, weight, bias, residual, mask, mean, var, batches = tensors
    # Half types are rounded once, at the end, as in the kernels.
    fused = residual is not None or settings.activation is not None
    y = x.float() if x.dtype == torch.int8 or (fused and x.dtype in (torch.float16, torch.bfloat16)) else x
    if mask is not None:
        y = y.where(mask.unsqueeze(1), 0)
        residual = None if residual is None else residual.where(mask.unsqueeze(1), 0)
    dtypes = [tensor.dtype for tensor in (weight, bias, mean) if tensor is not None]
    mixed = any(dtype != y.dtype for dtype in dtypes) and any(dtype != torch.float32 for dtype in dtypes)
    if settings.batch_statistics and (mask is not None or not settings.unbiased or mixed):
        y = _by_formula(y, tensors, settings)
    else:
        if mixed:
            weight, bias, mean, var = (
                None if one is None else one.float() for one in (weight, bias, mean, var)
            )
        momentum = settings.momentum
        if batches is not None:
            batches.add_(1)
        if momentum is None:
            momentum = 0.0 if batches is None else 1 / float(batches)
        y = F.batch_norm(y, mean, var, weight, bias, settings.batch_statistics, momentum, settings.eps)
    y = activate(y if residual is None else y + residual, settings.activation, settings.slope)
    if mask is not None:
        y = y.where(mask.unsqueeze(1), 0)
    if x.dtype == torch.int8:
        y = y.clamp(-128, 127).round()
        y = y.where(y == y, 0)  # NaN; this compiles to faster code than nan_to_num
    return y if y.dtype == x.dtype else y.to(x.dtype)


def _by_formula(x: Tensor, tensors: Tensors, settings: Settings) -> Tensor:
    """Batch statistics of a kind that torch's operator lacks."""
    _, weight, bias, _, mask, *buffers = tensors
    shape = [-1, *[1] * (x.dim() - 2)]
    mean, variance, count = batch_moments(x, mask)
    update_running(buffers, (mean.detach(), variance.detach(), count), True, settings)
    gain = (variance + settings.eps).rsqrt()
    y = (x - mean.view(shape)) * (gain if weight is None else gain * weight).view(shape)
    return y if bias is None else y + bias.view(shape)
