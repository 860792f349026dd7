"""The profile's table and verdict, and its clock on a GPU."""

from types import SimpleNamespace

import pytest
import torch

from syncnorm.batchnorm import profiling
from syncnorm.batchnorm.report import Report, Row


@pytest.mark.parametrize(
    ("waits", "slowest"),
    [([3, 0.1, 3.2], 1), ([1, 1.1, 0.9], None), ([0.01, 0.1], None), ([0, 0, 0, 4], None), ([2], None)],
)
def test_a_rank_is_named_only_if_it_stands_out(waits, slowest):
    assert Report([], 10.0, dict(enumerate(waits))).slowest_rank == slowest


def test_the_table_is_short_and_has_the_layers_that_matter():
    rows = [Row(f"bn{index}", 2, 0.001, 0.001 * index, 1 - index / 50, None) for index in range(50)]
    lines = str(Report([*rows, Row("idle", 0, 0, 0, None, None)], 4.9)).splitlines()
    assert [line.split()[0] for line in lines[1:9]] == [
        f"bn{index}" for index in (0, 1, 2, 3, 46, 47, 48, 49)
    ]
    assert lines[9].split() == ["all", "50", "layers", "100", "50.0", "1225.0", "0.510", "-"]
    assert lines[10:] == [
        "Waiting for other ranks took 25.0% of 4.9 s.",
        "Never called in training mode, so frozen, unused or bypassed: idle.",
    ]


def test_a_gpus_events_are_not_waited_for_until_the_end(monkeypatch):
    gpu = SimpleNamespace(recorded=0, finished=0)

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self, stream):
            self.time = gpu.recorded = gpu.recorded + 1

        def query(self):
            return self.time <= gpu.finished

        def synchronize(self):
            gpu.finished = max(gpu.finished, self.time)

        def elapsed_time(self, end):
            assert end.query()
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    stopwatch = profiling._Stopwatch()
    for gpu.finished in 0, 0, 3:
        before = gpu.finished
        assert stopwatch.time(torch.device("cuda"), abs, -1) == 1
        assert gpu.finished == before
    assert stopwatch.is_running()
    assert stopwatch.total() == pytest.approx(0.003)
