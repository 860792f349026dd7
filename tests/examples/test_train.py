import re
import sys
from pathlib import Path

import pytest
import torch

from tests.cli.running import LAUNCH
from tests.support.jobs import ROOT, run

EXAMPLES = ROOT / "examples"
SHORT = ["--epochs", "1", "--batch-size", "128"]
FASHION = Path("/usr/share/datasets/fashion-mnist")


def accuracy(job):
    assert job.returncode == 0, job.stdout
    return float(re.search(r"held-out accuracy ([\d.]+)%", job.stdout)[1])


@pytest.fixture
def train(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import train

    return train


def test_minimal_ranks_differ_in_loss_and_agree_in_statistics():
    job = run([*LAUNCH, "-n", 2, EXAMPLES / "minimal.py"], timeout=280)
    losses, means = zip(*re.findall(r"of 2: loss (\S+), running mean (\S+)", job.stdout), strict=True)
    assert job.returncode == 0 and len(set(losses)) == 2 and len(set(means)) == 1, job.stdout


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_two_ranks_learn_the_digits(tmp_path, seed):
    job = run([*LAUNCH, "-n", 2, EXAMPLES / "train.py", "--seed", seed], cwd=tmp_path, timeout=280)
    assert accuracy(job) >= 97
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["digits.pt"]


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.timeout(1200)
def test_two_ranks_learn_fashion_mnist(tmp_path):
    command = [*LAUNCH, "-n", 2, EXAMPLES / "train.py", "--data", FASHION, "--epochs", 1]
    assert accuracy(run(command, cwd=tmp_path, timeout=1100)) >= 80


def test_three_ranks_stop_together_and_one_process_resumes_the_same_run(tmp_path):
    env = {"PYTHONPATH": str(EXAMPLES)}
    command = [*LAUNCH, "-n", 3, Path(__file__).with_name("interrupted.py"), *SHORT]
    job = run(command, cwd=tmp_path, env=env, timeout=280)
    assert job.returncode == 0 and job.stdout.count("stopped at step 4;") == 3, job.stdout

    # One process: resume, run again when finished, and train the same recipe without a break.
    runs = [SHORT, SHORT, [*SHORT, "--checkpoint", "unbroken.pt"]]
    script = f"import sys, train\nfor sys.argv[1:] in {runs}: train.main()"
    job = run([sys.executable, "-c", script], cwd=tmp_path, env=env, timeout=280)
    assert "at step 4\n" in job.stdout and job.stdout.count("already trained") == 1, job.stdout
    resumed, unbroken = (torch.load(tmp_path / name) for name in ("runs/digits.pt", "unbroken.pt"))
    assert resumed["step"] == unbroken["step"] == 11
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=1e-3, atol=1e-4)


def test_a_failed_save_keeps_the_old_checkpoint(train, tmp_path):
    path = tmp_path / "model.pt"
    train.save_atomically({"step": 1}, path)
    with pytest.raises(TypeError, match="pickle"):
        train.save_atomically({"step": 2, "unsaveable": (step for step in [])}, path)
    assert list(tmp_path.iterdir()) == [path] and torch.load(path) == {"step": 1}


def test_another_runs_checkpoint_or_a_damaged_one_is_refused(train, tmp_path):
    path = tmp_path / "model.pt"
    train.save_atomically({"recipe": {"seed": 1}}, path)
    with pytest.raises(ValueError, match=r"was trained with .* --fresh"):
        train.read_checkpoint(path, {"seed": 2})
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="is not a checkpoint"):
        train.read_checkpoint(path, {"seed": 1})
