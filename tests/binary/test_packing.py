import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

from syncnorm import BinaryConv2d, BinaryLinear, binary
from tests.binary.reference import real_filters

# Written by release 0.1.0. Never regenerate them: they stand for the files that users hold.
FIXTURES = Path(__file__).parent / "fixtures"


def make_model(width=6, skip="0"):
    layers = [nn.Conv2d(1, 3, 3), nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.Flatten()]
    return binary.convert(nn.Sequential(*layers, nn.Linear(4 * width, 5)), skip)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def reloaded(value):
    return torch.load(io.BytesIO(saved(value)), weights_only=True)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_evaluation_is_reproduced_exactly(device, dtype, layout):
    model, other = (make_model().to(device, dtype, memory_format=layout) for _ in range(2))
    x = torch.randn(4, 1, 6, 6, dtype=dtype, device=device)
    model[1].weight.data[0] = 0
    model(x)
    other[1].ratio = 0.5
    before = copy.deepcopy(model.state_dict())
    packed = reloaded(binary.pack(model))
    assert binary.unpack(other, packed) is other
    assert_identical(other.eval()(x), model.eval()(x))
    assert_identical(binary.pack(other), packed)
    assert_identical(model.state_dict(), before)


def test_long_float64_filters_keep_their_scale(device):
    layer, other = (BinaryLinear(3001, 20, dtype=torch.float64, device=device) for _ in range(2))
    assert_identical(binary.unpack(other, binary.pack(layer))._mixed_weight(), layer._mixed_weight())


def test_packed_weights_are_about_32_times_smaller():
    layer = BinaryConv2d(256, 512, 3, bias=False)
    assert 30.5 < len(saved(layer.state_dict())) / len(saved(binary.pack(layer))) < 32


def test_packed_data_is_a_snapshot():
    model = make_model()
    packed = binary.pack(model)
    before = copy.deepcopy(packed)
    for value in model.state_dict().values():
        value.add_(1)
    assert_identical(packed, before)
    assert not any(value.requires_grad for value in packed.values())


def test_shared_layers_and_tied_embeddings():
    def make():
        shared = nn.Linear(8, 8)
        model = nn.Sequential(nn.Embedding(10, 8), shared, shared, nn.Linear(8, 10))
        model[3].weight = model[0].weight
        return binary.convert(model).eval()

    model, tokens = make(), torch.arange(10)
    packed = binary.pack(model)
    assert packed["bits/1.weight"] is packed["bits/2.weight"]
    assert_identical(binary.unpack(make(), reloaded(packed))(tokens), model(tokens))


def test_wrappers_leave_no_trace():
    model = make_model()
    assert_identical(binary.pack(torch.compile(nn.DataParallel(model), backend="eager")), binary.pack(model))


def test_packing_is_refused_where_it_would_lose_something():
    model = make_model()
    model[4].ratio = 0.875
    with pytest.raises(ValueError, match=r"'4' at ratio 0\.875"):
        binary.pack(model)
    with pytest.raises(ValueError, match="no binary layers"):
        binary.pack(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="computed"):
        binary.pack(nn.utils.parametrizations.weight_norm(BinaryLinear(2, 2)))


def changed(key, change):
    return lambda packed: packed | {key: change(packed[key])}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (changed("bits/4.weight", lambda bits: bits[:-1]), "cut short"),
        (changed("scale/4.weight", lambda scale: scale[:-1]), "cut short"),
        (lambda packed: dict(list(packed.items())[:-1]), "cut short"),
        (lambda _: binary.pack(make_model(width=7)), "another model"),
        (lambda _: binary.pack(make_model(skip=())), "another skip"),
        (changed("shape/4.weight", lambda shape: shape.flip(0)), "another model"),
        (changed("format", lambda version: version + 1), "format 2.*newer"),
        (lambda _: make_model().state_dict(), "load_state_dict"),
        (lambda _: "model.pt", "not str"),
        (changed("bits/4.weight", torch.Tensor.float), "damaged"),
        (changed("scale/4.weight", torch.neg), "damaged"),
        (changed("state/4.bias", torch.Tensor.tolist), "damaged"),
        (changed("state/4.bias", lambda bias: bias.to("meta")), "damaged"),
        (changed("state/4._extra_state", lambda _: torch.tensor([1, 5, 0, 0])), "ratio below 1"),
        (changed("state/4._extra_state", lambda _: torch.tensor([1, -5, 0, 0])), "damaged"),
    ],
)
def test_bad_data_leaves_the_model_unchanged(spoil, message):
    model = make_model()
    model[1].ratio = 0.5
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        binary.unpack(model, spoil(binary.pack(make_model())))
    assert_identical(model.state_dict(), before)


def test_a_packed_file_of_format_1_opens():
    kept = torch.load(FIXTURES / "packed-1.pt", weights_only=True)
    model = binary.unpack(make_model(), kept["packed"]).eval()
    torch.testing.assert_close(model(kept["input"]), kept["output"])


def test_a_state_dict_of_format_1_resumes(device):
    kept = torch.load(FIXTURES / "state-1.pt", weights_only=True)
    model = make_model().to(device)
    model.load_state_dict(kept["state"])
    assert [model[1].ratio, model[4].ratio] == [0.5, 0.6]
    assert [[real_filters(model[at]._mixed_weight()) for at in (1, 4)] for _ in range(4)] == kept["draws"]
