"""Converted models on real ranks, against one process that holds the whole batch."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint_sequential

import syncnorm
from tests.conversion.models import (
    Block,
    assert_in_step,
    images,
    layer_calls,
    network,
    scramble,
    with_twin,
)


@pytest.fixture(autouse=True)
def _on_several_ranks(world):
    if world.size == 1:
        pytest.skip("tests/conversion covers one process")


@pytest.fixture
def two(world):
    if world.size != 2:
        pytest.skip("slow to start, so only on two ranks")


@pytest.fixture(params=[False, True], ids=["unfused", "fused"])
def fuse(request):
    return request.param


def test_under_ddp(world, fuse):
    model, twin = with_twin(network(), fuse=fuse)
    with layer_calls() as calls:
        assert_in_step(world, model, twin)
    assert ("add, relu" in calls) == fuse


def test_ranks_need_not_fuse_alike(world):
    model, twin = with_twin(network(), fuse=world.rank < 2)
    if world.rank == 0:
        model[4].bn2.register_forward_hook(lambda *_: None)
    assert_in_step(world, model, twin)


def test_frozen_shared_lazy_and_hooked_layers(world, fuse):
    seen = []

    def build():
        torch.manual_seed(0)
        frozen, shared, hooked = (scramble(nn.BatchNorm2d(3)) for _ in range(3))
        frozen.eval().requires_grad_(False)
        hooked.register_forward_hook(lambda layer, inputs, y: seen.append(layer) or y - 0.5)
        lazy = nn.LazyBatchNorm2d(dtype=torch.float64)
        return nn.Sequential(
            *(part for layer in (shared, frozen, shared, hooked, lazy) for part in (layer, nn.LeakyReLU(0.4)))
        )

    model, twin = build(), build()
    parameters = list(model.parameters())
    syncnorm.convert(model, fuse=fuse)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [each.requires_grad for each in parameters] == [each.requires_grad for each in twin.parameters()]
    assert [each.training for each in model] == [each.training for each in twin]
    assert model[0] is model[4]
    assert list(model.state_dict()) == list(twin.state_dict())
    x = images(world.size, 3, 2, 2)
    torch.testing.assert_close(model(x[[world.rank]]), twin(x)[[world.rank]])  # the lazy layer's first call
    assert seen == [model[6], twin[6]]
    assert_in_step(world, model, twin)


class Squashed(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


def test_a_subclass_with_its_own_forward(world, fuse):
    assert_in_step(world, *with_twin(scramble(nn.Sequential(Block(), Squashed(3))), fuse=fuse))


def test_torchs_synchronized_layer_keeps_its_group(world):
    if world.size != 4:
        pytest.skip("needs two groups of two")
    group, _ = dist.new_subgroups(2)
    twin = network()
    model = syncnorm.convert(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(twin), group), fuse=True)
    x = images(2, 2, 3, 4, 4)[world.rank // 2]
    torch.testing.assert_close(model(x[[world.rank % 2]]), twin(x)[[world.rank % 2]])
    with pytest.raises(RuntimeError, match="pickling"):
        pickle.loads(pickle.dumps(model))(x)
    assert syncnorm.revert(model)[1].process_group is group


def test_from_torchs_synchronized_layer(world, fuse):
    twin = network()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(twin))
    assert_in_step(world, syncnorm.convert(model, fuse=fuse), twin)


@pytest.mark.parametrize("reentrant", [False, True])
def test_fused_and_checkpointed(world, reentrant):
    model, twin = with_twin(network(), fuse=True)

    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return checkpoint_sequential(self.model, 5, x.requires_grad_(), use_reentrant=reentrant)

    assert_in_step(world, model, twin, DistributedDataParallel(Checkpointed()))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_fused_with_a_gradient_penalty(world, activation):
    model = network()
    model[3].relu = activation()
    model, twin = with_twin(model, fuse=True)
    if world.rank == 0:
        model[3].bn2.register_forward_hook(lambda *_: None)
    x = images(world.size, 3, 4, 4)
    for each, given in (model, x[[world.rank]]), (twin, x):
        (slope,) = torch.autograd.grad(each(given.requires_grad_()).sin().sum(), given, create_graph=True)
        slope.square().sum().backward()
    for actual, expected in zip(model.parameters(), twin.parameters(), strict=True):
        dist.all_reduce(actual.grad)
        torch.testing.assert_close(actual.grad, expected.grad)


def test_one_rank_copies_and_saves_a_fused_model(world):
    model, twin = with_twin(network(), fuse=True)
    assert_in_step(world, model, twin)
    x = images()
    if world.rank == 0:
        file = io.BytesIO()
        torch.save(model, file)
        for duplicate in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
            torch.testing.assert_close(duplicate.eval()(x), copy.deepcopy(twin).eval()(x))
    assert_in_step(world, pickle.loads(pickle.dumps(model)), twin)


def test_fused_compiled_and_under_ddp(world, two):
    model, twin = with_twin(network(), fuse=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_in_step(world, model, twin, DistributedDataParallel(compiled))


def test_export_after_training(world, two):
    model, twin = with_twin(network(), fuse=True)
    assert_in_step(world, model, twin)
    plain = network()
    plain.load_state_dict(model.state_dict(), strict=True)
    if world.rank == 0:
        import onnxruntime

        x = images().float()
        graph = torch.onnx.export(model.float().eval(), (x,), dynamo=True, verbose=False).model_proto
        assert {node.domain for node in graph.graph.node} == {""}
        session = onnxruntime.InferenceSession(graph.SerializeToString())
        (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(
            torch.from_numpy(y), plain.eval()(x.double()).float(), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("sharded", [(Block,), (Block, nn.BatchNorm2d)], ids=["blocks", "layers too"])
def test_fully_shard(world, two, fuse, sharded):
    from torch.distributed.fsdp import fully_shard

    model, twin = with_twin(network(), fuse=fuse)
    mesh = dist.init_device_mesh("cpu", (world.size,))
    for module in [*(each for each in reversed(list(model.modules())) if isinstance(each, sharded)), model]:
        fully_shard(module, mesh=mesh)
    with layer_calls() as calls:
        assert_in_step(world, model, twin, model)
    assert ("add, relu" in calls) == (fuse and sharded == (Block,))
    assert any("add, relu" in row.detail and row.status == "fused" for row in syncnorm.describe(model)) == (
        "add, relu" in calls
    )
    if sharded == (Block,):
        assert type(syncnorm.revert(model)[3]).__bases__[-1] is Block


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_the_fsdp_wrapper(world, two, fuse, use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model, twin = with_twin(network(), fuse=fuse)
    wrapped = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
    )
    assert [type(child) for child in model[3:]] == [FullyShardedDataParallel] * 2
    assert_in_step(world, wrapped, twin, wrapped)
