"""Other implementations, each set up the way that suits it best."""

from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from syncnorm import _compat

_MOST_LAYERS_CHECKPOINTED = 4


def prepare(name: str, model: nn.Module) -> nn.Module:
    """The model as the contender `name` trains it."""
    if name == "FairScale":
        return import_module("fairscale.experimental.nn").SyncBatchNorm.convert_sync_batchnorm(model)
    if name == "InPlace-ABN":
        return _use_inplace_abn(model)
    if name == "checkpointing":
        _checkpoint_blocks(model)
    if name == "SyncBatchNorm":
        for layer in model.modules():
            if isinstance(layer, _compat.BatchNormBase):
                layer.__class__ = _TorchSyncBatchNorm
    return model


class _TorchSyncBatchNorm(nn.BatchNorm2d):
    """The training path of `nn.SyncBatchNorm`, which the module itself skips in a world of one."""

    def forward(self, input: Tensor) -> Tensor:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        state = self.weight, self.bias, self.running_mean, self.running_var, self.eps, self.momentum
        return _compat.TorchSyncFunction.apply(input, *state, dist.group.WORLD, dist.get_world_size())


def masked_norm(layer: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    """torch has no mask: gather the valid positions, normalize them, and scatter them back."""
    positions = x.movedim(1, -1)
    y = torch.zeros_like(positions)
    y[mask] = layer(positions[mask])
    return y.movedim(-1, 1)


def _checkpoint_blocks(module: nn.Module) -> None:
    """Checkpoints each outermost block that has only a few batch norms."""
    count = sum(isinstance(each, nn.BatchNorm2d) for each in module.modules())
    if count > _MOST_LAYERS_CHECKPOINTED or isinstance(module, nn.ModuleList | nn.ModuleDict):
        for child in module.children():
            _checkpoint_blocks(child)
    elif count and not isinstance(module, nn.BatchNorm2d):
        forward = module.forward
        # DenseNet goes on appending to the list that it has passed.
        module.forward = lambda x: checkpoint(forward, list(x) if type(x) is list else x, use_reentrant=False)


def _use_inplace_abn(model: nn.Module) -> nn.Module:
    """Replaces each batch norm and ReLU. The activation must be invertible, so it is a leaky ReLU."""
    fused, traced = import_module("inplace_abn").InPlaceABN, fx.symbolic_trace(model)
    calls = {node: traced.get_submodule(node.target) for node in traced.graph.find_nodes(op="call_module")}
    for node, module in calls.items():
        if isinstance(module, nn.ReLU) and isinstance(norm := calls.get(node.args[0]), nn.BatchNorm2d):
            traced.add_submodule(node.args[0].target, fused(norm.num_features))
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    if not any(isinstance(module, fused) for module in traced.modules()):
        raise ValueError("the network has no batch norm that ReLU follows")
    traced.recompile()
    return traced
