"""What `patch()` does within one process."""

import copy
import copyreg
import io
import pickle

import pytest
import torch
from mmengine.model import convert_sync_batchnorm as mmengines_converter
from timm.layers import BatchNormAct2d
from timm.layers import convert_sync_batchnorm as timms_converter
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import syncnorm
from tests.frameworks.models import Supernet, network, statuses


def torchs_converter(model, *group):
    return nn.SyncBatchNorm.convert_sync_batchnorm(model, *group)


CONVERTERS = [torchs_converter, timms_converter, mmengines_converter]


@pytest.fixture
def patched():
    with syncnorm.patch(fuse=True) as handle:
        yield handle


def images():
    return torch.randn(4, 3, 4, 4, dtype=torch.float64)


def classes(model):
    return [type(module) for module in model.modules()]


def test_removing_the_patch_restores_everything():
    def names():
        return [
            *(fully_shard, fsdp.fully_shard, F.batch_norm),
            *(nn.parallel.DistributedDataParallel.__init__, fsdp.FullyShardedDataParallel.__init__),
            *(nn.SyncBatchNorm.convert_sync_batchnorm, dict(copyreg.dispatch_table)),
        ]

    before = names()
    with syncnorm.patch() as handle:
        assert syncnorm.patch(fuse=True) is handle
        model = torchs_converter(network())
        assert all(now != then for now, then in zip(names(), before, strict=True))
    assert names() == before
    assert statuses(network(nn.SyncBatchNorm)) == ["skipped"] * 3
    assert statuses(pickle.loads(pickle.dumps(model))) == ["fused", "fused", "synchronized"]
    with syncnorm.patch():
        handle.remove()  # has no say over a later patch
        assert statuses(network(nn.SyncBatchNorm)) == ["synchronized"] * 3


def test_a_bad_group_patches_nothing():
    with pytest.raises(ValueError, match="only named process_group"):
        syncnorm.patch("everyone")
    assert statuses(network(nn.SyncBatchNorm)) == ["skipped"] * 3


@pytest.mark.parametrize("converter", CONVERTERS)
@pytest.mark.parametrize("converted_before", [False, True])
def test_a_converter_keeps_layers_hooks_and_activations(patched, converter, converted_before):
    twin = nn.Sequential(network(), BatchNormAct2d(3), nn.BatchNorm2d(3, affine=False).eval()).double()
    model = copy.deepcopy(twin)
    if converted_before:
        syncnorm.convert(model)
        model.append(syncnorm.SyncBatchNorm2d(3, activation="relu", unbiased_running_var=False).double())
        twin.append(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()).double())
    modules = list(model.modules())
    assert list(converter(model).modules()) == modules
    assert "skipped" not in statuses(model)
    torch.testing.assert_close(model(x := images()), twin(x))


def test_a_new_layer_that_replaces_another_is_the_one_that_stays(patched):
    model = network()
    model[3] = new = nn.SyncBatchNorm(3)
    assert model[3] is new and isinstance(new, syncnorm.SyncBatchNorm)


class OwnStatistics(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True)


@pytest.mark.parametrize("way_in", [*CONVERTERS, nn.parallel.DistributedDataParallel, "fully_shard"])
def test_a_model_that_cannot_be_converted_is_an_error_that_names_the_layer(patched, way_in):
    model = nn.ModuleDict({"head": OwnStatistics(3)})
    with pytest.raises(TypeError, match=r"'head'.*OwnStatistics.* has a forward"):
        (fully_shard if way_in == "fully_shard" else way_in)(model)
    assert type(model["head"]) is OwnStatistics


class Scaled(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.factor = 2

    def forward(self, x):
        return super().forward(x) * self.factor


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.SyncBatchNorm, BatchNormAct2d, Scaled])
def test_pickles_hold_the_original_classes(norm, protocol):
    model = network(norm)
    model.append(model[1].norm)
    before = classes(model)
    with syncnorm.patch("node", fuse=True):
        torchs_converter(model)(images())
        stored = pickle.dumps(model.eval(), protocol)
        assert "skipped" not in statuses(model) + statuses(copy.deepcopy(model))
        assert [type(copy.copy(module)) for module in model.modules()] == classes(model)
    assert b"syncnorm" not in stored
    loaded = pickle.loads(stored)
    assert classes(loaded) == before and loaded[-1] is loaded[1].norm
    torch.testing.assert_close(loaded(x := images()), model(x))
    torch.testing.assert_close(loaded.train()(x), model.train()(x))


def test_an_unfused_pickle_loads_with_weights_only(patched):
    syncnorm.patch(fuse=False)
    allowed = classes(network())
    torch.save(copy.deepcopy(torchs_converter(network())), stored := io.BytesIO())
    with torch.serialization.safe_globals(allowed):
        assert classes(torch.load(io.BytesIO(stored.getvalue()), weights_only=True)) == allowed


def test_a_pickle_keeps_what_torchs_layer_would_lose(patched):
    model = nn.Sequential(syncnorm.SyncBatchNorm2d(3, activation="relu"), nn.BatchNorm2d(3))
    syncnorm.convert(model[1], "node")
    loaded = pickle.loads(pickle.dumps(torchs_converter(model)))
    assert (loaded[0].activation, loaded[1].process_group) == ("relu", "node")


@pytest.mark.slow
def test_until_something_is_converted_torch_compile_sees_no_difference(patched):
    model = network()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x := images()), model(x))


def test_describe_shows_a_bypassed_layer_unless_the_patch_covers_it():
    model = syncnorm.convert(nn.Sequential(Supernet(), network()))
    assert statuses(model) == ["bypassed", *["synchronized"] * 3]
    assert "Supernet calls F.batch_norm itself" in str(syncnorm.describe(model))
    with syncnorm.patch():
        assert statuses(torchs_converter(model)) == ["synchronized"] * 4
    assert statuses(model)[0] == "bypassed"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "record",
    [
        lambda model, _: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x, check_trace=False),
        lambda model, _: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model))),
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module(), marks=pytest.mark.slow),
        pytest.param(lambda model, _: torch.compile(model, backend="eager"), marks=pytest.mark.slow),
    ],
    ids=["script", "trace", "fx", "export", "compile"],
)
@pytest.mark.parametrize("training", [False, True])
def test_an_unconverted_model_is_recorded_as_ever(patched, record, training):
    converted, model = torchs_converter(network()), network().train(training)
    torch.testing.assert_close(record(copy.deepcopy(model), x := images())(x), model(x))
    del converted
