import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call

from syncnorm import BinaryConv2d, BinaryLinear
from tests.binary import reference

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def assert_rounded_once(used, expected):
    """Within half a unit in the last place, with room for the order of a float64 sum."""
    tolerance = torch.finfo(used.dtype).eps / 2 + 4e-16 + (used.itemsize == 2) * 2.0**-24
    torch.testing.assert_close(used.double(), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_weights_in_every_dtype_and_layout(device, dtype, layout):
    layer = BinaryConv2d(37, 10, 3).to(device, dtype, memory_format=layout)
    stored = layer.weight.detach().clone()
    for ratio, kept in (1, 0), (0.8, 2), (0.5, 5), (0, 10):
        layer.ratio = ratio
        used = layer.train()._mixed_weight()
        assert used.dtype == dtype and used.stride() == stored.stride()
        assert len(reference.real_filters(used)) == kept
        assert_rounded_once(used, reference.mixed(stored, reference.real_filters(used)))
        worst = reference.errors(stored).topk(kept).indices
        assert_rounded_once(layer.eval()._mixed_weight(), reference.mixed(stored, worst))
    assert torch.equal(layer.weight, stored)


@settings(max_examples=15)
@given(filters=st.integers(1, 24), size=st.integers(2, 2500), percent=st.integers(0, 100), data=st.data())
def test_any_shape_and_stride(device, filters, size, percent, data):
    layer = BinaryLinear(size, filters, ratio=percent / 100, device=device).eval()
    memory = torch.randn(2 * filters * size + 1, device=device)
    strides = data.draw(st.sampled_from([(size, 1), (1, filters), (2 * size, 2)]))
    layer.weight = nn.Parameter(memory.as_strided((filters, size), strides, 1))
    worst = reference.errors(layer.weight).topk((100 - percent) * filters // 100).indices
    assert_rounded_once(layer._mixed_weight(), reference.mixed(layer.weight, worst))


def test_threads_do_not_change_the_result():
    layer, before = BinaryLinear(1001, 301, ratio=0.5), torch.get_num_threads()
    state, results = layer.state_dict(), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            layer.load_state_dict(state)
            results.append(layer._mixed_weight())
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": False},
        {"stride": (2, 1), "padding": 1, "dilation": 2},
        {"groups": 2, "padding": "same", "padding_mode": "reflect"},
        {"groups": 4, "padding": (1, 2), "padding_mode": "circular"},
        {"padding": 1, "padding_mode": "replicate"},
    ],
)
def test_convolution_and_straight_through_gradients(device, options):
    options = options | {"device": device, "dtype": torch.float64}
    layer, plain = BinaryConv2d(4, 8, 3, ratio=0.5, **options), nn.Conv2d(4, 8, 3, **options)
    state = layer.state_dict()
    expected = reference.mixed(layer.weight, reference.real_filters(layer._mixed_weight()))
    layer.load_state_dict(state)
    plain.load_state_dict(state | {"weight": expected}, strict=False)
    x = torch.randn(2, 4, 7, 6, dtype=torch.float64, device=device, requires_grad=True)
    results = []
    for module in layer, plain:
        y = module(x)
        first = torch.autograd.grad(y.sin().sum(), [x, *module.parameters()], create_graph=True)
        results.append([y, first, torch.autograd.grad(first[0].square().sum(), module.weight)])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_zeros_signs_and_ties(device):
    rows = [[0, 0, 0, 0], [0, -0.0, -4, 4], [3, -3, 3, 3], [1, -1e-40, 1, 2], [0, -0.0, -4, 4]]
    layer = BinaryLinear(4, 5, device=device).eval()
    layer.weight.data = torch.tensor(rows, device=device)
    binary = [[0, 0, 0, 0], [2, 2, -2, 2], [3, -3, 3, 3], [1, -1, 1, 1], [2, 2, -2, 2]]
    assert layer._mixed_weight().tolist() == binary
    layer.ratio = 0.8
    assert reference.real_filters(layer._mixed_weight()) == [1]
    layer.train().ratio = 0.4
    for _ in range(10):  # filters without error are never drawn ahead of the others
        assert reference.real_filters(layer._mixed_weight()) == [1, 3, 4]


def test_a_non_finite_weight_stays_in_its_filter(device):
    layer = BinaryLinear(40, 6, ratio=0.5, device=device)
    layer.weight.data[1, 3], layer.weight.data[4, 39] = torch.nan, torch.inf
    assert layer._mixed_weight().isfinite().all(1).tolist() == [True, False, True, True, False, True]


def test_half_weights_do_not_overflow(device):
    layer = BinaryLinear(300, 2, device=device, dtype=torch.float16)
    layer.weight.data.fill_(-60000)
    assert torch.equal(layer._mixed_weight(), layer.weight)


@pytest.mark.parametrize(
    ("ratio", "filters", "kept"),
    [
        (0.8, 10, 2),
        (0.9, 10, 1),
        (2 / 3, 3, 1),
        (5 / 6, 6, 1),
        (0.1 * 3, 10, 7),
        (0.801, 10, 1),
        (1e-9, 4, 3),
    ],
)
def test_the_number_kept_survives_rounding(ratio, filters, kept):
    layer = BinaryLinear(8, filters, bias=False, ratio=ratio)
    assert layer.ratio == ratio
    assert len(reference.drawn(layer)) == kept


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_matches_a_float_layer_with_the_same_weights(device, dtype):
    layer, plain = BinaryLinear(20, 8, ratio=0.5, device=device).eval(), nn.Linear(20, 8, device=device)
    plain.load_state_dict({"weight": layer._mixed_weight(), "bias": layer.bias})
    x, results = torch.randn(3, 20, device=device), []
    for module in layer, plain:
        with torch.autocast(device.type, dtype):
            y = module(x)
        results.append([y, *torch.autograd.grad(y.sum(), module.weight)])
    assert [result.dtype for result in results[0]] == [dtype, torch.float32]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_per_sample_and_forward_gradients():
    layer, x = BinaryLinear(6, 4, bias=False, ratio=0.5).eval(), torch.randn(3, 6)

    def run(weight, sample):
        return functional_call(layer, {"weight": weight}, sample)

    weight = layer.weight.detach()
    gradients = torch.vmap(torch.func.grad(lambda *both: run(*both).sum()), (None, 0))(weight, x)
    assert torch.equal(gradients, x[:, None].expand(3, 4, 6))
    y, tangent = torch.func.jvp(lambda weight: run(weight, x), (weight,), (torch.ones(4, 6),))
    torch.testing.assert_close((y, tangent), (layer(x), x @ torch.ones(6, 4)))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_empty_and_meta_layers():
    assert BinaryLinear(0, 4, ratio=0.5)(torch.ones(2, 0)).shape == (2, 4)
    assert BinaryLinear(4, 0, ratio=0.5)(torch.ones(2, 4)).shape == (2, 0)
    with torch.device("meta"):
        layer = BinaryLinear(8, 4, bias=False, ratio=0.5)
        assert layer(torch.ones(2, 8)).shape == (2, 4)
    layer.to_empty(device="cpu").reset_parameters()
    assert len(reference.drawn(layer)) == 2


@pytest.mark.parametrize(
    ("ratio", "error", "message"),
    [
        (50, ValueError, r"fraction.*write 0\.5"),
        (-0.1, ValueError, "fraction"),
        (float("nan"), ValueError, "fraction"),
        ("0.5", TypeError, "number"),
        (True, TypeError, "number"),
    ],
)
def test_a_bad_ratio_is_refused(ratio, error, message):
    with pytest.raises(error, match=message):
        BinaryConv2d(1, 1, 1, ratio=ratio)
    layer = BinaryLinear(8, 4, bias=False, ratio=0.25)
    with pytest.raises(error, match=message):
        layer.ratio = ratio
    assert layer.ratio == 0.25 and len(reference.drawn(layer)) == 3


def test_weights_that_a_kernel_cannot_read_are_refused():
    with pytest.raises(TypeError, match="complex64"):
        BinaryLinear(4, 4, dtype=torch.complex64)(torch.ones(4, dtype=torch.complex64))
    layer = BinaryLinear(4, 4)
    layer.weight.untyped_storage().resize_(0)  # as FSDP does between uses
    with pytest.raises(RuntimeError, match="freed"):
        layer(torch.ones(4))
