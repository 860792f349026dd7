"""The measuring, in one process that stands in for a job. test_command.py runs real ranks."""

import dataclasses
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from syncnorm.bench import layers, rank, report, steps, timing
from syncnorm.bench.request import Case, Request
from syncnorm.bench.timing import Contender, Team, race

REQUEST = Request([], "cpu", False, "", [], [], [], math.inf, "")


class Alone(Team):
    def __init__(self, device="cpu", other_rank=None):
        self.rank, self.size, self.device, self._other_rank = 0, 1, torch.device(device), other_rank

    def gather(self, value):
        return [value, self._other_rank(value)] if self._other_rank else [value]

    def context(self, name):
        return nullcontext()


def test_contenders_take_turns_and_the_slowest_ranks_median_counts(monkeypatch):
    calls, costs = [], {"a": iter([9, 9, 9, 9, 1, 2, 3, 4, 50]), "b": iter([7] * 9)}
    monkeypatch.setattr(timing, "now", lambda _: sum(cost for _, cost in calls))
    team = Alone(other_rank=lambda value: 2 * value if isinstance(value, int) else value)
    results = race(team, "ab", lambda name: Contender(lambda: calls.append((name, next(costs[name])))), 1)
    assert (results["a"]["seconds"], results["b"]["seconds"]) == (6, 14)
    order = "".join(name for name, _ in calls[8:])
    assert {order[start : start + 2] for start in range(0, 10, 2)} == {"ab", "ba"}


def test_a_contender_that_fails_is_named_and_the_rest_are_timed():
    results = race(Alone(), [0, 1], lambda name: Contender(lambda: 1 / name), 1e-9)
    assert results[0] == {"problem": "ZeroDivisionError: division by zero"}
    assert results[1]["samples"] == 5


@pytest.mark.parametrize("kind", ["plain", "residual", "masked", "eval", "lrn"])
def test_layers_pass_their_check(device, kind):
    for name in "syncnorm", "torch":
        assert layers.contender(Alone(device), Case("", kind, "3x8x5x6"), name).figures()["error"] < 1e-5


def test_statistics_that_are_not_shared_are_a_problem():
    team = Alone(other_rank=lambda value: value + 0.5 if torch.is_tensor(value) else value)
    results = rank.measure(team, REQUEST, "layers", Case("", "plain", "3x8x5x6"), ["syncnorm", "torch"])
    assert "mean error" in results["syncnorm"]["problem"]
    assert "problem" not in results["torch"]


def test_a_case_past_the_time_limit_is_not_run():
    late = dataclasses.replace(REQUEST, deadline=0)
    results = rank.measure(Alone(), late, "layers", Case("", "plain", "2x4"), ["syncnorm"])
    assert results == {"syncnorm": {"problem": report.OUT_OF_TIME}}


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_the_native_lrn_passes_its_check(layout):
    name, device = ("cuDNN", "cuda") if torch.cuda.is_available() else ("oneDNN", "cpu")
    try:
        contender = layers.contender(Alone(device), Case("", "lrn", "2x16x5x6", layout=layout), name)
    except OSError as error:
        pytest.skip(str(error))
    assert contender.figures()["error"] < 1e-5


def test_memory_counts_the_tensors_that_backward_needs(monkeypatch):
    def block():
        return nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))

    monkeypatch.setattr(steps, "build", lambda _: nn.Sequential(*(block() for _ in range(5))))
    tensor = 2 * 8 * 64 * 64 * 4
    for name, tensors in {"torch": 10, "syncnorm, low_memory()": 5, "checkpointing": 5}.items():
        contender = steps.contender(Alone(), Case("", "memory", "2x8x64x64"), name)
        contender.run()
        figures = contender.figures()
        assert round(figures["held"] / tensor) == tensors, name
        assert figures["peak"] >= figures["held"] + tensor
