"""Every backend against float64 PyTorch."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from syncnorm.functional import local_response_norm
from tests.lrn.reference import STRONG, check, expected_results, results
from tests.support.onnx_cases import onnx_node_cases
from tests.support.reference import FLOATS, assert_matches, channels_last, contiguous

LAYOUTS = [contiguous, channels_last]
MODES = ["across", "within"]


def draw(*shape, device, dtype=torch.float32):
    return (3 * torch.randn(shape, dtype=torch.float64)).to(device, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dtypes_modes_and_layouts(device, dtype, mode, layout):
    x = layout(draw(3, 12, 19, 15, device=device, dtype=dtype))
    for beta in 0.75, 0.6:
        y, dx = check(x, 5, mode=mode, beta=beta)
        assert y.stride() == dx.stride() == x.stride()
    if mode == "within" or dtype == torch.float32:  # a GPU compiles each window across channels anew
        check(x, 19, mode=mode)


@pytest.mark.parametrize("window", ["torch", "caffe"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_even_windows(device, window, mode, layout):
    for size in 4, 18:
        check(layout(draw(2, 21, 5, 23, device=device)), size, mode=mode, window=window)


@pytest.mark.parametrize(("window", "reached"), [("torch", [3, 4, 5, 6]), ("caffe", [2, 3, 4, 5])])
def test_where_an_even_window_lies(device, window, reached):
    x = torch.ones(1, 9, 3, device=device)
    x[0, 4] = 100
    y = local_response_norm(x, 4, **STRONG, window=window)
    assert (y[0, :, 0] / x[0, :, 0] < 0.01).nonzero().flatten().tolist() == reached


# Around a block of 64, a chunk of 256, a strip, a warp's packets, and a CUDA block's threads and segments.
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1), (2, 1, 70), (70, 3, 1), (5, 3, 7, 7), (2, 63, 2), (2, 64, 3), (2, 65, 4), (1, 6, 255),
        (2, 6, 256), (2, 6, 257), (1, 41, 1028), (2, 6, 3073), (1, 6, 43500), (3, 257, 5), (1, 300, 4, 5),
        (2, 3, 3, 600), (1, 20, 70, 9), (2, 3, 5, 6, 7), (1, 260, 3, 4, 3), (1, 600, 6, 7),
    ],
    ids=str,
)  # fmt: skip
def test_shapes(device, shape):
    for mode in MODES:
        for layout in LAYOUTS:
            check(layout(draw(*shape, device=device)), 5, mode=mode)


@pytest.mark.parametrize(
    ("shape", "size", "mode"),
    [
        ((2, 7, 30), 1, "across"),
        ((2, 7, 30), 1, "within"),
        ((2, 3, 5, 6), 11, "across"),  # larger than C
        ((2, 40, 9), 16, "across"),
        ((2, 300, 11), 257, "across"),
        ((2, 700, 40), 35, "across"),  # a tile that is too large for shared memory
        ((1, 10, 12, 30), 9, "within"),
        ((3, 3, 70, 75), 31, "within"),
        ((1, 2, 4, 5), 99, "within"),
    ],
)
def test_sizes(device, shape, size, mode):
    for layout in LAYOUTS:
        check(layout(draw(*shape, device=device)), size, mode=mode)


def test_a_huge_size_costs_no_more_than_the_input(device):
    x = draw(2, 3, 5, device=device)
    expected = x.double() / (1 + x.double().square().sum(1, keepdim=True)) ** 0.75
    for function in local_response_norm, torch.vmap(local_response_norm, (0, None, None)):
        y = function(x if function is local_response_norm else x[None], 10**12, 1e12)
        assert_matches(y.view_as(x), expected.cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("beta", [0.75, 0.5, 0.1, 1 / 3, 1, 1.2, -0.4])
def test_the_power_is_accurate_over_the_whole_range(device, dtype, beta):
    x = torch.logspace(-15, 15, 20001, dtype=dtype, device=device).view(1, 1, -1)
    y = local_response_norm(x, 1, 1.0, beta, 2.0**-100)
    expected = x.double() * (2.0**-100 + x.double() ** 2) ** -beta
    # A GPU's float64 power rounds β·log₂ s, which is up to 120 here.
    limit = 5e-7 if dtype == torch.float32 else 2e-14
    if device.type == "cuda" and dtype == torch.float32:
        limit = 8e-7  # its log₂ may be off by 2⁻²² and its 2^x by two places, which the emulator's are not
    assert (y / expected - 1).abs().max() < limit


@pytest.mark.parametrize("beta", [0, 3, 40, -2])
def test_unusual_exponents(device, beta):
    check(draw(2, 9, 7, device=device, dtype=torch.float64), 5, beta=beta, k=1.0)


def test_a_power_that_underflows_is_zero(device):
    assert not local_response_norm(torch.full((1, 1, 3), 1e10, device=device), 1, 1.0, 1e6).any()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [5, 19])
def test_small_values_after_a_large_one_keep_their_digits(device, mode, layout, size):
    x = draw(2, 40, 30, 9, device=device) * 1e-3
    x[:, 2, 2, 2] = 1e12
    check(layout(x), size, mode=mode, k=1e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (4, 0.6), (18, 0.75), (5, 0)])
def test_nan_and_inf_spread_as_in_torch(device, mode, layout, size, beta):
    options = STRONG | {"mode": mode, "beta": beta}
    for poisoned in 0, 1:
        tensors = [layout(draw(3, 21, 11, 23, device=device)) for _ in range(2)]
        tensors[poisoned][0, -1, -1, -1] = tensors[poisoned][2, 0, 0, 0] = math.nan
        tensors[poisoned][1, 10, 5, 0], tensors[poisoned][1, 0, 0, 9] = math.inf, -math.inf
        pairs = (
            results(local_response_norm, *tensors, size, **options),
            expected_results(*tensors, size, **options),
        )
        for actual, expected in zip(*pairs, strict=True):
            finite = expected.isfinite()
            assert_matches(actual.cpu()[finite], expected[finite])
            if beta:  # with β = 0, torch's gradient is NaN where the true one is dy
                assert torch.equal(actual.isfinite().cpu(), finite)


def test_float16_above_256_does_not_overflow(device):
    x = (draw(2, 8, 5, 5, device=device) * 2000).clamp(-65504, 65504).half()
    y, dx = check(x, 5, alpha=1e-4, k=1.0)
    assert y.isfinite().all() and dx.isfinite().all()


@pytest.mark.parametrize("mode", MODES)
def test_other_strides(device, mode):
    x = draw(4, 6, 10, 14, device=device)
    shifted = draw(x.numel() + 1, device=device)[1:].view_as(x)
    for view in x[::2, :, 1:, ::2], x.transpose(2, 3), x.transpose(0, 2), x.transpose(1, 2), shifted:
        check(view, 5, mode=mode)
    check(x[:1, :, :1].expand_as(x), 5, mode=mode)
    for dy in channels_last(shifted), shifted, torch.ones((), device=device).expand_as(x):
        check(x, 5, dy, mode=mode)
        check(channels_last(x), 5, dy, mode=mode)


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 3, 0, 8), (2, 0, 4)])
@pytest.mark.parametrize("mode", MODES)
def test_empty_input(device, shape, mode):
    x = torch.empty(shape, device=device)
    y, dx = results(local_response_norm, x, x, 5, mode=mode)
    assert y.shape == dx.shape == shape


def test_torchs_function_samples(device):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (info for info in op_db if info.name == "nn.functional.local_response_norm")
    samples = list(info.sample_inputs(device, torch.float64))
    assert len(samples) >= 11
    for sample in samples:
        arguments = sample.input, torch.randn_like(sample.input), *sample.args
        ours, theirs = (results(op, *arguments, **sample.kwargs) for op in (local_response_norm, info.op))
        torch.testing.assert_close(ours, theirs, rtol=1e-13, atol=1e-13)


def test_onnxs_node_cases(device):
    cases = onnx_node_cases("LRN", "lrn")
    assert len(cases) >= 2
    for attributes, (x,), (expected,) in cases:
        attributes["k"] = attributes.pop("bias", 1.0)
        y = local_response_norm(x.to(device), **attributes, window="caffe")
        torch.testing.assert_close(y.cpu(), expected)


# The CPU kernel compiles nothing for a size, so it can afford to be tried on any.
@settings(max_examples=150)
@given(
    shape=st.lists(st.integers(1, 9), min_size=3, max_size=5),
    longer=st.tuples(st.integers(0, 4), st.integers(1, 40)),
    size=st.integers(1, 12),
    beta=st.just(0.75) | st.floats(-1, 2),
    mode=st.sampled_from(MODES),
    window=st.sampled_from(["torch", "caffe"]),
    random=st.randoms(use_true_random=False),
)
def test_any_call_on_the_cpu(shape, longer, size, beta, mode, window, random):
    shape[longer[0] % len(shape)] *= longer[1]
    order = random.sample(range(len(shape)), len(shape))
    check(torch.empty_permuted(shape, order).normal_(0, 3), size, beta=beta, mode=mode, window=window)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_threads_do_not_change_a_bit(mode, layout):
    x, dy = (layout(torch.randn(1, 37, 61, 67)) for _ in range(2))
    before, outcomes = torch.get_num_threads(), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            outcomes.append(results(local_response_norm, x, dy, 6, **STRONG, mode=mode))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_more_than_two_billion_elements(backend, device, layout):
    if backend == "emulated":
        pytest.skip("the emulator would take too long")
    x = torch.empty(
        2049, 16, 256, 256, dtype=torch.bfloat16, device=device, memory_format=getattr(torch, layout)
    )
    x.copy_(draw(1, 16, 256, 256, device=device))[-1].neg_()
    y = local_response_norm(x, 5, **STRONG)
    assert torch.equal(y[-1], -y[0]) and torch.equal(y[-2], y[0])
    assert torch.equal(y[:1], check(x[:1], 5)[0])
