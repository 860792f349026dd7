"""`launch --patch`, `run` and `--profile`, around scripts that know nothing of syncnorm."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.jobs import MPIEXEC, run

SCRIPT = Path(__file__).parent / "scripts" / "train_torch.py"
SYNCNORM = [sys.executable, "-m", "syncnorm"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.parametrize(
    ("start", "transport"),
    [
        pytest.param([*SYNCNORM, "launch", "-n", 2, "--patch"], "mpi", id="launch"),
        pytest.param([*MPIEXEC, "-n", 2, *SYNCNORM, "run"], "mpi", id="mpiexec", marks=pytest.mark.slow),
        pytest.param([*TORCHRUN, "-m", "syncnorm", "run"], "torch", id="torchrun", marks=pytest.mark.slow),
    ],
)
def test_a_torchrun_script_is_synchronized_and_profiled(start, transport, tmp_path):
    job = run([*start, "--fuse", "--profile-json", "profile.json", SCRIPT, "--fuse"], cwd=tmp_path)
    assert job.returncode == 0, job.stdout
    assert job.stdout.count("whole batch in 2 layers") == 2
    assert (
        job.stdout.count(f"2 batch norm layers synchronized (1 fused) over 2 ranks, transport {transport}")
        == 1
    )
    assert job.stdout.count("all 2 layers") == 1 and "nothing was synchronized" not in job.stdout
    report = json.loads((tmp_path / "profile.json").read_text())
    layers = report["layers"]
    assert report["slowest_rank"] == 1
    assert [(layer["name"], layer["calls"]) for layer in layers] == [("1", 3), ("3", 3)]
    assert layers[0]["mean_gap"] > 0.1


@pytest.mark.slow
def test_a_job_that_synchronizes_nothing_says_so(tmp_path):
    (tmp_path / "train.py").write_text("import torch\ntorch.nn.BatchNorm1d(2)(torch.randn(3, 2))")
    job = run([*SYNCNORM, "launch", "-n", 2, "--patch", "--profile", "train.py"], cwd=tmp_path)
    assert job.returncode == 0, job.stdout
    assert job.stdout.count("nothing was synchronized: no model with a batch norm was given to DDP") == 1
    assert job.stdout.count("No synchronized layer ran") == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["launch", "-n", 2, "--fuse"], "--fuse needs --patch"),
        (["run", "--profile-json", "missing/profile.json"], "there is no folder 'missing'"),
    ],
)
def test_bad_options_are_refused_before_the_script_starts(command, message, tmp_path):
    job = run([*SYNCNORM, *command, SCRIPT], cwd=tmp_path)
    assert job.returncode == 2 and message in job.stdout
