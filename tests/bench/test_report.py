import shutil

import pytest

from syncnorm.bench import report
from tests.support.jobs import ROOT

ABOUT = {
    "commit": "abc1234",
    "cuda_path": None,
    "date": "2027-01-01",
    "hardware": "A card",
    "ranks": 1,
    "transport": "mpi",
    "versions": {"torch": "2"},
}


def row(kind, results, shape="2x4"):
    results = {name: {"seconds": each} if isinstance(each, float) else each for name, each in results.items()}
    return dict(network="N", kind=kind, shape=shape, dtype="float32", layout="contiguous", results=results)


def test_several_inputs_give_geometric_means_and_the_least_speedup():
    rows = [
        row("plain", {"syncnorm": 0.001, "torch": 0.008}),
        row("plain", {"syncnorm": 0.004, "torch": 0.008, "FairScale": {"problem": "it `broke`"}}),
    ]
    text = report.table("layers", rows)
    assert "| plain (2 inputs) | syncnorm | 2 ms | 4.00× (2.00×) |" in text
    assert text.endswith("FairScale, in 1 of 2 cases: `it  broke `")


@pytest.mark.parametrize(("kind", "share"), [("plain", "80%"), ("lrn", "50%"), ("eval", "20%")])
def test_the_share_of_copy_counts_passes(kind, share):
    assert report.table("bandwidth", [row(kind, {"syncnorm": 5.0, "copy": 1.0})]).endswith(f"| {share} |")


def test_memory_is_given_as_a_share_of_torchs():
    ours, theirs = ({"held": held, "peak": 8e6, "seconds": 1.0} for held in (2e6, 4e6))
    text = report.table("memory", [row("memory", {"syncnorm": ours, "torch": theirs})])
    assert text.endswith("| 2.0 MB | 0.500 | 8.0 MB | 1.000 | 1 s | 1.00× |")


def test_scaling_runs_add_up_to_one_table_and_plot(tmp_path):
    for ranks in 1, 2, 16:
        rows = [row(kind, {"syncnorm": 0.5, "torch": {"problem": "none"}}) for kind in ("weak", "strong")]
        report.save(tmp_path / f"scaling-{ranks}.json", ABOUT | {"ranks": ranks}, rows)
    report.write_page(tmp_path, page := tmp_path / "page.md")
    lines = [line.split(" | ") for line in page.read_text("utf-8").splitlines() if " weak " in line]
    assert [line[2] for line in lines] == ["4.0", "8.0", "64.0"]
    assert "(scaling.png)" in page.read_text("utf-8")
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("changed", "stale"), [("kernels/cuda/a.cu", True), ("kernels/cpu/a.py", False)])
def test_the_page_says_when_the_cuda_path_has_changed(changed, stale, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "PACKAGE", tmp_path)
    about = ABOUT | {"cuda_path": report.cuda_path_digest()}
    report.save(tmp_path / "step.json", about, [row("eager", {"syncnorm": 1.0})])
    (tmp_path / changed).parent.mkdir(parents=True)
    (tmp_path / changed).write_text("new")
    report.write_page(tmp_path, page := tmp_path / "page.md")
    assert ("has changed since" in page.read_text("utf-8")) == stale


@pytest.mark.parametrize("content", ['{"format": 1}', "[]", '{"form'])
def test_a_file_that_cannot_be_read_is_named_and_no_page_is_written(content, tmp_path):
    (tmp_path / "step.json").write_text(content)
    with pytest.raises(ValueError, match=r"step\.json is not a data file"):
        report.write_page(tmp_path, tmp_path / "page.md")
    assert not (tmp_path / "page.md").exists()


def test_the_manual_shows_the_recorded_results(tmp_path):
    """After new results, or the first change to the CUDA path since them, run `make bench-page`."""
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    report.write_page(docs / "results", docs / "benchmarks.md")
    assert (docs / "benchmarks.md").read_bytes() == (ROOT / "docs" / "benchmarks.md").read_bytes()
