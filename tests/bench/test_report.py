"""The figures, from data made up so that each has one right value."""

import pytest

from syncnorm.bench import cases, report, sections, targets, timing
from syncnorm.bench.cases import FAIRSCALE, OURS, SUITES, TORCH, TUNED, Case, Scope, select
from syncnorm.bench.results import Data, Row, load_folder
from tests.support.jobs import ROOT


def data(suite, rows, **changes):
    hardware = {
        "cpu": "a CPU",
        "instructions": "AVX2",
        "cores": 2,
        "memory_bytes": 2**34,
        "cache_bytes": 2**25,
    }
    about = {
        "device": "cpu", "ranks": 2, "hosts": 1, "transport": "mpi", "oversubscribed": False,
        "hardware": hardware, "versions": {"torch": "2"}, "allocator": {}, "full": True,
        "command": "syncnorm bench", "date": "2000-01-01", "seconds": 1,
    }  # fmt: skip
    return Data(suite, about | changes, rows)


def row(case, seconds):
    return Row(
        case, {name: one if isinstance(one, dict) else {"seconds": one} for name, one in seconds.items()}, 1
    )


def line(text, start):
    (found,) = [line for line in text.splitlines() if line.startswith(f"| {start}")]
    return [cell.strip() for cell in found.split("|")[2:-1]]


def made_up_run(device):
    """Every case of every suite. syncnorm takes 1 ms, whatever else is ours 2 ms, and the rest 4 ms."""

    def result(name):
        seconds = 1e-3 if name == OURS else 2e-3 if name.startswith(OURS) else 4e-3
        return {
            "seconds": seconds,
            "peak_bytes": 1000,
            "cold": 3,
            "warm": 0.4,
            "exchanges": 40,
            "bytes": 8000,
        }

    return [
        data(
            suite,
            [
                row(case, {name: result(name) for name in case.contenders})
                for case in select(suite, Scope(device == "cuda", True, ranks), [], [])
            ],
            device=device,
            ranks=ranks,
        )
        for suite in SUITES
        for ranks in ((1, 2) if suite == "scaling" else (2,))
    ]


def test_the_published_page_is_made_from_the_published_data():
    page, results = ROOT / "docs/benchmarks.md", ROOT / "docs/results"
    if not page.exists() and not results.exists():
        pytest.skip("nothing is published")
    assert page.read_text(encoding="utf-8") == report.page(report.find_runs(results), page.parent)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_full_run_gives_every_target_a_figure(device):
    run = made_up_run(device)
    for target in targets.TARGETS[device]:
        figures = target.measure(run)
        assert figures and None not in figures.values(), target.title


def test_a_saved_run_makes_the_page_and_its_plots(tmp_path):
    plots = pytest.importorskip("syncnorm.bench.plots")
    folder, run = tmp_path / "cpu", made_up_run("cpu")
    folder.mkdir()
    for one in run:
        one.save(folder / f"{one.suite}-{one.about['ranks']}.json")
    data("layers", []).save(folder / "layers.filtered.json")
    assert load_folder(folder) == run
    plots.draw(folder, run)
    page = report.page(report.find_runs(tmp_path), tmp_path)
    assert page.count("\n### ") == len(SUITES) + 1
    assert all(f"](cpu/{name}.png)" in page for name in ("layers", "sizes", "scaling"))
    assert "Speed on a GPU has not been measured" in page


def test_a_target_must_hold_on_the_held_out_networks_too():
    rows = [
        row(Case("plain", (2, 8), network=TUNED), {OURS: 1, TORCH: 2, FAIRSCALE: 30}),
        row(Case("plain", (4, 8), network=TUNED), {OURS: 1, TORCH: 8, FAIRSCALE: {"problem": "wrong: by 1"}}),
        row(Case("plain", (2, 8), network="other"), {OURS: 2, TORCH: 1, FAIRSCALE: 24}),
    ]
    summary = targets.summary([data("layers", rows)])
    assert line(summary, "Synchronized")[::3] == ["2.00× all, 4.00× ResNet-50, 0.50× held out", "**missed**"]
    assert line(summary, "Worst")[0] == "0.50×"
    assert line(summary, "Against FairScale")[::3] == ["19.0× all, 30.0× ResNet-50, 12.0× held out", "met"]
    assert line(summary, "Evaluation")[-1] == "not measured"
    assert line(sections.tables([data("layers", rows)]), FAIRSCALE)[::2] == ["1", "wrong: by 1"]


def test_bandwidth_counts_eight_passes_beyond_the_cache_against_the_faster_copy():
    seconds = {OURS: 5, cases.COPIES[0]: 2, cases.COPIES[1]: 1}
    rows = [row(Case("plain", (2**24, 1)), seconds), row(Case("plain", (2, 1)), seconds | {OURS: 500})]
    assert line(targets.summary([data("sizes", rows)]), "Beyond")[::3] == ["80%", "met"]


def test_lower_is_better_for_waits_and_costs():
    summary = targets.summary(made_up_run("cpu"))
    assert line(summary, "First step: extra wait with a cold")[-1] == "goal met"
    slow = row(Case("binary", (1,), network="ResNet-18"), {OURS: 1.1, TORCH: 1})
    assert line(targets.summary([data("binary", [slow])]), "Binary")[::3] == ["1.10× ratio 1", "**missed**"]


def test_the_projection_starts_from_the_largest_job_that_is_not_oversubscribed():
    def job(ranks, exchanges, **about):
        alone = {"seconds": exchanges, "exchanges": 100, "bytes": 0}
        seconds = {OURS: 0.1, cases.SILENT: 0.088, cases.EXCHANGES[OURS]: alone}
        return data("scaling", [row(Case("weak", (2, 3)), seconds)], ranks=ranks, **about)

    text = sections.tables([job(2, 0.5), job(4, 0.002), job(8, 0.9, oversubscribed=True)])
    assert "8 (oversubscribed)" in text
    assert "not a measurement" in text
    assert (
        "| MPI | 100 of 20 µs | 100 Gb/s InfiniBand | 12 ms | 12% |" in text
    )  # 10 hops of 1 ms + 100 × 2 µs


def test_files_that_cannot_make_a_page_are_named(tmp_path):
    with pytest.raises(ValueError, match="no results"):
        report.find_runs(tmp_path)
    first = data("lrn", [])
    first.save(tmp_path / "lrn.json")
    data("step", [], hardware=first.about["hardware"] | {"cores": 64}).save(tmp_path / "step.json")
    with pytest.raises(ValueError, match="different hardware"):
        report.find_runs(tmp_path)
    (tmp_path / "step.json").write_text('{"format": 1, "sui')
    with pytest.raises(ValueError, match=r"step\.json is not a data file"):
        report.find_runs(tmp_path)


def test_ranks_that_are_slow_in_turn_show_only_when_taken_together():
    ranks = [[timing.Sample(seconds, 0) for seconds in rank] for rank in ([2, 2, 1, 1, 1], [1, 1, 2, 2, 1])]
    local = timing._summarize_ranks(ranks)
    assert (local["seconds"], local["together"]) == (1, 2)
    results = {OURS: {"seconds": 1.6, "together": 1.6}, TORCH: local}
    page = sections.tables([data("layers", [Row(Case("plain", (2, 4), network=TUNED), results, 1)])])
    assert "0.62×" in page
    assert "the worst plain case is 1.25×" in page
