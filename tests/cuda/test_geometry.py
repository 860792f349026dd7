"""Both sides of every choice that a launch makes, against float64, with races and overruns watched."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from syncnorm.kernels.batchnorm import Variant
from syncnorm.kernels.cuda import batchnorm, geometry, runtime
from tests.cuda.nvrtc import LAYOUTS
from tests.emulator import ASCENDING, DESCENDING, emulate_cuda
from tests.support.reference import FLOATS, assert_matches, check, draw, expected_results, make_layer

H100 = 132  # multiprocessors


def plan(shape, dtype, multiprocessors, *, sums=True, forward=True):
    card = runtime.Card(multiprocessors, 228 << 10)
    return geometry.plan(shape, geometry.lanes(dtype.itemsize), card, sums=sums, forward=forward)


def walk(launch):
    return np.frombuffer(launch.packed, geometry.WALK.dtype)[0]


def check_plain_and_fused(shape, dtype, device):
    check(make_layer(shape[1], momentum=None), draw([shape], dtype), device)
    check(make_layer(shape[1], activation="relu"), draw([shape], dtype, residual=True, masked=True), device)


# A choice: the multiprocessors, the shapes on either side for packets of w, and what differs there.
CHOICES = {
    "columns or planes": (H100, lambda w: [(8, 5, 7), (8, 5, 8)], lambda p: p.layout.columns),
    "ragged planes": (H100, lambda w: [(3, 8, 16), (3, 8, 17)], lambda p: p.layout.ragged),
    "planes end in a packet": (H100, lambda w: [(2, 4, 9), (3, 3, 9)], lambda p: p.layout.any_size),
    "rows end in a packet": (H100, lambda w: [(8, 3, 1), (9, 3, 1)], lambda p: p.layout.any_size),
    "rows joined": (H100, lambda w: [(40, 16, 1), (40, 15, 1)], lambda p: walk(p)["pitch"] > 16),
    "rows joined to a whole strip": (
        4,
        lambda w: [(8191, 12 * w, 1), (8193, 12 * w, 1)],
        lambda p: walk(p)["pitch"] // walk(p)["channels"],
    ),
    "several waves": (1, lambda w: [(8, 32 * w, 1), (4000, 32 * w, 1)], lambda p: p.grid[1]),
    "strips": (H100, lambda w: [(20, 8 * w, 1), (20, 8 * w + 8, 1)], lambda p: p.grid[0]),
    "a channel in two strips": (
        H100,
        lambda w: [(24, 2 * w - 1, 1), (24, 2 * w + 1, 1)],
        lambda p: p.grid[0],
    ),
    "team by work": (H100, lambda w: [(1, 3, 32 * w), (1, 3, 32 * w + 8)], lambda p: p.block),
    "team by channels": (1, lambda w: [(2, 3, 512 * w), (2, 4, 512 * w)], lambda p: p.block),
    "team by wave": (4, lambda w: [(5, 7, 1024 * w + 1), (5, 5, 1024 * w + 1)], lambda p: p.block),
    "a second group": (H100, lambda w: [(8, 32, 9), (8, 33, 9)], lambda p: p.grid[0]),
    "split planes": (H100, lambda w: [(1, 2, 4096 * w), (1, 2, 4096 * w + 8)], lambda p: p.grid[1]),
    "split rows": (H100, lambda w: [(512, 8 * w, 1), (513, 8 * w, 1)], lambda p: p.grid[1]),
    "a second run": (1, lambda w: [(1024, 24 * w, 1), (1025, 24 * w, 1)], lambda p: walk(p)["rounds"] > 8),
    "two levels of planes": (
        H100,
        lambda w: [(32, 1, 1024 * w), (32, 1, 1024 * w + 1)],
        lambda p: p.grid[1] > geometry.FAN_IN,
    ),
    "two levels of joined rows": (
        H100,
        lambda w: [(10240 * w, 3, 1), (11265 * w, 3, 1)],
        lambda p: p.grid[1] > geometry.FAN_IN,
    ),
}


# These need large inputs, whose size grows with the packet's width.
LARGE = ["rows joined to a whole strip", "several waves", "team by wave", "a second run"]
LARGE += [choice for choice in CHOICES if choice.startswith(("split", "two levels"))]


@pytest.mark.parametrize(
    ("choice", "dtype"),
    [
        pytest.param(choice, dtype, marks=[pytest.mark.slow] * (choice in LARGE and dtype != torch.float32))
        for choice in CHOICES
        for dtype in (torch.float32, torch.bfloat16)
    ],
    ids=str,
)
def test_both_sides_of_each_choice(choice, dtype, checked_device, plan_as_if):
    multiprocessors, shapes_for, feature = CHOICES[choice]
    shapes = shapes_for(geometry.lanes(dtype.itemsize))
    assert len({feature(plan(shape, dtype, multiprocessors)) for shape in shapes}) == 2
    plan_as_if(multiprocessors)
    for shape in shapes:
        check_plain_and_fused(shape, dtype, checked_device)


def test_a_wave_has_only_the_blocks_that_fit_in_the_cards_shared_memory():
    for kibibytes, resident in (228, 3), (100, 2), (64, 1):  # sm_90, sm_86 and sm_75
        layer = make_layer(64)
        with emulate_cuda(multiprocessors=2) as gpu:
            gpu.shared_memory_per_multiprocessor = kibibytes << 10
            check(layer, draw([(3072, 64)], torch.bfloat16), "cpu")
        assert math.prod(gpu.launches[0].grid) == 2 * resident


@pytest.mark.parametrize("channels", [1, 3, 70])
@pytest.mark.parametrize(("outer", "inner"), [(1, 1), (2100, 1), (33, 2), (5, 63), (2, 64), (3, 131)])
def test_a_mask_becomes_a_bit_for_each_element(outer, channels, inner, checked_device, plan_as_if):
    plan_as_if(1)  # so that a thread packs several positions
    variant = Variant(torch.float32, torch.float32, torch.float32, None, False, True)
    mask = torch.rand(outer, inner).to(checked_device) < 0.6
    kernels = batchnorm.Kernels(variant, outer, channels, inner, mask.device)
    packed = kernels.prepare_mask(mask).cpu().numpy()
    spread = mask[:, None].expand(outer, channels, inner).flatten().cpu().numpy()
    assert (np.unpackbits(packed[2:].view(np.uint8), count=len(spread), bitorder="little") == spread).all()
    count, example = packed[:2]
    assert count == mask.sum() and example // inner % channels == 0 and (spread[example] or not count)


@pytest.mark.parametrize("shape", [(3, 8, 49), (3, 3, 9), (70, 24, 1), (9, 3, 1)], ids=str)
def test_a_curves_residual_is_read_again_within_its_bounds(shape, checked_device):
    check(make_layer(shape[1], activation="silu"), draw([shape], residual=True, masked=True), checked_device)


@pytest.mark.parametrize("shape", [(3, 8, 64), (3, 8, 49), (70, 24, 1)])
def test_wide_offsets_serve_whole_packets_too(shape, checked_device, plan_as_if, monkeypatch):
    monkeypatch.setattr(geometry, "NARROW_REACH", 0)
    plan_as_if(4)
    assert plan(shape, torch.float32, 4).layout.any_size
    check_plain_and_fused(shape, torch.float32, checked_device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(4, 8, 256), (1024, 8, 1)])
@pytest.mark.parametrize("huge", [1e20, 3e38])
def test_a_run_that_overflows_is_repeated_without_harm_to_its_neighbours(huge, shape, dtype, checked_device):
    (shard,) = draw([shape], dtype)
    shard.x[0, 0, 0], shard.x[2, 3, -1], shard.dy[2, 3, -1] = huge, -huge, 4
    check(make_layer(8, track_running_stats=False), [shard], checked_device)


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(2, 40), st.integers(1, 70), st.integers(1, 9) | st.integers(1, 70)),
    dtype=st.sampled_from(FLOATS),
    multiprocessors=st.sampled_from([1, 3, H100]),
    activation=st.sampled_from([None, "relu", "leaky_relu"]),
    residual=st.booleans(),
    masked=st.booleans(),
    training=st.booleans(),
)
def test_any_shape_when_emulated(shape, dtype, multiprocessors, activation, residual, masked, training):
    torch.manual_seed(0)
    shards = draw([shape], dtype, residual=residual, masked=masked and shape[0] * shape[2] > 16)
    layer = make_layer(shape[1], torch.promote_types(dtype, torch.float32), activation=activation)
    with emulate_cuda(multiprocessors=multiprocessors, checked=True):
        check(layer.train(training), shards, "cpu")


extents = st.integers(0, 34).flatmap(lambda bits: st.integers(1, 2**bits))


@settings(max_examples=200)
@given(
    shape=st.tuples(extents, extents, extents).filter(
        lambda shape: math.prod(shape) < 2**38 and shape[1] < 2**31
    ),
    dtype=st.sampled_from(FLOATS),
    multiprocessors=st.integers(1, 1000),
    sums=st.booleans(),
    forward=st.booleans(),
)
def test_every_plan_can_be_launched(shape, dtype, multiprocessors, sums, forward):
    launch = plan(shape, dtype, multiprocessors, sums=sums, forward=forward)
    (groups, splits), threads = launch.grid, math.prod(launch.block)
    assert launch.layout in LAYOUTS
    assert 1 <= groups < 2**31 and 1 <= splits <= geometry.FAN_IN**2
    width = geometry.lanes(dtype.itemsize)
    cells = launch.block[0] * width if launch.layout.columns else launch.block[1]
    assert cells < threads <= geometry.THREADS
    assert cells + launch.layout.ragged <= geometry.most_cells(launch.layout, width)
    assert splits == 1 or 1 + 2 * groups * math.ceil(splits / geometry.FAN_IN) <= runtime.TICKETS
    assert launch.layout.any_size or math.prod(shape) < 2**31


@pytest.mark.parametrize("shape", [(9, 3, 2500), (9, 3, 49), (12000, 8, 1), (9000, 13, 1), (40, 48, 4)])
def test_the_order_of_blocks_and_threads_changes_no_bit(shape):
    dtype = torch.float64  # which rounds nothing away
    (shard,) = draw([shape], dtype, residual=True, masked=True)

    def results(order):
        torch.manual_seed(1)
        layer = make_layer(shape[1], dtype, activation="relu", momentum=None)
        x, residual = shard.x.clone().requires_grad_(), shard.residual.clone().requires_grad_()
        with emulate_cuda(order, H100):
            y = layer(x, residual, shard.mask)
            return [
                y,
                *torch.autograd.grad(y, [x, residual, *layer.parameters()], shard.dy),
                *layer.buffers(),
            ]

    first = results(ASCENDING)
    for order in DESCENDING, 2:
        torch.testing.assert_close(results(order), first, rtol=0, atol=0)


@pytest.mark.slow  # reserves 34 GB of addresses, though it touches few
@pytest.mark.parametrize("shape", [(2, 2**16, 2**15 + 9), (1025, 2**22, 1)], ids=["planes", "columns"])
def test_offsets_past_32_bits_when_emulated(shape, monkeypatch):
    """Only the first and last blocks do any work. The last channels' final rows lie past 2³²."""
    whole_source, start = batchnorm.source, "const Geometry& g = launch.g;"
    skip = "if (blockIdx.x > 0 && blockIdx.x < gridDim.x - 1) return;"
    monkeypatch.setattr(
        batchnorm, "source", lambda *a, **k: whole_source(*a, **k).replace(start, start + skip)
    )
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    (shard,) = draw([(shape[0], 8, shape[2])], torch.bfloat16)
    options = {"affine": False, "track_running_stats": False}
    expected, scales = expected_results(make_layer(8, **options), [shard], 0)
    x, dy = (torch.empty(shape, dtype=torch.bfloat16) for _ in range(2))
    x[:, -8:], dy[:, -8:] = shard.x, shard.dy
    assert x[-1, -8:].storage_offset() > 2**32
    with emulate_cuda():
        y = make_layer(shape[1], **options)(x.requires_grad_())
        (dx,) = torch.autograd.grad(y, x, dy)
    for name, actual in ("y", y), ("dx", dx):
        assert_matches(actual[:, -8:], expected[name], name, scales[name])
