import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import syncnorm
from tests.conversion.models import assert_same, images, network, scramble, with_twin
from tests.support import torchscript


def classes(model):
    return [type(module) for module in model.modules()]


def attributes(model):
    return [set(vars(module)) for module in model.modules()]


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("fuse", [False, True])
def test_there_and_back(fuse):
    model = network()
    modules, tensors = list(model.modules()), model.state_dict(keep_vars=True)
    model, twin = with_twin(model, fuse=fuse)
    assert list(model.modules()) == modules
    assert all(tensor is tensors[key] for key, tensor in model.state_dict(keep_vars=True).items())
    assert len(assert_same(model, twin)) == 6
    assert len(assert_same(model.eval(), twin.eval())) == 6
    assert syncnorm.revert(model) is model
    assert (classes(model), attributes(model)) == (classes(twin), attributes(twin))
    assert b"syncnorm" not in pickle.dumps(model)
    assert assert_same(model.train(), twin.train()) == []
    torch.testing.assert_close(torchscript.script(model[3]).eval()(x := images()), twin[3].eval()(x))


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None, "eps": 0.1}]
)
@pytest.mark.parametrize(
    ("theirs", "ours", "shapes"),
    [
        (nn.BatchNorm1d, syncnorm.SyncBatchNorm1d, [(4, 3), (4, 3, 2)]),
        (nn.BatchNorm2d, syncnorm.SyncBatchNorm2d, [(4, 3, 2, 2)]),
        (nn.BatchNorm3d, syncnorm.SyncBatchNorm3d, [(4, 3, 2, 2, 2)]),
        (nn.SyncBatchNorm, syncnorm.SyncBatchNorm, [(4, 3), (4, 3, 2, 2), (4, 3, 2, 1, 2, 2)]),
    ],
)
def test_a_bare_layer(theirs, ours, shapes, options):
    layer, twin = with_twin(scramble(theirs(3, **options)), fuse=True)
    assert type(layer) is ours
    for shape in shapes:
        assert assert_same(layer, twin, x=images(*shape)) == [""]
    assert type(syncnorm.revert(layer)) is theirs
    assert vars(layer).keys() == vars(twin).keys()


def test_groups():
    model = nn.Sequential(nn.BatchNorm2d(3), syncnorm.SyncBatchNorm(3, process_group="node"))
    assert [layer.process_group for layer in syncnorm.convert(model)] == [None, "node"]
    assert [layer.process_group for layer in syncnorm.convert(model, 2)] == [2, 2]
    assert [layer.process_group for layer in syncnorm.convert(model)] == [2, 2]
    assert syncnorm.revert(model)[1].process_group == 2
    assert [layer.process_group for layer in syncnorm.convert(model)] == [None, 2]


@pytest.mark.parametrize(("group", "error"), [("rack", ValueError), (0, ValueError), (True, TypeError)])
def test_a_bad_group_changes_nothing(group, error):
    model = nn.Sequential(nn.BatchNorm2d(3))
    with pytest.raises(error, match="process_group"):
        syncnorm.convert(model, group)
    assert type(model[0]) is nn.BatchNorm2d


@pytest.mark.parametrize("function", [syncnorm.convert, syncnorm.revert, syncnorm.describe])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not OrderedDict"):
        function(network().state_dict())


def test_layers_are_named_by_their_path():
    assert syncnorm.convert(network())[4].downsample[1]._member.path == "4.downsample.1"


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = syncnorm.convert(network(), fuse=True)
    twin = network()
    model.to_empty(device="cpu").load_state_dict(twin.state_dict())
    assert assert_same(model, twin).count("add, relu") == 2


@pytest.mark.parametrize("copier", [lambda model: model, reloaded])
def test_a_lazy_layer_is_synchronized_from_its_first_call(copier):
    model, twin = (nn.Sequential(nn.LazyBatchNorm2d(dtype=torch.float64)) for _ in range(2))
    model = copier(syncnorm.convert(model)).double()
    assert assert_same(model, twin) == [""]
    assert type(model[0]) is syncnorm.SyncBatchNorm2d
    assert classes(syncnorm.revert(model)) == classes(twin)


def test_a_lazy_layer_reverts_before_its_first_call():
    assert type(syncnorm.revert(syncnorm.convert(nn.LazyBatchNorm1d()))) is nn.LazyBatchNorm1d


def test_a_lazy_layer_loads_a_checkpoint():
    twin, layer = scramble(nn.BatchNorm2d(3)), syncnorm.convert(nn.LazyBatchNorm2d(dtype=torch.float64))
    layer.load_state_dict(twin.state_dict())
    assert assert_same(layer, twin) == [""]


def test_a_parametrized_layer():
    layer = parametrize.register_parametrization(scramble(nn.BatchNorm2d(3)), "weight", nn.Softplus())
    layer, twin = with_twin(layer)
    assert assert_same(layer, twin) == [""]
    duplicate = copy.deepcopy(layer)
    assert duplicate._member.number != layer._member.number
    assert assert_same(duplicate, copy.deepcopy(twin)) == [""]
    assert assert_same(syncnorm.revert(layer), twin) == []
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.BatchNorm2d
    assert type(parametrize.remove_parametrizations(duplicate, "weight")) is syncnorm.SyncBatchNorm2d


def test_a_pruned_layer():
    model, twin = network(), network()
    twin.load_state_dict(model.state_dict())
    for each in model, twin:
        prune.l1_unstructured(each[3].bn1, "weight", amount=1)
    assert len(assert_same(syncnorm.convert(model, fuse=True), twin)) == 6


class ZeroInitialized(nn.BatchNorm2d):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.weight)


class Squashed(nn.BatchNorm2d):
    def forward(self, x, gain=2):
        return gain * super().forward(x).tanh()


class Shifted(Squashed):
    def forward(self, x):
        return super(Shifted, self).forward(x, gain=3) + 1  # noqa: UP008


class AnyRank(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, input):
        pass


class WithActivation(nn.BatchNorm2d):
    use_global_stats = "unrelated"

    def __init__(self, channels):
        super().__init__(channels)
        self.activation, self.negative_slope = nn.GELU(), 3

    def forward(self, x):
        return self.activation(super().forward(x)) * self.negative_slope


class PicklesItself(nn.BatchNorm2d):
    _activation = _state = "its own"

    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)


class SynchronizedAndSquashed(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    "cls",
    [ZeroInitialized, Squashed, Shifted, AnyRank, WithActivation, PicklesItself, SynchronizedAndSquashed],
)
def test_a_subclass_keeps_its_behaviour(cls, fuse):
    model, twin = with_twin(scramble(nn.Sequential(cls(3), nn.ReLU())), fuse=fuse)
    assert isinstance(model[0], cls)
    for variant in (
        model,
        copy.deepcopy(model),
        reloaded(model),
        torch.fx.symbolic_trace(copy.deepcopy(model)),
    ):
        assert len(assert_same(variant, copy.deepcopy(twin))) == 1
    assert classes(syncnorm.revert(model)) == classes(twin)


class TorchSynchronized(nn.SyncBatchNorm):
    kind = "mine"

    def __init__(self, channels):
        super().__init__(channels, eps=0.1)

    def width(self):
        return self.num_features


def test_a_subclass_of_torchs_synchronized_layer_becomes_one_that_ddp_takes_on_a_cpu():
    layer, twin = with_twin(scramble(TorchSynchronized(3)))
    for variant in layer, reloaded(layer):
        assert not isinstance(variant, nn.SyncBatchNorm)
        assert isinstance(variant, syncnorm.SyncBatchNorm)
        assert (variant.kind, variant.width()) == ("mine", 3)
        assert assert_same(variant, copy.deepcopy(twin), x=images(4, 3)) == [""]
    assert type(syncnorm.revert(layer)) is TorchSynchronized


def test_a_stock_layer_keeps_an_attribute_named_like_one_of_our_settings():
    layer = scramble(nn.BatchNorm2d(3))
    layer.activation = nn.Tanh()
    layer, twin = with_twin(layer)
    for variant in layer, reloaded(layer):
        assert type(variant.activation) is nn.Tanh
        assert assert_same(variant, copy.deepcopy(twin)) == [""]
    assert type(syncnorm.revert(layer)) is nn.BatchNorm2d


class Functional(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, None, None, training=True) if self.training else super().forward(x)


class ThroughAHelper(nn.BatchNorm2d):
    def forward(self, x):
        return self.renormalize(x) if self.training else super().forward(x)

    def renormalize(self, x):
        return x - self.running_mean.view(-1, 1, 1)


class ByClassName(nn.BatchNorm2d):
    def forward(self, x):
        return nn.BatchNorm2d.forward(self, x).relu()


class SkipsItsBase(nn.BatchNorm2d):
    def forward(self, x):
        return super(nn.BatchNorm2d, self).forward(x)


def without_source(channels):
    scope = {"nn": nn}
    exec("class Typed(nn.BatchNorm2d):\n def forward(self, x): return super().forward(x)", scope)
    return scope["Typed"](channels)


def patched(channels):
    layer = nn.BatchNorm2d(channels)
    layer.forward = layer.forward
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Functional, "does not leave the statistics"),
        (ThroughAHelper, "does not leave the statistics"),
        (ByClassName, "does not leave the statistics"),
        (SkipsItsBase, "does not leave the statistics"),
        (without_source, "source cannot be read"),
        (patched, "forward replaced"),
        (lambda channels: torchscript.script(nn.BatchNorm2d(channels)), "TorchScript"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(make, reason):
    model = nn.ModuleDict({"first": network(), "odd": make(3), "last": nn.BatchNorm1d(2)})
    before = classes(model), attributes(model)
    with pytest.raises(TypeError, match=rf"unchanged: 'odd' \(\w+\) .*{reason}"):
        syncnorm.convert(model, fuse=True)
    assert (classes(model), attributes(model)) == before


class OursExtended(syncnorm.SyncBatchNorm2d):
    pass


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: syncnorm.SyncBatchNorm2d(3, activation="relu"), "activation='relu'"),
        (lambda: syncnorm.SyncBatchNorm2d(3, use_global_stats=True), "use_global_stats=True"),
        (lambda: syncnorm.SyncBatchNorm2d(3, unbiased_running_var=False), "unbiased_running_var=False"),
        (lambda: OursExtended(3), "no counterpart"),
    ],
)
def test_revert_loses_no_setting(layer, reason):
    model = syncnorm.convert(nn.ModuleDict({"first": network(), "odd": layer()}), fuse=True)
    before = classes(model), attributes(model)
    with pytest.raises(TypeError, match=f"unchanged: 'odd' .*{reason}"):
        syncnorm.revert(model)
    assert (classes(model), attributes(model)) == before


class OwnStatistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(3))


class FrozenNorm(OwnStatistics):
    pass


def test_the_description():
    parts = {
        "net": network(),
        "instance": nn.InstanceNorm2d(3, track_running_stats=True),
        "frozen": FrozenNorm(),
        "foreign": OwnStatistics(),
        "by_hand": syncnorm.SyncBatchNorm2d(3, activation="relu"),
    }
    model = nn.ModuleDict(parts)

    def rows():
        return {row.name: (row.status, row.detail) for row in syncnorm.describe(model)}

    assert rows()["net.1"] == ("skipped", "not converted")
    with pytest.warns(UserWarning, match="'foreign' .* stay local") as caught:
        syncnorm.convert(model)
    assert len(caught) == 1
    assert rows()["net.3.bn2"] == ("synchronized", "fuse=True would fuse: add, relu")
    syncnorm.convert(model.net, fuse=True)
    model.net[4].bn1.register_forward_hook(print)
    assert rows() == {
        "net.1": ("fused", "leaky_relu"),
        "net.3.bn1": ("fused", "relu"),
        "net.3.bn2": ("fused", "add, relu"),
        "net.4.bn1": ("synchronized", "it has hooks, or is lazy or wrapped"),
        "net.4.bn2": ("synchronized", "its output is added to a later batch norm's"),
        "net.4.downsample.1": ("fused", "add, relu"),
        "instance": ("skipped", "normalizes each sample by itself"),
        "frozen": ("skipped", "has fixed statistics"),
        "foreign": ("skipped", "keeps running statistics in code of its own, so they stay local"),
        "by_hand": ("fused", "relu, given by hand"),
    }
    lines = str(syncnorm.describe(model)).splitlines()
    assert lines[1].split() == ["net.1", "SyncBatchNorm2d", "fused", "leaky_relu"]
    assert lines[-1] == "7 synchronized, 5 of them fused; 3 skipped"
