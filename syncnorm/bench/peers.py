"""Other implementations, each set up the way that suits it best."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import _functions


class TorchSyncBatchNorm(nn.BatchNorm2d):
    """The training path of `torch.nn.SyncBatchNorm`, which the module itself skips in a world of one."""

    def forward(self, input: Tensor) -> Tensor:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        return _functions.SyncBatchNorm.apply(
            input, self.weight, self.bias, self.running_mean, self.running_var, self.eps, self.momentum,
            dist.group.WORLD, dist.get_world_size(),
        )  # fmt: skip


class WaitingBatchNorm(nn.BatchNorm2d):
    """torch's local layer, made to wait for all ranks in each direction as any synchronized one must."""

    def __init__(self, wait: Callable[[], object], channels: int) -> None:
        super().__init__(channels)
        self._wait_for_ranks = wait

    def _wait(self, *_: object) -> None:
        self._wait_for_ranks()

    def forward(self, input: Tensor) -> Tensor:
        self._wait()
        y = super().forward(input)
        if y.grad_fn is not None:
            y.grad_fn.register_prehook(self._wait)
        return y


def fairscale_norm(channels: int) -> nn.Module:
    from fairscale.experimental.nn import SyncBatchNorm

    return SyncBatchNorm(channels)


def brevitas_convolution(*arguments: int, **options: object) -> nn.Module:
    """Binary weights scaled by each filter's mean magnitude, as ours are."""
    from brevitas.core.function_wrapper import TensorClampSte
    from brevitas.inject.enum import RestrictValueType, ScalingImplType, ScalingPerOutputType, StatsOp
    from brevitas.nn import QuantConv2d
    from brevitas.quant.binary import SignedBinaryWeightPerTensorConst

    class PerFilter(SignedBinaryWeightPerTensorConst):
        scaling_impl_type = ScalingImplType.STATS
        scaling_stats_op = StatsOp.AVE
        restrict_scaling_type = RestrictValueType.FP
        scaling_per_output_type = ScalingPerOutputType.CHANNEL
        tensor_clamp_impl = TensorClampSte  # the default overwrites the weights

    return QuantConv2d(*arguments, weight_quant=PerFilter, **options)


def masked_norm(layer: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    """torch has no mask: gather the valid positions, normalize them, and scatter them back."""
    positions = x.movedim(1, -1)
    y = torch.zeros_like(positions)
    y[mask] = layer(positions[mask])
    return y.movedim(-1, 1)
