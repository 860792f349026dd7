"""`profile()` and the spans in `torch.profiler`."""

import copy
import json
import time

import pytest
import torch
from torch import nn

import syncnorm
from tests.support.reference import assert_matches

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def _several_ranks(world):
    if world.size not in (2, 3):
        pytest.skip("two and three ranks show all there is to see")


def make_model(device="cpu"):
    layers = {"first": nn.BatchNorm1d(4), "second": nn.BatchNorm1d(4), "bypassed": nn.BatchNorm1d(4)}
    return syncnorm.convert(nn.ModuleDict(layers)).to(device)


def train(model, x, steps=3, before_each=lambda: None):
    for _ in range(steps):
        before_each()
        model["second"](model["first"](x).sin()).sin().sum().backward()


def rows_of(report):
    return {row.name: row for row in report.rows}


@pytest.mark.parametrize("slow", [0, 1])
def test_it_names_the_rank_that_the_others_wait_for(world, slow):
    model = make_model()
    with syncnorm.profile() as report:
        train(model, torch.randn(8, 4), 5, lambda: time.sleep(0.1 * (world.rank == slow)))
    assert report.slowest_rank == json.loads(report.json())["slowest_rank"] == slow
    assert f"wait for rank {slow}" in str(report)
    assert (report.waiting_share > 0.5) == (world.rank != slow)


def test_ddps_broadcast_of_buffers_does_not_hide_the_late_rank(world):
    model = nn.parallel.DistributedDataParallel(syncnorm.convert(nn.Sequential(nn.BatchNorm1d(4))))
    with syncnorm.profile() as report:
        for _ in range(5):
            time.sleep(0.1 * (world.rank == 1))
            model(torch.randn(8, 4)).sum().backward()
    assert report.slowest_rank == 1
    assert model.broadcast_buffers


@pytest.mark.parametrize("shape", [(64, 4, 50), (1, 4)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_the_gap_between_a_ranks_statistics_and_everyones(world, device, shape, masked):
    model = make_model(device).double()
    batches = [torch.randn(shape).double() * (1 + rank) + 3 * rank for rank in range(world.size)]
    mask = (torch.arange(shape[0]) % 2 == 0).view(-1, *[1] * (len(shape) - 2)).expand(shape[:1] + shape[2:])
    with syncnorm.profile() as report:
        model["first"](batches[world.rank].to(device), mask=mask.to(device) if masked else None)
    kept = [batch.movedim(1, -1)[mask if masked else mask | True] for batch in batches]
    (variance, mean), (own_variance, own_mean) = (
        torch.var_mean(rows, 0, correction=0) for rows in (torch.cat(kept), kept[world.rank])
    )
    gaps = torch.stack(
        [(own_mean - mean) / (variance + 1e-5).sqrt(), (own_variance - variance) / (variance + 1e-5)]
    )
    actual = torch.tensor(rows_of(report)["first"][4:], dtype=torch.float64)
    assert_matches(actual, gaps.square().mean(1).sqrt(), tolerance=1e-10)


def test_identical_batches_show_no_gap_and_a_bypassed_layer_shows(world, device):
    model = make_model(device)
    _average = copy.deepcopy(model)
    with syncnorm.profile() as report:
        train(model, torch.randn(8, 4).to(device))
        del model, _average
    rows = rows_of(report)
    assert [rows[name].calls for name in ("first", "second", "bypassed")] == [3, 3, 0]
    assert [row.name for row in report.rows].count("first") == 1
    assert max(rows["second"][4:]) < 1e-6
    assert min(rows["second"][2:4]) > 0
    assert "frozen, unused or bypassed" in str(report)


@pytest.mark.parametrize("compiled", [False, True])
def test_it_changes_no_result(world, compiled):
    torch.compiler.reset()
    model, x = make_model(), torch.randn(8, 4) + world.rank
    twin = copy.deepcopy(model)
    for each in (model, twin) if compiled else ():
        each["first"].compile(fullgraph=True, backend="aot_eager")
    with syncnorm.profile() as report:
        train(model, x)
    train(twin, x)
    results = ([each.state_dict(), each["first"].weight.grad] for each in (model, twin))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert rows_of(report)["first"].calls == 3


def test_a_block_that_raises_exchanges_nothing_more(world):
    model = make_model()
    if world.rank == 0:
        with pytest.raises(KeyError), syncnorm.profile() as report, syncnorm.local():
            train(model, torch.randn(8, 4))
            raise KeyError
        assert rows_of(report)["first"].calls == 3
    train(model, torch.randn(8, 4))


def test_layers_are_spans_in_torchs_profiler(world):
    model = make_model()
    train(model, torch.randn(8, 4), 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(model, torch.randn(8, 4), 1)
    spans = [event.name for event in profile.events() if event.name.startswith("syncnorm")]
    layers = [f"syncnorm {name}" for name in ("first", "second", "second backward", "first backward")]
    assert spans == [span for layer in layers for span in (layer, "syncnorm allreduce")]
