"""The layer on every rank against float64 on all ranks' data together."""

import math

import pytest
import torch
from mpi4py import MPI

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

pytestmark = pytest.mark.mpi

LAYOUTS = pytest.mark.parametrize("arrange", [contiguous, channels_last])


def assert_same_on_all_ranks(layer):
    states = MPI.COMM_WORLD.allgather([buffer.cpu().tolist() for buffer in layer.buffers()])
    assert all(state == states[0] for state in states)


def cycle(shapes, size):
    return [shapes[rank % len(shapes)] for rank in range(size)]


@LAYOUTS
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_uneven_shards(world, device, dtype, arrange):
    layer = make_layer(3, torch.promote_types(dtype, torch.float32))
    shards = draw(cycle([(2, 3, 30, 30), (5, 3, 50, 50)], world.size), dtype)
    check(layer, shards, device, world.rank, arrange=arrange)
    assert_same_on_all_ranks(layer)


def test_ranks_with_different_layouts_and_input_ranks(world, device):
    shards = draw(cycle([(2, 19, 7, 7), (3, 19, 5), (6, 19), (1, 19, 2, 3, 4)], world.size))
    check(make_layer(19), shards, device, world.rank, arrange=channels_last if world.rank % 2 else contiguous)


@pytest.mark.mpi(min_size=2)
def test_one_value_on_each_rank(world, device):
    check(make_layer(256), draw([(1, 256, 1, 1)] * world.size), device, world.rank)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_a_global_count_of_one_raises_on_every_rank(world, device, dtype, masked):
    if masked and device.type == "cuda" and world.size == 1:
        pytest.skip("the host does not wait for a GPU to count a mask")
    layer = make_layer(4, dtype).to(device)
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    x = torch.ones(3 if masked else int(world.rank == 0), 4, dtype=dtype, device=device)
    mask = torch.tensor([False, world.rank == 0, False], device=device) if masked else None
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(x, mask=mask)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    check(layer, draw([(2, 4)] * world.size, dtype), device, world.rank)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("empty", [(0, 3, 8, 8), (2, 3, 0, 8)], ids=str)
def test_empty_shards_on_some_ranks_or_all(world, device, dtype, empty):
    layer = make_layer(3, torch.promote_types(dtype, torch.float32))
    for shapes in [empty, (2, 3, 8, 8)], [(2, 3, 8, 8), empty], [empty]:
        check(layer, draw(cycle(shapes, world.size), dtype), device, world.rank)
        assert_same_on_all_ranks(layer)


@LAYOUTS
@pytest.mark.parametrize(
    ("dtype", "mean", "std"),
    [
        (torch.float32, 1e4, 0.1),
        (torch.float32, -3e6, 0.5),
        (torch.float32, 1e7, 0),
        (torch.float32, 12345677.0, 0),
        (torch.float16, 1000, 1),
        (torch.bfloat16, 1e30, 0),
        (torch.float64, 0.1 + 1e12, 0),
    ],
    ids=str,
)
def test_a_large_mean_does_not_cancel_the_variance(world, device, dtype, mean, std, arrange):
    layer = make_layer(5, torch.promote_types(dtype, torch.float32), momentum=1.0)
    shards = draw(cycle([(3, 5, 33, 31), (1, 5, 7, 9)], world.size), dtype, mean=mean, std=std)
    check(layer, shards, device, world.rank, arrange=arrange)
    assert (layer.running_var >= 0).all()


def test_float64_with_a_mean_of_1e8(world, device):
    shards = draw([(3, 5, 33, 31)] * world.size, torch.float64, mean=1e8, std=1)
    layer = syncnorm.SyncBatchNorm(5, momentum=1.0, dtype=torch.float64)
    expected, _ = expected_results(layer, shards, world.rank)
    y = layer.to(device)(shards[world.rank].x.to(device))
    assert_matches(layer.running_mean, expected["running_mean"], tolerance=2.0**-53)
    assert_matches(layer.running_var, expected["running_var"])
    # The reference moves the origin first. A mean held in float64 is half a unit in its last place off.
    torch.testing.assert_close(y.cpu(), expected["y"], rtol=0, atol=0.51 * math.ulp(1e8))


@LAYOUTS
def test_one_huge_first_element(world, device, arrange):
    shards = draw([(4, 3, 40, 40)] * world.size)
    shards[0].x[0, :, 0, 0] = torch.tensor([1e5, -1e9, 1e12])
    check(make_layer(3, momentum=1.0), shards, device, world.rank, arrange=arrange)


@LAYOUTS
def test_outliers_wherever_a_kernel_might_take_its_shift_from(world, device, arrange):
    shards = draw([(4, 3, 700)] * world.size)
    for shard in shards:
        shard.x[:, :, [0, 300, 500, -1]] = 3e4
    check(make_layer(3, momentum=1.0), shards, device, world.rank, arrange=arrange)


def test_a_variance_too_large_for_float32_is_never_taken_for_infinite_spread(world, device):
    x = torch.tensor([[-1e30, 1.0], [1e30, 2.0]], device=device)
    y = syncnorm.SyncBatchNorm(2).to(device)(x)
    assert (y[:, 0].isnan() | ((y[:, 0].abs() - 1).abs() < 1e-6)).all()
    assert y[:, 1].isfinite().all()


def test_an_overflow_on_one_rank_shows_on_all_and_spares_the_buffers(world, device):
    layer = syncnorm.SyncBatchNorm(3).to(device)
    x = torch.randn(2, 3, 4, 4, device=device).half()
    if world.rank == world.size - 1:
        x[1, 1, 2, 2] = torch.inf
    y = layer(x)
    assert not y[:, 1].isfinite().any()
    assert y[:, ::2].isfinite().all()
    assert (layer.running_mean[1], layer.running_var[1]) == (0, 1)
    assert_same_on_all_ranks(layer)


@pytest.mark.parametrize("training", [True, False])
def test_fused_and_masked_with_a_rank_that_is_all_padding(world, device, training):
    shards = draw(cycle([(3, 6, 21), (2, 6, 9), (0, 6, 4)], world.size), residual=True, masked=True)
    if world.size > 1:
        shards[1].mask[:] = False
    layer = make_layer(6, activation="leaky_relu", unbiased_running_var=False, momentum=None)
    check(layer.train(training), shards, device, world.rank)
    assert_same_on_all_ranks(layer)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("kind", ["node", "count", "communicator", "torch"])
def test_groups(world, kind):
    size = world.size if kind == "node" else 2 - world.size % 2
    first = world.rank // size * size
    group = {
        "node": lambda: "node",
        "count": lambda: size,
        "communicator": lambda: MPI.COMM_WORLD.Split(first),
        "torch": lambda: torch.distributed.new_subgroups(size)[0],
    }[kind]()
    shards = draw([(2 + rank, 4, 3) for rank in range(world.size)])[first : first + size]
    check(make_layer(4, process_group=group), shards, "cpu", world.rank - first)


def test_the_function(world, device):
    layer = make_layer(6, activation="relu")

    def run(x, residual, mask):
        tensors = layer.running_mean, layer.running_var, layer.weight, layer.bias
        return syncnorm.functional.batch_norm(
            x, *tensors, True, activation="relu", residual=residual, mask=mask
        )

    check(layer, draw([(2, 6, 5, 5)] * world.size, residual=True), device, world.rank, run=run)


@pytest.mark.mpi(min_size=2)
def test_a_step_is_one_exchange_per_direction_and_evaluation_is_none(world, device):
    def exchanges():
        return sum(channel.count for channel in syncnorm.comm.resolve(None).job.channels.values())

    layer, shards = make_layer(6, activation="relu"), draw([(2, 6, 5, 5)] * world.size)
    check(layer, shards, device, world.rank)
    before = exchanges()
    for training in True, False:
        check(layer.train(training), shards, device, world.rank)
    assert exchanges() - before == 2
