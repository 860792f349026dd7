"""Tools that record a converted model get the graph that the unconverted one gives."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.optimization import fuse
from torch.fx.experimental.proxy_tensor import make_fx

import syncnorm
from tests.conversion.models import assert_same, images, network, scramble, with_twin
from tests.support import torchscript
from tests.support.reference import check, draw, make_layer

pytestmark = pytest.mark.filterwarnings("ignore")


def operators(graph):
    return [node.target for node in graph.nodes if node.op.startswith("call")]


RECORDERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "make_fx": lambda model, x: make_fx(model)(x),
    "fx": lambda model, x: fx.symbolic_trace(model),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("recorder", RECORDERS)
def test_the_same_operators(recorder, training):
    x = images()
    ours, theirs = (RECORDERS[recorder](model.train(training), x) for model in with_twin(network()))
    assert operators(ours.graph) == operators(theirs.graph)
    torch.testing.assert_close((ours(x := images()), ours.state_dict()), (theirs(x), theirs.state_dict()))


def test_jit_trace_in_training():
    x = images()
    ours, theirs = (torchscript.trace(model, x) for model in with_twin(network()))
    kinds = [[node.kind() for node in traced.inlined_graph.nodes()] for traced in (ours, theirs)]
    assert kinds[0].count("aten::batch_norm") == kinds[1].count("aten::batch_norm") == 6
    torch.testing.assert_close((ours(x := images()), ours.state_dict()), (theirs(x), theirs.state_dict()))


@pytest.mark.parametrize("options", [{"unbiased_running_var": False}, {"activation": "relu"}], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_exporting_settings_that_torchs_layer_lacks_in_training(options, masked):
    layer, (shard,) = make_layer(4, **options), draw([(3, 4, 5)], residual=True, masked=masked)
    exported = torch.export.export(layer, (shard.x, shard.residual, shard.mask)).module()
    exported.weight, exported.bias = layer.weight, layer.bias
    exported.running_mean, exported.running_var = layer.running_mean, layer.running_var
    assert "syncnorm" not in exported.code
    check(layer, [shard], "cpu", run=exported)


def test_fx_then_revert_or_folding():
    ours, theirs = (fx.symbolic_trace(model.eval()) for model in with_twin(network()))
    assert ours.code == theirs.code
    assert assert_same(syncnorm.revert(ours), theirs) == []
    assert fuse(ours).code == fuse(theirs).code


def test_fx_keeps_a_residual_a_mask_and_the_function():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = make_layer(3, torch.float64)

        def forward(self, x):
            y = self.layer(x, x.sin(), x[:, 0] > -1)
            return syncnorm.functional.batch_norm(y, None, None, training=True, activation="relu")

    model = Model()
    assert_same(fx.symbolic_trace(copy.deepcopy(model)), model)


def test_torchvisions_feature_extractor():
    from torchvision.models.feature_extraction import create_feature_extractor

    assert_same(*(create_feature_extractor(model, ["3.bn1", "4.relu"]) for model in with_twin(network())))


def test_quantization_aware_training_through_export():
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    def prepare(model):
        quantizer = x86.X86InductorQuantizer()
        quantizer.set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
        return prepare_qat_pt2e(torch.export.export(model, (x,), strict=True).module(), quantizer)

    x, model = images().float(), scramble(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()))
    ours, theirs = map(prepare, with_twin(model.float()))
    assert operators(ours.graph) == operators(theirs.graph)
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: syncnorm.convert(network()), "syncnorm.revert"),
        (lambda: syncnorm.LocalResponseNorm(3), "trace"),
    ],
)
def test_torchscript_is_refused_with_the_way_out(make, advice):
    with pytest.raises(TypeError, match=f"TorchScript cannot compile .*{advice}"):
        torchscript.script(make())


def test_fx_leaves_hooks_and_constant_inputs_to_the_running_graph():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.BatchNorm2d(3)
            self.layer.register_forward_hook(lambda layer, inputs, y: y * float(y.max()))
            self.register_buffer("constant", images())

        def forward(self, x):
            return self.layer(x) + self.layer(self.constant)

    ours, theirs = map(fx.symbolic_trace, with_twin(scramble(Model())))
    assert ours.code == theirs.code
    assert_same(ours, theirs)
