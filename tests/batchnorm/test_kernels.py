"""Every backend against float64, in one process."""

import psutil
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import syncnorm
from tests.support.reference import (
    FLOATS,
    assert_matches,
    channels_last,
    check,
    contiguous,
    draw,
    expected_results,
    make_layer,
)

LAYOUTS = pytest.mark.parametrize("arrange", [contiguous, channels_last])

# Both sides of a vector (16), of a run (1024), of a block of rows or images, and of a tile (65536).
SHAPES = [
    (2, 1), (5, 3), (65, 15), (9, 16), (130, 17), (9, 300), (3, 2050),
    (1, 1, 2), (9, 5, 2), (3, 33, 15), (2, 3, 16), (17, 4, 17), (2, 2, 1024), (1, 3, 1025), (2, 1, 2100),
    (3, 19, 7, 7), (2, 8, 14, 14), (4, 6, 1, 1), (3, 7, 56, 57), (2, 5, 3, 4, 5),
]  # fmt: skip


def parameter_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


@LAYOUTS
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_shapes(device, dtype, arrange):
    for shape in SHAPES:
        check(make_layer(shape[1], parameter_dtype(dtype)), draw([shape], dtype), device, arrange=arrange)


@LAYOUTS
@pytest.mark.parametrize(
    ("dtype", "activation", "residual", "masked"),
    [
        (torch.float32, "relu", False, False),
        (torch.float32, "leaky_relu", False, False),
        (torch.float32, "relu", True, False),
        (torch.float32, None, True, False),
        (torch.float32, None, False, True),
        (torch.float32, "leaky_relu", True, True),
        (torch.bfloat16, "relu", True, False),
        (torch.float64, "leaky_relu", True, True),
    ],
    ids=str,
)
def test_fusions_in_training_and_evaluation(device, dtype, activation, residual, masked, arrange):
    for shape in (37, 19), (9, 5, 3), (3, 19, 7, 7), (2, 8, 4, 8), (2, 3, 1100), (4, 1, 5, 5):
        layer = make_layer(shape[1], parameter_dtype(dtype), activation=activation, negative_slope=-0.3)
        for training in True, False:
            shards = draw([shape], dtype, residual=residual, masked=masked)
            check(layer.train(training), shards, device, arrange=arrange)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_parameters_and_buffers(device, dtype):
    check(make_layer(19, dtype), draw([(3, 19, 7, 7)], dtype), device)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"affine": False},
        {"bias": False},
        {"momentum": None},
        {"momentum": 1.0, "eps": 0.5},
        {"track_running_stats": False},
        {"unbiased_running_var": False},
        {"use_global_stats": True},
        {"use_global_stats": False},
    ],
    ids=str,
)
def test_options_over_three_steps(device, options, training):
    layer = make_layer(5, **options).train(training)
    for _ in range(3):
        check(layer, draw([(4, 5, 3, 3)]), device)
    if layer.track_running_stats:
        assert layer.num_batches_tracked == (3 if training and not layer.use_global_stats else 0)


def test_shift_without_scale(device):
    layer = make_layer(5)
    layer.weight = None
    check(layer, draw([(4, 5, 3)]), device)


def _sliced(x):
    return torch.stack([x, -x], -1)[..., 0]


def _misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def _reversed_axes(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def _channels_first(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def _some_channels(x):
    return channels_last(torch.cat([x, x], 1))[:, : x.shape[1]]


ARRANGEMENTS = [
    contiguous,
    channels_last,
    _sliced,
    _misaligned,
    _reversed_axes,
    _channels_first,
    _some_channels,
]


@settings(max_examples=120)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 5, 8, 17]), min_size=2, max_size=5).filter(
        lambda shape: torch.Size(shape).numel() < 6000
    ),
    arrange=st.sampled_from(ARRANGEMENTS),
    arrange_others=st.sampled_from(ARRANGEMENTS),
    fused=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_any_shape_in_any_pair_of_layouts(device, shape, arrange, arrange_others, fused, seed):
    torch.manual_seed(seed)
    shards = draw([tuple(shape)], residual=fused, masked=fused)
    assume(shards[0].kept().sum() != 1)
    layer = make_layer(shape[1], activation="leaky_relu" if fused else None)
    check(layer, shards, device, arrange=arrange, arrange_others=arrange_others)


def test_stride_zero_input_and_gradient(device):
    (shard,) = draw([(4, 6, 5, 5)])
    shard.x, shard.dy = shard.x[:1].expand(4, 6, 5, 5), shard.dy[:, :, :1, :1].expand(4, 6, 5, 5)
    check(make_layer(6), [shard], device)


@pytest.mark.parametrize("arrange", [contiguous, channels_last, _reversed_axes])
def test_dense_layouts_are_kept_and_not_copied(device, arrange):
    x = arrange(torch.randn(3, 8, 4, 4, device=device)).requires_grad_()
    layer, dy = make_layer(8).to(device), torch.randn_like(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = layer(x)
        (dx,) = torch.autograd.grad(y, x, dy)
    assert y.stride() == dx.stride() == x.stride()
    assert "aten::copy_" not in {event.name for event in profile.events()}


@LAYOUTS
def test_nan_stays_nan_and_relu_of_minus_infinity_is_zero(device, arrange):
    x = torch.randn(2, 3, 4, 4)
    x[0, 0, 0, 0], x[1, 2, 3, 3] = torch.nan, -torch.inf
    y = syncnorm.SyncBatchNorm(3, activation="relu").eval().to(device)(arrange(x.to(device)))
    torch.testing.assert_close(y.cpu(), (x / (1 + 1e-5) ** 0.5).relu(), equal_nan=True)


def test_running_statistics_skip_an_update_that_their_dtype_cannot_hold(device):
    layer = syncnorm.SyncBatchNorm(2, dtype=torch.float16).to(device)
    y = layer(torch.tensor([[-6e4, 1.0], [6e4, 3.0]], dtype=torch.float16, device=device))
    assert_matches(y, torch.tensor([[-1.0, -1.0], [1.0, 1.0]]).double())
    assert_matches(layer.running_var, torch.tensor([1.0, 1.1]).double())


@LAYOUTS
@pytest.mark.parametrize("activation", [None, "relu"])
def test_int8_inference_rounds_half_to_even_and_clamps(device, arrange, activation):
    x = torch.randint(-128, 128, (3, 19, 5, 7), dtype=torch.int8)
    layer = syncnorm.SyncBatchNorm(19, eps=0, activation=activation).eval()
    # Halves and quarters are exact in float32, so ties are common and the reference has no slack.
    layer.weight.data, layer.bias.data = torch.randint(-8, 9, (19,)) / 2, torch.randint(-40, 40, (19,)) / 2
    layer.running_mean, layer.running_var = torch.randint(-9, 9, (19,)).float(), torch.full((19,), 4.0)
    exact = ((x.movedim(1, -1) - layer.running_mean) / 2 * layer.weight + layer.bias).movedim(-1, 1)
    expected = exact.clamp(0 if activation else -128, 127).round().to(torch.int8)
    assert torch.equal(layer.to(device)(arrange(x.to(device))).cpu(), expected)


@pytest.mark.parametrize("residual", [False, True])
def test_fused_layers_save_the_input_and_at_most_a_bit_per_element(device, residual):
    x = torch.randn(4, 8, 7, 7, device=device, requires_grad=True)
    layer, saved = make_layer(8, activation="relu").to(device), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        layer(x, torch.randn_like(x) if residual else None)
    extra = sum(tensor.nbytes for tensor in saved if tensor is not x and tensor is not layer.weight)
    assert extra <= (x.numel() / 8 + 16 if residual else 0)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@LAYOUTS
@pytest.mark.parametrize("shape", [(3, 7, 70, 71), (1, 1, 100_003), (41, 50, 7, 7), (900, 37, 3)], ids=str)
def test_several_cpu_threads(three_threads, shape, arrange):
    layer = make_layer(shape[1], activation="leaky_relu", momentum=None)
    check(layer, draw([shape], residual=True, masked=True), "cpu", arrange=arrange)
    assert layer.num_batches_tracked == 1
    assert torch.get_num_threads() == 3


def test_a_small_input_leaves_torchs_spare_threads_alive(three_threads):
    layer, large, seen = make_layer(16), torch.ones(200_000), set()
    for _ in range(10):
        check(layer, draw([(2, 16, 48, 48)]), "cpu")  # work for two threads
        large.relu()
        seen.add(frozenset(thread.id for thread in psutil.Process().threads()))
    assert len(seen) <= 2


@LAYOUTS
def test_cpu_outputs_large_enough_to_bypass_the_cache(arrange):
    from syncnorm.kernels.cpu.runtime import STREAMING_BYTES

    shape = (STREAMING_BYTES // (2 * 8 * 37 * 49) + 1, 37, 7, 7)
    check(make_layer(37, torch.float64), draw([shape], torch.float64), "cpu", arrange=arrange)


@pytest.mark.slow
@LAYOUTS
def test_over_two_billion_elements(backend, device, arrange):
    if backend == "emulated":
        pytest.skip("too slow to emulate")
    # Whole copies of a batch have its statistics, so the reference stays small.
    (shard,), copies = draw([(2, 8, 64, 65)], torch.bfloat16), 2**31 // (2 * 8 * 64 * 65) + 2
    layer = make_layer(8, unbiased_running_var=False)
    expected, scales = expected_results(layer, [shard], 0)
    x, dy = (torch.cat([arrange(small.to(device))] * copies) for small in (shard.x, shard.dy))
    assert x.numel() > 2**31
    y = layer.to(device)(x.requires_grad_())
    (dx,) = torch.autograd.grad(y, x, dy)
    for name, actual in ("y", y), ("dx", dx):
        for part in actual[:2], actual[-2:]:
            assert_matches(part, expected[name], name, scales[name])
    assert_matches(layer.running_var, expected["running_var"])


CALLS = st.tuples(
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([contiguous, channels_last]),
    *[st.booleans()] * 4,
).filter(lambda call: call[0] == torch.float32 or not (call[2] or call[3]))  # fewer kernels to compile


@settings(max_examples=15)
@given(st.lists(CALLS, min_size=2, max_size=5))
def test_a_call_never_takes_the_plan_of_a_different_one_before_it(calls):
    torch.manual_seed(0)
    layer = make_layer(4)
    for dtype, arrange, residual, masked, training, activated in calls:
        layer.train(training).activation = "relu" if activated else None
        for _ in range(2):
            check(
                layer, draw([(3, 4, 5, 5)], dtype, residual=residual, masked=masked), "cpu", arrange=arrange
            )


def test_a_cumulative_average_without_a_counter_stays_put_as_in_torch(device):
    layer, reference = syncnorm.SyncBatchNorm(3, momentum=None), torch.nn.BatchNorm1d(3, momentum=None)
    layer.num_batches_tracked = reference.num_batches_tracked = None
    x = torch.randn(5, 3)
    layer.to(device)(x.to(device)), reference(x)
    torch.testing.assert_close(layer.cpu().state_dict(), reference.state_dict())
