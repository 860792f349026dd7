"""All ranks draw the same filters, though they seed torch differently."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from syncnorm import BinaryConv2d, BinaryLinear, binary
from tests.binary.reference import drawn

pytestmark = [pytest.mark.mpi, pytest.mark.timeout(120)]


@pytest.fixture(autouse=True)
def _seed(world):
    if world.device.type != "cpu":
        pytest.skip("these models are on the CPU")
    torch.manual_seed(100 + world.rank)


def from_all_ranks(world, value):
    values = [None] * world.size
    torch.distributed.all_gather_object(values, value)
    return values


def make_model():
    layers = [BinaryConv2d(2, 8, 3, ratio=0.5), nn.BatchNorm2d(8).eval(), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*layers, BinaryLinear(32, 12, ratio=0.75)).double()


def assert_trains_like_one_process(world, parallel, alone, forward):
    """`alone` sees all ranks' images at once, so one rank drawing otherwise would show."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (parallel, alone)]
    for _ in range(3):
        x = torch.randn(2, 2, 4, 4, dtype=torch.float64)
        outputs, everyones = forward(x), alone(torch.cat(from_all_ranks(world, x)))
        torch.testing.assert_close(outputs, everyones.chunk(world.size)[world.rank], rtol=1e-10, atol=1e-12)
        for optimizer, y in zip(optimizers, (outputs, everyones), strict=True):
            optimizer.zero_grad()
            y.square().mean().backward()
            optimizer.step()


def test_without_ddp_while_rank_0_does_other_things(world):
    if world.rank == 0:
        make_model()(torch.ones(1, 2, 4, 4, dtype=torch.float64))
    layer, draws = BinaryLinear(16, 64, bias=False, ratio=0.5), []
    torch.distributed.broadcast(layer.weight.data, 0)
    for _ in range(4):
        draws.append(tuple(drawn(layer.train())))
        if world.rank == 0:
            drawn(copy.deepcopy(layer))
            drawn(layer.eval())
    assert from_all_ranks(world, draws) == [draws] * world.size
    assert len(set(draws)) == 4


@pytest.mark.parametrize("checkpointed", [False, True])
def test_ddp(world, checkpointed):
    model = make_model()
    parallel = nn.parallel.DistributedDataParallel(model)
    alone = copy.deepcopy(model)
    if checkpointed:
        model.forward = lambda x: checkpoint(nn.Sequential.forward, model, x, use_reentrant=False)
    assert_trains_like_one_process(world, parallel, alone, parallel)
    binary.RatioSchedule(parallel, 1, [1.0])
    assert binary.pack(parallel).keys() == binary.pack(model).keys()


def test_fsdp(world):
    if world.size != 2:
        pytest.skip("other sizes add only the time to import FSDP")
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    model = make_model()
    model.load_state_dict(from_all_ranks(world, model.state_dict())[0])
    alone, mesh = copy.deepcopy(model), init_device_mesh("cpu", (world.size,))
    for module in model[0], model[4], model:
        fully_shard(module, mesh=mesh)
    assert_trains_like_one_process(world, model, alone, model)

    saved = get_model_state_dict(model)
    model[0].ratio = model[4].ratio = 1
    with pytest.raises(ValueError, match="whole dense tensors"):
        binary.pack(model)
    set_model_state_dict(model, saved)
    assert_trains_like_one_process(world, model, alone, model)


def test_ddp_gives_every_rank_the_state_that_rank_0_loaded(world):
    trained, model = make_model(), make_model()
    trained[0].ratio = 0.875
    for _ in range(3):
        trained(torch.ones(1, 2, 4, 4, dtype=torch.float64))
    if world.rank == 0:
        model.load_state_dict(trained.state_dict())
    parallel = nn.parallel.DistributedDataParallel(model)
    assert torch.equal(model[0].get_extra_state(), trained[0].get_extra_state())
    model[0].ratio = 0.25
    assert_trains_like_one_process(world, parallel, copy.deepcopy(model), parallel)
    assert model[0].ratio == 0.25
