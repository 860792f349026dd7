"""`patch()` on real ranks: every way in gives the statistics and gradients of the whole batch."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from tests.frameworks.models import Block, Supernet, network, statuses


@pytest.fixture(autouse=True)
def patched(world):
    if world.size not in (2, 4):
        pytest.skip("patching takes a while, so only on two and four ranks")
    with syncnorm.patch() as handle:
        yield handle


def assert_whole_batch(world, model, twin, ranks=None, gradients=False, **arguments):
    ranks = ranks or range(world.size)
    parts = [torch.randn(2, 3, 4, 4, dtype=torch.float64) + rank for rank in range(world.size)]
    mine = parts[world.rank].clone().requires_grad_()
    whole = torch.cat([parts[rank] for rank in ranks]).requires_grad_()
    y, expected = model(mine, **arguments), twin(whole, **arguments)
    y.sin().sum().backward()
    expected.sin().sum().backward()
    place = list(ranks).index(world.rank)
    torch.testing.assert_close(y, expected.chunk(len(ranks))[place])
    torch.testing.assert_close(mine.grad, whole.grad.chunk(len(ranks))[place])
    torch.testing.assert_close(list(model.buffers()), list(twin.buffers()))
    if gradients:
        averaged = [parameter.grad / len(ranks) for parameter in twin.parameters()]
        torch.testing.assert_close([parameter.grad for parameter in model.parameters()], averaged)


def shard_each_block(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard([model[1]], mesh=mesh)
    fully_shard(module=model[2], mesh=mesh)
    classes = type(model[1]), type(model[2])
    fully_shard(model, mesh=mesh)  # which converts the blocks again
    assert (type(model[1]), type(model[2])) == classes
    return model


WAYS_IN = {
    "DDP": lambda model: DistributedDataParallel(module=model),
    "DDP with the CPU as its device": lambda model: DistributedDataParallel(model, [torch.device("cpu")]),
    "FSDP": lambda model: FullyShardedDataParallel(
        model, auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=torch.device("cpu")
    ),
    "fully_shard": shard_each_block,
    "converter": lambda model: nn.SyncBatchNorm.convert_sync_batchnorm(model),
}


@pytest.mark.filterwarnings("ignore:FSDP")
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("way", WAYS_IN)
def test_each_way_in(world, way, fuse, capfd):
    if world.size != 2:
        pytest.skip("two ranks show it")
    if "CPU" in way and torch.accelerator.is_available():
        pytest.skip("with a GPU at hand, this stays torch's error")
    syncnorm.patch(fuse=fuse)
    twin = network()
    model = WAYS_IN[way](copy.deepcopy(twin))
    for _ in range(2):
        assert_whole_batch(world, model, twin, gradients="DDP" in way)
    line = f"3 batch norm layers synchronized ({2 * fuse} fused) over {world.size} ranks, transport mpi"
    said = [each for each in capfd.readouterr().err.splitlines() if each.startswith("syncnorm: ")]
    assert said == ([f"syncnorm: {line}"] if world.rank == 0 else [])


@pytest.mark.slow
@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_compiled_model_under_ddp(world, compiled_first):
    syncnorm.patch(fuse=True)
    twin = network()
    steps = [DistributedDataParallel, lambda model: torch.compile(model, backend="aot_eager")]
    first, second = steps[::-1] if compiled_first else steps
    assert_whole_batch(world, second(first(copy.deepcopy(twin))), twin, gradients=True)


def test_layers_built_as_torchs_synchronize_without_a_wrapper(world):
    model = network(nn.SyncBatchNorm)
    torch.manual_seed(0)
    assert_whole_batch(world, model, network())


@pytest.mark.parametrize("way", ["DDP", "converter", "second converter", "patch", "fully_shard"])
def test_a_subgroup_never_becomes_the_whole_job(world, way):
    if world.size != 4:
        pytest.skip("needs two pairs")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pairs", "data"))["data"]
    twin = network()
    model = copy.deepcopy(twin)
    if way == "DDP":
        model = DistributedDataParallel(model, process_group=mesh.get_group())
    elif "converter" in way:
        if way == "second converter":
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model, mesh.get_group()))
    elif way == "patch":
        syncnorm.patch(2)
        model = DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=mesh)
    assert_whole_batch(world, model, twin, ranks=mesh.mesh.tolist())
    if way != "fully_shard":
        loaded = pickle.loads(pickle.dumps(model.module))
        if "converter" in way:  # wrapping it again would not bring the group back
            with pytest.raises(RuntimeError, match="pickling cannot keep"):
                loaded(torch.randn(2, 3, 4, 4, dtype=torch.float64))
        else:
            assert statuses(loaded) == ["skipped"] * 3


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("compiler", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_a_supernet_that_slices_its_layers_tensors(world, tracked, compiler):
    if compiler and world.size != 2:
        pytest.skip("slow to compile, so only on two ranks")
    twin = Supernet(tracked)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(twin))
    assert statuses(model) == ["synchronized"]
    model = torch.compile(model, backend=compiler) if compiler else model
    for width in 2, 3, 1:
        assert_whole_batch(world, model, twin, width=width)


def test_a_copy_of_a_supernet_is_synchronized_too(world):
    model = copy.deepcopy(DistributedDataParallel(Supernet()).module)
    assert_whole_batch(world, model, Supernet(), width=2)


def test_other_calls_of_batch_norm_stay_local(world):
    twin = Supernet()
    model = DistributedDataParallel(copy.deepcopy(twin)).module
    if world.rank == 0:  # any exchange would find no partner
        assert_whole_batch(world, copy.deepcopy(twin), copy.deepcopy(twin), ranks=[0], width=2)
        with syncnorm.local():
            assert_whole_batch(world, model, twin, ranks=[0], width=2)
        assert_whole_batch(world, model.eval(), twin.eval(), ranks=[0], width=2)


def test_the_profile_counts_a_redirected_call_as_the_layers(world, patched):
    model = DistributedDataParallel(Supernet()).module
    for calls in 1, 0:
        with syncnorm.profile() as report:
            model(torch.randn(2, 3, 4, 4, dtype=torch.float64), width=2)
        assert {row.name: row.calls for row in report.rows}["widest"] == calls
        patched.remove()
