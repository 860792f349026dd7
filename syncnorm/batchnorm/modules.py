"""The synchronized layers."""

import copy
import sys
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm

from syncnorm.batchnorm import naming
from syncnorm.batchnorm.autograd import batch_norm
from syncnorm.batchnorm.checks import slope_of
from syncnorm.batchnorm.passes import NO_BUFFERS
from syncnorm.batchnorm.site import Site

_USUAL_RANKS = (2, 3, 4, 5)


class SyncBatchNorm(_BatchNorm):
    """y = activation(γ·(x − μ)/√(σ² + ε) + β + residual), for x of shape (N, C, ...).

    In training, μ and σ² are taken over every element of a channel on every rank of the group. Ranks may
    hold different numbers of elements, or none. Evaluation never communicates.

    Takes the arguments of `torch.nn.SyncBatchNorm`, and:

    Args:
        process_group: None (all ranks), "node", an int k (k consecutive ranks), an mpi4py communicator
            or a torch process group.
        activation: None, "relu" or "leaky_relu".
        negative_slope: the slope of "leaky_relu".
        use_global_stats: True always uses the running statistics and never updates them. False uses
            this rank's batch in evaluation. None follows `train()` and `eval()`.
        unbiased_running_var: False keeps the biased variance, as Paddle and ONNX do.
    """

    _input_ranks: tuple[int, ...] = ()  # any from 2 up

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | None = None,
        negative_slope: float = 0.01,
        use_global_stats: bool | None = None,
        unbiased_running_var: bool = True,
    ) -> None:
        if num_features < 1:
            raise ValueError(f"num_features must be at least 1, not {num_features}")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias", None)
        self._configure(process_group, activation, negative_slope, use_global_stats, unbiased_running_var)

    def _configure(
        self,
        process_group: Any = None,
        activation: str | None = None,
        negative_slope: float = 0.01,
        use_global_stats: bool | None = None,
        unbiased_running_var: bool = True,
    ) -> None:
        """Adds all that this class has beyond torch's batch norm."""
        slope_of(activation, negative_slope)
        if use_global_stats and self.running_mean is None:
            raise ValueError(
                "use_global_stats=True needs running statistics, but track_running_stats is False"
            )
        self._site = Site(process_group, naming.origin(), layer=self)
        self.activation = activation
        self.negative_slope = negative_slope
        self.use_global_stats = use_global_stats
        self.unbiased_running_var = unbiased_running_var

    @property
    def process_group(self) -> Any:
        return self._site.process_group

    @process_group.setter
    def process_group(self, process_group: Any) -> None:
        self._site = self._site.renewed(process_group, self)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """`residual` has the input's shape. `mask` lacks its channel axis, and is False at padding."""
        slope = None if self.activation is None else slope_of(self.activation, self.negative_slope)
        if not isinstance(input, Proxy):
            return self._normalize(input, residual, mask, slope)
        # Under torch.fx, be a leaf as torch's layer is, unless a subclass's forward is being traced through.
        tracer: Any = input.tracer
        if type(self).forward is SyncBatchNorm.forward:
            return tracer.create_proxy(
                "call_module", tracer.path_of_module(self), (input, residual, mask), {}
            )
        return tracer.create_proxy("call_method", "_normalize", (self, input, residual, mask, slope), {})

    def _normalize(
        self, input: Tensor, residual: Tensor | None, mask: Tensor | None, slope: float | None
    ) -> Tensor:
        if input.dim() not in (self._input_ranks or _USUAL_RANKS):
            self._check_input_dim(input)
        try:  # five module attributes take 3 µs to read, which tiny inputs would feel
            parameters, registered = self._parameters, self._buffers
            weight, bias, batches = (
                parameters["weight"],
                parameters["bias"],
                registered["num_batches_tracked"],
            )
            mean, var = registered["running_mean"], registered["running_var"]
        except KeyError:  # parametrized, pruned or swapped for a plain tensor
            weight, bias, batches = self.weight, self.bias, self.num_batches_tracked
            mean, var = self.running_mean, self.running_var
        site, buffers = None, NO_BUFFERS  # type: Any, Any
        if self.training and not self.use_global_stats:
            site = self._site
            if self.track_running_stats:
                buffers = mean, var, batches
        elif self.use_global_stats is not False:
            buffers = mean, var, None
        batch_statistics = site is not None or (buffers[0] is None and not self.use_global_stats)
        options = batch_statistics, self.momentum, self.eps, slope, self.unbiased_running_var
        # Where there are tensors, their size counts: pruning leaves `num_features` stale.
        if weight is None and buffers[0] is None and input.shape[1] != self.num_features:
            raise ValueError(f"the layer has {self.num_features} channels, but the input is {input.shape}")
        return batch_norm(input, weight, bias, residual, mask, buffers, options, site)

    def _check_input_dim(self, input: Tensor) -> None:
        rank, ranks = input.dim(), self._input_ranks
        if rank not in ranks if ranks else rank < 2:
            wanted = " or ".join([f"{allowed}D" for allowed in ranks]) or "at least 2D"
            raise ValueError(f"expected {wanted} input (got {rank}D input)")

    def _options(self) -> dict[str, Any]:
        """The settings that torch's layer lacks, where they differ from its behaviour."""
        options = {
            "activation": self.activation,
            "negative_slope": self.negative_slope if self.activation == "leaky_relu" else None,
            "use_global_stats": self.use_global_stats,
            "unbiased_running_var": None if self.unbiased_running_var else False,
        }
        return {name: value for name, value in options.items() if value is not None}

    def extra_repr(self) -> str:
        options = self._options() | (
            {} if self.process_group is None else {"process_group": self.process_group}
        )
        return ", ".join([super().extra_repr(), *(f"{name}={value!r}" for name, value in options.items())])

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        # The one method of ours that torch's converter calls before it drops these options unasked.
        caller = self._options() and sys._getframe(1).f_code.co_name
        if caller == "convert_sync_batchnorm":
            raise RuntimeError(
                f"convert_sync_batchnorm would drop {self._options()} from a synchronized layer. "
                "Leave that call out; in Lightning, leave out sync_batchnorm=True."
            )
        return super().named_children()

    def _replicate_for_data_parallel(self) -> Self:
        if self.training and not self.use_global_stats:
            raise RuntimeError("nn.DataParallel cannot synchronize batch norm. Use DistributedDataParallel.")
        return super()._replicate_for_data_parallel()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._site = self._site.renewed(self.process_group, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Spelled out, or a parametrized layer would be copied without `__setstate__`.
        replica = memo[id(self)] = object.__new__(type(self))
        replica.__setstate__(copy.deepcopy(nn.Module.__getstate__(self), memo))
        return replica


class SyncBatchNorm1d(SyncBatchNorm, nn.BatchNorm1d):
    """`SyncBatchNorm` for (N, C) and (N, C, L)."""

    _input_ranks = (2, 3)


class SyncBatchNorm2d(SyncBatchNorm, nn.BatchNorm2d):
    """`SyncBatchNorm` for (N, C, H, W)."""

    _input_ranks = (4,)


class SyncBatchNorm3d(SyncBatchNorm, nn.BatchNorm3d):
    """`SyncBatchNorm` for (N, C, D, H, W)."""

    _input_ranks = (5,)
