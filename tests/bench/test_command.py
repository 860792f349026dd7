import sys

import pytest
from typer.testing import CliRunner

from syncnorm.bench import report
from syncnorm.bench.request import SUITES
from syncnorm.cli import machine
from syncnorm.cli.app import app
from tests.support.jobs import run, run_job


def invoke(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments], env={"COLUMNS": "300"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["layer"], "no suite 'layer'"),
        (["graphs"], "no case matches"),
        (["--only", "no such case"], "no case matches"),
        (["--only", "("], "unterminated"),
        (["--without", "nobody"], "'nobody' is not among"),
        (["--scaling-ranks", "0,2"], "expected counts"),
        (["--shape", "64"], "expected sizes"),
        (["--shape", "2x-3"], "expected sizes"),
        (["--device", "cuda"], "no GPU"),
        (["--out", __file__], "cannot write"),
    ],
)
def test_a_bad_request_starts_and_writes_nothing(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "count_gpus", lambda: 0)
    result = invoke(*arguments)
    assert result.exit_code == 2
    assert cause in result.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("device", "lacking"), [("cpu", {"graphs"}), ("cuda", set())])
def test_each_suite_has_cases(device, lacking, monkeypatch):
    monkeypatch.setattr(machine, "count_gpus", lambda: 1)
    lines = invoke("--full", "--list", "--device", device).output.splitlines()
    assert {line.split(":")[0] for line in lines} == set(SUITES) - lacking


def test_scaling_goes_up_to_every_gpu(monkeypatch):
    monkeypatch.setattr(machine, "count_gpus", lambda: 8)
    lines = invoke("scaling", "--list", "--only", "strong").output.splitlines()
    assert [line.split()[3] for line in lines] == [f"{batch}x3x224x224" for batch in (64, 32, 16, 8)]


def test_given_shapes_replace_the_usual_and_have_no_1d_channels_last():
    shapes = "--shape", "(4, 8, 5)", "--shape", "4×8×5×5"
    result = invoke("--list", "--device", "cpu", *shapes, "--only", "plain.*float32")
    assert result.output.splitlines() == [
        "layers: given plain 4x8x5 float32 contiguous",
        "layers: given plain 4x8x5x5 float32 contiguous",
        "layers: given plain 4x8x5x5 float32 channels-last",
    ]


def test_alone_it_starts_ranks_and_a_filtered_run_spares_the_whole_suite(tmp_path):
    (tmp_path / "layers.json").write_text("earlier results")
    arguments = (
        "--device",
        "cpu",
        "--shape",
        "3x8x5x6",
        "--only",
        "plain.*float32 cont",
        "--without",
        "FairScale",
    )
    job = run([sys.executable, "-m", "syncnorm", "bench", *arguments, "--out", tmp_path], timeout=280)
    assert job.returncode == 0, job.stdout
    assert "speedup over torch" in job.stdout
    assert (tmp_path / "layers.json").read_text() == "earlier results"
    (row,) = report.load(tmp_path / "layers.filtered.json")
    assert (row["ranks"], row["transport"], list(row["results"])) == (2, "mpi", ["syncnorm", "torch"])
    assert all(result["error"] < 1e-5 and result["samples"] >= 5 for result in row["results"].values())


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_suite_runs_under_a_launcher(tmp_path):
    job = run_job(2, "-m", "syncnorm", "bench", *SUITES, "--device", "cpu", "--out", tmp_path, timeout=3500)
    assert job.returncode == 0, job.stdout
    assert (tmp_path / "report.md").read_text().count("| syncnorm") >= len(SUITES)
