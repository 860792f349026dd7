import copy

import pytest
import torch
from torch import nn

from syncnorm import BinaryConv2d, BinaryLinear, binary
from tests.binary import reference
from tests.support import torchscript


def make_model():
    body = nn.Sequential(nn.Conv2d(4, 6, 3), nn.ReLU(), nn.Conv2d(6, 4, 1))
    return nn.Sequential(nn.Conv2d(1, 4, 3), body, nn.Flatten(), nn.Linear(16, 3))


def binary_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, BinaryConv2d | BinaryLinear)]


def with_binarized_weights(model, names):
    model = copy.deepcopy(model)
    for name in names:
        weight = model.get_submodule(name).weight
        weight.data.copy_(reference.binarized(weight))
    return model


def test_layers_keep_everything_but_their_forward():
    model, calls, x = make_model().eval(), [], torch.randn(2, 1, 6, 6)
    expected = with_binarized_weights(model, ["0", "1.0", "1.2", "3"])(x)
    model[0].weight.requires_grad_(False)
    model[3].register_forward_hook(lambda *_: calls.append(1))
    before = [id(item) for item in (*model.modules(), *model.parameters())]
    assert binary.convert(model) is model
    assert [id(item) for item in (*model.modules(), *model.parameters())] == before
    torch.testing.assert_close(model(x), expected)
    assert calls == [1] and not model[0].training and not model[0].weight.requires_grad
    model[0].ratio = 0.5
    assert "ratio=0.5" in repr(binary.convert(model)[0])
    assert type(binary.convert(nn.Linear(2, 2))) is BinaryLinear


@pytest.mark.parametrize(
    ("skip", "converted"),
    [
        (lambda model: ["0", "3"], ["1.0", "1.2"]),
        (lambda model: "1.2", ["0", "1.0", "3"]),
        (lambda model: model[1], ["0", "3"]),
        (lambda model: iter([nn.Linear, model[0]]), ["1.0", "1.2"]),
    ],
)
def test_skip(skip, converted):
    model = make_model()
    assert binary_names(binary.convert(model, skip(model))) == converted


def test_a_shared_layer_is_skipped_by_any_of_its_names():
    shared = nn.Linear(2, 2)
    assert binary_names(binary.convert(nn.Sequential(shared, shared, nn.Linear(2, 2)), ["1"])) == ["2"]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("last", "skip", "message"),
    [
        (lambda: Doubling(3, 3), (), "'4' .Doubling"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), (), "'4' .Parametrized"),
        (lambda: nn.LazyLinear(3), (), "lazy layer '4'"),
        (nn.ReLU, ["1.5"], "'1.5'"),
        (nn.ReLU, [0], "not int"),
    ],
)
def test_a_refusal_changes_nothing(last, skip, message):
    model = make_model().append(last())
    with pytest.raises((ValueError, TypeError), match=message):
        binary.convert(model, skip)
    assert binary_names(model) == []


@torch.no_grad()
def test_a_transformer_stays_binary_in_evaluation():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    names, x = ["layers.0.linear1", "layers.0.linear2"], torch.randn(2, 5, 8)
    expected = with_binarized_weights(model, names)(x)
    assert binary_names(binary.convert(model)) == names
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("ratio", [0, 0.5, 1])
@pytest.mark.filterwarnings("ignore")
def test_exports_use_stock_operators(ratio):
    model, x = binary.convert(make_model()).eval(), torch.randn(2, 1, 6, 6)
    binary.RatioSchedule(model, 1, [ratio])
    program = torch.export.export(model, (x,))
    traced = torchscript.trace(model, x)
    assert "syncnorm" not in program.graph_module.code and "PythonOp" not in str(traced.inlined_graph)
    torch.testing.assert_close([program.module()(x), traced(x)], [model(x)] * 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_onnx_export():
    pytest.importorskip("onnxruntime")
    model, x = binary.convert(make_model()).eval(), torch.randn(2, 1, 6, 6)
    model[0].ratio = 0.5
    torch.testing.assert_close(torch.onnx.export(model, (x,), verbose=False)(x)[0], model(x))


def test_draws_are_not_exported():
    with pytest.raises(RuntimeError, match=r"model\.eval"):
        torch.export.export(BinaryLinear(4, 4, ratio=0.5), (torch.ones(4),))


def test_symbolic_tracing_keeps_drawing():
    model, x = nn.Sequential(BinaryLinear(16, 32, ratio=0.5)), torch.randn(16)
    traced = torch.fx.symbolic_trace(copy.deepcopy(model))
    torch.testing.assert_close([traced(x), traced(x)], [model(x), model(x)])
