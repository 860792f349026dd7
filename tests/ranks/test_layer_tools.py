"""The layer among other tools, where other ranks matter."""

import copy
import gc

import psutil
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.fx.experimental.proxy_tensor import make_fx

import syncnorm
from tests.support import torchscript
from tests.support.reference import assert_matches, check, draw, make_layer

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _two_ranks(world):
    if world.size != 2 or world.device.type != "cpu":
        pytest.skip("two CPU ranks show all there is to see")


def assert_synchronized(world, layer):
    check(layer, draw([(3, 4, 5)] * 2), "cpu", world.rank, run=lambda x, *_: layer(x))


def block():
    return nn.Sequential(nn.Identity(), nn.Sequential(make_layer(4)))


def test_each_rank_converts_in_its_own_branch(world):
    model = nn.Sequential(nn.BatchNorm1d(4))
    if world.rank == 0:  # noqa: SIM108
        model = syncnorm.convert(model)
    else:
        model = syncnorm.convert(model, fuse=True)
    x = torch.randn(4, 4)
    assert_matches(model(x.chunk(2)[world.rank]), nn.BatchNorm1d(4)(x).double().chunk(2)[world.rank])


@pytest.mark.parametrize("everyone_walks", [False, True])
@pytest.mark.parametrize(
    "walk",
    [
        lambda model: model,
        lambda model: model[1],
        lambda model: nn.ModuleDict({"student": model, "teacher": copy.deepcopy(model)}),
    ],
    ids=["the model", "a part", "a wrapper"],
)
def test_rank_0_alone_learns_more_or_less_of_a_path(world, walk, everyone_walks):
    model = block()
    if world.rank == 0:
        list(walk(model).parameters())
    if everyone_walks:
        nn.parallel.DistributedDataParallel(model)
    assert_synchronized(world, model[1][0])


def test_rank_0_alone_wraps_a_converted_model_for_a_moment(world):
    model = syncnorm.convert(block())
    if world.rank == 0:
        list(nn.Sequential(model, nn.Softmax(1)).parameters())
    list(nn.ModuleDict({"net": model}).parameters())
    assert_synchronized(world, model[1][0])


TRACERS = {
    "export": lambda layer, x: torch.export.export(layer, (x,)).module(),
    "strict export": lambda layer, x: torch.export.export(layer, (x,), strict=True).module(),
    "jit.trace": torchscript.trace,
    "torch.func": lambda layer, x: lambda x: torch.func.vjp(layer, x)[0],
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_tracing_in_training_needs_local(world, tracer):
    layer, x = make_layer(4, track_running_stats=False), torch.randn(3, 4, 5)
    if world.rank == 0:
        with pytest.raises(RuntimeError, match=r"syncnorm\.local\(\)"):
            TRACERS[tracer](layer, x)(x)
        with syncnorm.local():
            torch.testing.assert_close(TRACERS[tracer](layer, -x)(x), layer(x))
    assert_synchronized(world, layer)


def test_a_recorded_graph_goes_on_synchronizing(world):
    layer = make_layer(4)
    graph = make_fx(layer)(torch.randn(3, 4, 5))
    check(layer, draw([(3, 4, 5)] * 2), "cpu", world.rank, run=lambda x, *_: graph(x))


def test_inferring_shapes_needs_no_other_rank(world):
    if world.rank == 0:
        assert syncnorm.SyncBatchNorm(4, device="meta")(torch.empty(3, 4, device="meta")).shape == (3, 4)
    assert_synchronized(world, make_layer(4))


def test_a_vectorized_jacobian(world):
    layer, x = make_layer(4, torch.float64), torch.randn(3, 4).double()
    with pytest.raises(RuntimeError, match="pass vectorize=False"):
        torch.autograd.functional.jacobian(layer, x, vectorize=True)
    assert_synchronized(world, make_layer(4))


def test_a_dtensor(world):
    x = DTensor.from_local(torch.randn(3, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.raises(TypeError, match=r"not a DTensor: pass x\.to_local"):
        make_layer(4)(x)


def test_strided_buffers_and_a_float_counter(world):
    layer = make_layer(4, momentum=None)
    layer.running_mean, layer.running_var = torch.rand(4, 2).unbind(1)
    layer.num_batches_tracked = torch.tensor(2.0)
    assert_synchronized(world, layer)
    assert layer.num_batches_tracked == 3


@pytest.mark.slow
def test_thousands_of_widths_keep_no_memory(world):
    def memory_after(widths):
        for width in widths:
            x = torch.ones(2, width, requires_grad=True)
            syncnorm.functional.batch_norm(x, None, None, training=True).sum().backward()
        gc.collect()
        return psutil.Process().memory_info().rss

    # Kept exchanges would take 300 MB.
    before = memory_after(range(6000, 5000, -1))
    assert memory_after(range(5000, 3000, -1)) - before < 30e6
