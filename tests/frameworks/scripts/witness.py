"""Checks the first step of each DDP model against float64 PyTorch on all ranks' images.

The scripts beside this file use their frameworks as any user would, and leave syncnorm to the launcher.
"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

import syncnorm


def watch(images_in, network_in=lambda module: module):
    """`images_in` takes the arguments of the wrapper's forward, and `network_in` the module that it wraps."""

    def on_new_child(parent, name, module):
        if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module":
            _check_first_step(parent, network_in(module), images_in)

    register_module_module_registration_hook(on_new_child)


def _check_first_step(wrapper, network, images_in):
    references = []

    def before(_, args, kwargs):
        if not network.training:
            return
        mine = torch.as_tensor(images_in(*args, **kwargs)).as_subclass(torch.Tensor)
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, mine)
        for images in torch.cat(parts), mine:
            twin = syncnorm.revert(copy.deepcopy(network)).double()
            for layer in twin.modules():
                if type(layer) is nn.SyncBatchNorm:
                    layer.__class__ = nn.BatchNorm2d
            twin(images.double())
            references.append(_statistics(twin))

    def after(*_):
        if not references:
            return
        whole, local = references
        actual = _statistics(network)
        for name, expected in whole.items():
            # float32 rounding is far below what separates this rank's statistics from the whole batch's.
            error, gap = (actual[name] - expected).norm(), (local[name] - expected).norm()
            assert error < 0.01 * gap, f"{name} is off by {error}, and local statistics by {gap}"
        print(f"whole batch in {len(whole)} layers\n", end="", flush=True)
        for hook in hooks:
            hook.remove()

    hooks = wrapper.register_forward_pre_hook(before, with_kwargs=True), wrapper.register_forward_hook(after)


def _statistics(network):
    return {
        name: torch.cat([module.running_mean, module.running_var]).as_subclass(torch.Tensor).double()
        for name, module in network.named_modules()
        if hasattr(module, "running_mean")
    }
