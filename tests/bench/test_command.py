import json
import sys

import pytest
from typer.testing import CliRunner

from syncnorm.bench.cases import SUITES
from syncnorm.cli import machine
from syncnorm.cli.app import app
from tests.support.jobs import run, run_job


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["layer"], "no suite 'layer'"),
        (["--only", "no such case"], "no case matches"),
        (["--only", "("], "unterminated"),
        (["--without", "nobody"], "'nobody' is not among"),
        (["--scaling-ranks", "0,2"], "expected counts"),
        (["--device", "cuda"], "no GPU"),
        (["--out", __file__], "cannot write"),
    ],
)
def test_a_bad_request_starts_and_writes_nothing(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "count_gpus", lambda: 0)
    result = CliRunner().invoke(app, ["bench", *arguments], env={"COLUMNS": "300"})
    assert result.exit_code == 2
    assert cause in result.output
    assert not list(tmp_path.iterdir())


def test_alone_it_starts_ranks_and_a_filtered_run_spares_the_whole_suite(tmp_path):
    (tmp_path / "layers.json").write_text("earlier results")
    arguments = "layers", "--device", "cpu", "--only", "plain 2x512x7x7 float32", "--without", "FairScale"
    job = run([sys.executable, "-m", "syncnorm", "bench", *arguments, "--out", tmp_path], timeout=280)
    assert job.returncode == 0, job.stdout
    assert "geometric mean" in job.stdout
    assert (tmp_path / "layers.json").read_text() == "earlier results"
    saved = json.loads((tmp_path / "layers.filtered.json").read_text())
    assert (saved["about"]["ranks"], saved["about"]["transport"]) == (2, "mpi")
    assert saved["about"]["allocator"]["M_MMAP_MAX"] == 0
    (results,) = [row["results"] for row in saved["rows"]]
    assert list(results) == ["syncnorm", "torch"]
    assert all(result["error"] < 1e-5 and result["samples"] >= 3 for result in results.values())


def test_the_harness_on_two_ranks():
    job = run_job(2, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "tests/bench/on_ranks.py", timeout=280)
    assert job.returncode == 0, job.stdout


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_suite_runs_under_a_launcher(tmp_path):
    job = run_job(2, "-m", "syncnorm", "bench", *SUITES, "--out", tmp_path, timeout=3500)
    assert job.returncode == 0, job.stdout
    assert "not measured" not in (tmp_path / "report.md").read_text()
