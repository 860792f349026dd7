"""`low_memory()` on several ranks, under each of torch's wrappers."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import syncnorm
from tests.conversion.models import Block, assert_in_step, images, network, with_twin

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _two_ranks(world):
    if world.size != 2 or world.device.type != "cpu":
        pytest.skip("two CPU ranks show all there is to see")


def shard_each(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in [*(module for module in model.modules() if isinstance(module, nn.Conv2d | Block))][::-1]:
        fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "fully_shard": shard_each,
    "FSDP": lambda model: FullyShardedDataParallel(
        model, auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=torch.device("cpu")
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_it_trains_like_one_process(world, wrapper):
    model, twin = with_twin(network(), fuse=True)
    parallel = WRAPPERS[wrapper](model)
    parallel.forward = syncnorm.low_memory()(parallel.forward)
    assert_in_step(world, parallel if wrapper == "FSDP" else model, twin, parallel)


def test_one_rank_may_use_it_alone_since_it_exchanges_nothing(world):
    model, x, results = syncnorm.convert(network(), fuse=True), images() + world.rank, []
    for block in nullcontext, syncnorm.low_memory if world.rank else nullcontext:
        duplicate = copy.deepcopy(model)
        with block():
            loss = duplicate(x).sin().sum()
        results.append(torch.autograd.grad(loss, list(duplicate.parameters())))
    torch.testing.assert_close(*results, rtol=0, atol=0)
