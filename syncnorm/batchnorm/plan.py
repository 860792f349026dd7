"""A checked kind of call, and its two passes: reduce locally, exchange once, apply locally.

This is the only place where kernels meet transports.
"""

import copy
import ctypes
import math
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

from syncnorm import kernels
from syncnorm._compat import backward_id
from syncnorm.batchnorm import scope
from syncnorm.batchnorm.checks import Options, Settings, Tensors, check_call
from syncnorm.batchnorm.member import Exchanges, Member
from syncnorm.comm import Group, Message, resolve
from syncnorm.inputs import describe
from syncnorm.kernels.batchnorm import BACKWARD, CUMULATIVE, FORWARD, Kernels, Variant
from syncnorm.layout import Layout, is_readable, readable

NO_BUFFERS = None, None, None
_NEEDS_CENTRE = math.inf


def group_of(member: Member) -> Group | None:
    """The ranks that share this training call's statistics, or None for this rank alone."""
    if scope.current.block is not None and scope.is_local(member.local_spans):
        return None
    if member.lost:
        raise RuntimeError(
            f"{member.label()} synchronized over a communicator or process group, which pickling cannot "
            "keep. Set its `process_group` again, or call syncnorm.convert(model, process_group)."
        )
    group = resolve(member.process_group)
    if member.local_spans and group is not None and backward_id() != -1:
        scope.check_recomputation(member.local_spans)
    return group


def without_positions(tensors: Tensors) -> Tensors:
    """The call of a rank that has run out of batches, with all of its input masked."""
    x = tensors[0]
    return *tensors[:4], x.new_zeros(x.shape[:1] + x.shape[2:], dtype=torch.bool), *tensors[5:]


def plan_for(tensors: Tensors, options: Options) -> tuple["Plan | None", list[int]]:
    """The plan for a call and its tensors' addresses. It is None for tensors that no kernel can take."""
    description, addresses = describe(tensors)
    if description is None:
        return None, addresses
    plan = kernels.plans.get((description, options))
    mean, var = tensors[5:7]
    # The key holds all that the checks read, but for whether a buffer requires a gradient.
    if plan is not None and (mean is None or not (mean.requires_grad or var.requires_grad)):
        return plan, addresses
    if any(isinstance(option, Tensor) for option in options):  # its value may change while its hash stays
        numbers: Any = tuple(option.item() if isinstance(option, Tensor) else option for option in options)
        return plan_for(tensors, numbers)
    check_call(tensors, Settings(*options))
    if tensors[0].device.type not in kernels.BACKENDS:
        return None, addresses
    return kernels.remember((description, options), Plan(tensors, Settings(*options))), addresses


class Plan:
    def __init__(self, tensors: Tensors, settings: Settings) -> None:
        x, weight, bias, residual, mask, mean, var, batches = tensors
        self.settings, self.device = settings, x.device
        self.made_at = time.perf_counter()
        self.batch_statistics = settings.batch_statistics
        self.layout = layout = Layout.of(x)
        usual = torch.float64 if x.dtype == torch.float64 else torch.float32
        parameters = [tensor for tensor in (weight, bias) if tensor is not None]
        flat = settings.activation == "leaky_relu" and not settings.slope
        self.variant = variant = Variant(
            dtype=x.dtype,
            parameter_dtype=parameters[0].dtype if parameters else usual,
            buffer_dtype=usual if mean is None else mean.dtype,
            activation="relu" if flat else settings.activation,
            residual=residual is not None,
            masked=mask is not None and layout.outer > 0,
        )
        shape = layout.outer, layout.channels, layout.inner
        self.kernels: Kernels = kernels.load("batchnorm", x.device).Kernels(variant, *shape, x.device)
        self.differentiable = x.dtype != torch.int8
        self._centred = x.dtype == torch.float64  # its sums are always taken about the mean
        self._gate_words = x.numel() // 64 + 2 if variant.gate == "stored" else 0

        fitting = [layout.fits(one, self.kernels.alignment) for one in (x, residual) if one is not None]
        # Whether a kernel can update the buffers where they are.
        self.writes_buffers = _are_dense(mean, var, batches) and (
            batches is None or (batches.dtype, batches.device) == (torch.int64, x.device)
        )
        self._needs_copies = not (all(fitting) and _are_dense(weight, bias, mean, var, batches))
        self._ready_for_backward = describe((x, x))[0] if fitting[0] else ()

        momentum = CUMULATIVE if settings.momentum is None else settings.momentum
        self._forward_fields = *shape, bool(settings.unbiased), settings.slope, settings.eps, momentum
        self._backward_fields = *shape, settings.slope
        self._forward_phase = "forward", 1 + self.kernels.sum_rows * layout.channels
        self._backward_phase = "backward", 2 * layout.channels
        empty = partial(torch.empty_strided, device=x.device)
        self._new_activation = partial(empty, layout.shape, layout.strides, dtype=x.dtype)
        self._new_saved = partial(empty, (1 + 4 * layout.channels,), (1,), dtype=torch.float64)
        self._new_parameter = partial(empty, (layout.channels,), (1,), dtype=variant.parameter_dtype)

    def exchanges_of(self, member: Member) -> Exchanges | None:
        group = group_of(member)
        return None if group is None else member.met.get(group) or member.meet(group, self.device)

    def forward(
        self,
        exchanges: Exchanges | None,
        tensors: Tensors,
        addresses: list[int],
        writing: bool,
        keep_state: bool,
    ) -> tuple[Tensor, Any, Tensor | None]:
        """The output and, with `keep_state`, the per-channel state and the gates that backward needs.

        With `writing`, the kernel updates the buffers.
        """
        backend = self.kernels
        if self._needs_copies:
            tensors = self._copies(tensors)
            addresses = describe(tensors)[1]
        x, weight, bias, residual, mask, mean, var, batches = addresses
        if self.batch_statistics and not writing:
            mean = var = batches = 0
        if tensors[4] is not None:
            packed_mask = self._pack_mask(tensors[4])
            mask = packed_mask.data_ptr()
        y = self._new_activation()
        saved = gates = message = None
        if keep_state:
            saved = self._new_saved()
            if self._gate_words:
                gates = saved.new_empty(self._gate_words, dtype=torch.int64)
        scratch = backend.scratch()
        work = local = scratch.data_ptr()
        total = local if self.batch_statistics else 0
        if exchanges is not None:
            phase = self._forward_phase
            message = (exchanges.made.get(phase) or exchanges.get(*phase)).open(self.device)
            local, total = message.local, message.total
        call = FORWARD.pack(
            work, local, total, mask,
            0 if gates is None else gates.data_ptr(), 0 if saved is None else saved.data_ptr(),
            x, residual, y.data_ptr(), weight, bias, mean, var, batches, 0, *self._forward_fields,
        )  # fmt: skip
        if self.batch_statistics:
            count = _NEEDS_CENTRE if self._centred else self._sum_input(message, scratch, call)
            if count == _NEEDS_CENTRE:
                centre = self._find_centre(exchanges, scratch, call)
                call = FORWARD.replace(call, centre=centre.data_ptr())
                count = self._sum_input(message, scratch, call)
            if count == 1:
                where = "on all ranks together" if exchanges else "in the batch"
                raise ValueError(
                    f"Expected more than 1 value per channel when training, but there is 1 {where}; "
                    f"this input has shape {tuple(self.layout.shape)}"
                )
        backend.normalize(call)
        return y, saved, gates

    def backward(
        self,
        exchanges: Exchanges | None,
        dy: Tensor,
        x: Tensor,
        mask: Tensor | None,
        saved: Tensor,
        gates: Tensor | None,
        wanted: tuple[bool, ...],
        residual: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        """The `wanted` ones of the gradients of x, weight, bias and residual.

        The residual itself is given for a curved activation.
        """
        backend = self.kernels
        description, addresses = describe((x, dy))
        ready = description == self._ready_for_backward
        if not ready or mask is not None or gates is not None or residual is not None:
            self.check_saved(x, mask, gates, residual)
        if residual is not None:
            residual = self.layout.conform(residual, backend.alignment)
        if not ready:
            if description is None:
                raise TypeError(f"batch norm's backward needs ordinary dense tensors, not {type(dy)}")
            x, dy = self.layout.conform(x, backend.alignment), self.layout.conform(dy, backend.alignment)
            addresses = [x.data_ptr(), dy.data_ptr()]
        dx = self._new_activation() if wanted[0] else None
        dweight = self._new_parameter() if wanted[1] else None
        dbias = self._new_parameter() if wanted[2] else None
        gated = (
            self._new_activation() if wanted[3] and (self.variant.activation or self.variant.masked) else None
        )
        if mask is not None:
            mask = self._pack_mask(mask)
        scratch = backend.scratch()
        work = local = scratch.data_ptr()
        total = local if self.batch_statistics else 0
        message = None
        if exchanges is not None:  # even if dx is not wanted here, since another rank may want its own
            phase = self._backward_phase
            message = (exchanges.made.get(phase) or exchanges.get(*phase)).open(self.device)
            local, total = message.local, message.total
        call = BACKWARD.pack(
            work, local, total,
            0 if mask is None else mask.data_ptr(), 0 if gates is None else gates.data_ptr(),
            saved.data_ptr(), *addresses,
            0 if dx is None else dx.data_ptr(), 0 if gated is None else gated.data_ptr(),
            0 if dweight is None else dweight.data_ptr(), 0 if dbias is None else dbias.data_ptr(),
            0 if residual is None else residual.data_ptr(), *self._backward_fields,
        )  # fmt: skip
        if self.batch_statistics or wanted[1] or wanted[2]:
            backend.sum_gradient(call)
        if message is not None:
            self._allreduce(message)
        if (dx is not None or gated is not None) and self.layout.outer:
            backend.propagate(call)
        return dx, dweight, dbias, (dy if gated is None else gated) if wanted[3] else None

    def check_saved(
        self, x: Tensor, mask: Tensor | None, gates: Tensor | None, residual: Tensor | None
    ) -> None:
        """Saved-tensor hooks may give back something else than they were given."""
        shape = self.layout.shape
        for tensor, expected in (
            (x, (shape, self.variant.dtype)),
            (residual, (shape, self.variant.dtype)),
            (mask, (shape[:1] + shape[2:], torch.bool)),
            (gates, ((self._gate_words,), torch.int64)),
        ):
            if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != (*expected, self.device):
                raise RuntimeError(
                    "a tensor that batch norm saved came back with another size, dtype or device"
                )
        if not _are_dense(gates):
            raise RuntimeError("the bits that batch norm saved came back strided or without memory")

    def frozen_relu(self) -> "Plan":
        """A plan whose backward has fixed statistics, and gives 0 where the activation is closed."""
        plan = copy.copy(self)
        plan.batch_statistics, plan._backward_fields = False, (*self._backward_fields[:-1], 0.0)
        return plan

    def _copies(self, tensors: Tensors) -> Tensors:
        """The tensors, with a copy in place of each that a kernel cannot read."""
        x, weight, bias, residual, mask, mean, var, batches = tensors
        x, residual = (
            None if one is None else self.layout.conform(one, self.kernels.alignment) for one in (x, residual)
        )
        weight, bias, mean, var, batches = (
            None if one is None else readable(one).contiguous() for one in (weight, bias, mean, var, batches)
        )
        return x, weight, bias, residual, mask, mean, var, batches

    def _pack_mask(self, mask: Tensor) -> Tensor:
        if not self.variant.masked:  # the input is empty
            return mask
        return self.kernels.prepare_mask(self.layout.fold_positions(readable(mask)))

    def _sum_input(self, message: Message | None, scratch: Tensor, call: bytes) -> float | None:
        """Sums over all ranks. Returns the count if the host knows it."""
        self.kernels.sum_input(call)
        if message is None:
            if scratch.is_cpu:
                return ctypes.c_double.from_address(scratch.data_ptr()).value  # `item()` takes 1 µs
            # Waiting for a GPU to count a mask would leave it idle.
            return None if self.variant.masked else self.layout.outer * self.layout.inner
        count = self._allreduce(message)
        # Where the host does not wait, it is left to the ranks with no data to notice a count of 1.
        if count is None and (self.kernels.sum_rows == 2 or not self.layout.outer) and self._may_wait():
            count = message.first()
        return count

    def _allreduce(self, message: Message) -> float | None:
        return message.allreduce()

    def _may_wait(self) -> bool:
        return self.device.type != "cuda" or not torch.cuda.is_current_stream_capturing()

    def _find_centre(self, exchanges: Exchanges | None, scratch: Tensor, call: bytes) -> Tensor:
        """The mean, from a pass and an exchange of its own."""
        origin = scratch.new_zeros(self.layout.channels)
        self.kernels.sum_input(
            FORWARD.replace(call, local=scratch.data_ptr(), total=0, centre=origin.data_ptr())
        )
        sums = scratch[: 1 + len(origin)]
        if exchanges is not None:
            sums = exchanges.get("forward (mean)", len(sums)).sum(sums)
        return sums[1:] / sums[0].clamp(min=1)


def _are_dense(*vectors: Tensor | None) -> bool:
    return all(one is None or (is_readable(one) and one.is_contiguous()) for one in vectors)
