"""Run on two ranks by test_command.py."""

import functools
import time

import pytest
import torch

import syncnorm
from syncnorm.bench import cases, layers, memory, models, rank, steps
from syncnorm.bench.cases import FUNCTION, OURS, TORCH, Case
from syncnorm.bench.request import Request
from syncnorm.bench.results import OUT_OF_TIME, Row
from syncnorm.bench.team import Team
from syncnorm.bench.timing import Contender, race


@pytest.fixture(scope="module")
def team():
    return Team("cpu")


@pytest.fixture(autouse=True)
def _other_data_on_each_rank(team):
    torch.manual_seed(team.rank)


def error_of(contender):
    with contender.context():
        return contender.error(contender.run())


def test_contenders_take_turns_and_the_slowest_rank_counts(team):
    order = []

    def run(name):
        order.append(name)
        time.sleep(0.02 * team.rank)

    results = race(team, {name: lambda name=name: Contender(lambda: run(name)) for name in "ab"}, 0, False)
    assert results["a"]["seconds"] >= 0.02
    assert [sorted(order[start : start + 2]) for start in range(0, 8, 2)] == [["a", "b"]] * 4
    assert team.gather(order) == [order] * team.size


def test_a_failure_on_one_rank_is_recorded_on_all_and_not_timed(team):
    builders = {
        "raises": lambda: Contender(lambda: 1 / (1 - team.rank)),
        "nan": lambda: Contender(list, lambda _: float("nan") if team.rank else 0.0, 1.0),
        "allocates": lambda: Contender(lambda: torch.ones(1000) + 1.0, lambda _: 0.5, 1.0),
    }
    results = race(team, builders, 0, True)
    assert results["raises"] == {"problem": "cannot run: ZeroDivisionError: division by zero"}
    assert results["nan"] == {"problem": "wrong: error inf, over 1e+00"}
    assert 8000 <= results["allocates"]["peak_bytes"] < 8100


@pytest.mark.parametrize("feature", cases.PASSES)
def test_each_feature_passes_its_check(team, feature):
    dtype = "int8" if feature == "int8" else "float32"
    case = Case(feature, (3, 12, 5, 6), dtype, beta=0.75)
    for name in OURS, FUNCTION, TORCH:
        assert error_of(layers.contender(team, case, name)) < 1e-5, name


def test_the_check_catches_unshared_statistics_and_each_wrong_output(team):
    contender = layers.contender(team, Case("plain", (3, 12, 5, 6)), OURS)
    with syncnorm.local():
        assert contender.error(contender.run()) > 0.1
    for index in range(4):
        outputs = list(contender.run())
        outputs[index] = outputs[index] * 1.01
        assert contender.error(outputs) > contender.tolerance


def test_a_step_is_checked_and_has_two_exchanges_for_each_layer(team, monkeypatch):
    monkeypatch.setitem(models._RESNETS, "tiny", ((1,), (1, 3, 1), 4))
    case = Case("weak", (2, 3, 16, 16), network="tiny")
    contender = steps.contender(team, case, OURS)
    assert error_of(contender) < 1e-4
    assert steps.contender(team, case, cases.EXCHANGES[OURS]).facts["exchanges"] == 2 * 5
    with syncnorm.local():
        assert contender.error(None) > contender.tolerance


@pytest.mark.parametrize("name", [*cases.RATIOS, TORCH])
def test_binary_layers_pass_their_check(team, name):
    assert error_of(steps.contender(team, Case("binary", (2, 8, 4, 4)), name)) < 1e-5


def test_the_networks_have_the_published_number_of_parameters():
    with torch.device("meta"):
        networks = map(functools.partial(models.build, channels=3), ("ResNet-18", "ResNet-50"))
        assert [sum(map(torch.numel, one.parameters())) for one in networks] == [11_689_512, 25_557_032]


def test_a_case_past_the_time_limit_is_recorded_and_is_no_failure(team):
    case = Case("plain", (2, 4))
    request = Request(["layers"], "cpu", False, "", [], [], deadline=0, command="")
    row = Row(case, rank._measure(team, request, "layers", case), 1)
    assert row.problems() == {OURS: OUT_OF_TIME, TORCH: OUT_OF_TIME}
    assert not row.ours_failed()
    assert Row(case, {OURS: {"problem": "wrong: by 1"}}, 1).ours_failed()


def test_the_control_waits_twice_in_each_layer_and_keeps_local_statistics(team, monkeypatch):
    monkeypatch.setitem(models._RESNETS, "tiny", ((1,), (1, 3, 1), 4))
    case = Case("step", (2, 3, 16, 16), network="tiny")
    contender = steps.contender(team, case, cases.TORCH_WAITING)
    assert error_of(contender) < contender.tolerance
    channels = syncnorm.comm.connect(team.transport).job.channels.values()
    before = sum(channel.count for channel in channels)
    contender.run()
    assert sum(channel.count for channel in channels) - before == 2 * 5


def test_memory_is_counted_for_each_contender(team, monkeypatch):
    monkeypatch.setitem(models._RESNETS, cases.TUNED, ((1, 1), (1, 3, 1), 4))
    case, held = Case("memory", (2, 3, 64, 64), network=cases.TUNED), []
    for name in cases.CHECKPOINTED, cases.LOW_MEMORY, TORCH:
        contender = memory.contender(team, case, name)
        assert error_of(contender) < 1e-4
        held.append(contender.facts["held_bytes"])
    assert case.bytes < held[0] < held[1] < 0.9 * held[2]
