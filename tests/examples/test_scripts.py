import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from tests.cli.running import LAUNCH
from tests.support.jobs import ROOT, run

EXAMPLES = ROOT / "examples"
HERE = Path(__file__).parent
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


def run_in_turn(starter, folder, *commands):
    lines = [shlex.join(map(str, command)) for command in commands]
    job = run([*starter, HERE / "in_turn.py", *lines], cwd=folder, timeout=280)
    assert job.returncode == 0, job.stdout
    return job.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def output(folder):
    """Of one job on two ranks, which leaves its files in `folder`."""
    return run_in_turn(
        [*LAUNCH, "-n", 2],
        folder,
        [EXAMPLES / "minimal.py"],
        [EXAMPLES / "binary.py", "--steps", 80, "--save", "packed.pt"],
        [EXAMPLES / "why_sync.py", "--images", 1, "--steps", 20, "--points", 2, "--plot", "plot.png"],
        [HERE / "interrupted.py", *SHORT],
    )


def test_minimal_ranks_differ_in_loss_and_agree_in_statistics(output):
    losses, means = zip(*re.findall(r"of 2: loss (\S+), running mean (\S+)", output), strict=True)
    assert len(set(losses)) == 2 and len(set(means)) == 1, output


def test_the_binary_network_learns_and_packs(output, folder):
    trained, unpacked = re.findall(r"accuracy ([\d.]+), (\d+) bytes", output)
    assert float(unpacked[0]) == float(trained[0]) > 0.9
    assert 10 * int(unpacked[1]) < int(trained[1])
    assert "bits/1.0.0.weight" in torch.load(folder / "packed.pt", weights_only=True)


def test_why_sync_matches_one_big_batch(output, folder):
    by_method = dict(re.findall(r"2 x 1 images, (.*): ([\d.]+)%", output))
    assert by_method["synchronized"] == by_method["one big batch"] != by_method["local statistics"]
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")


def assert_one_process_resumes_the_same_run(folder):
    """It resumes, runs again when finished, and trains the same recipe without a break."""
    short = [EXAMPLES / "train.py", *SHORT]
    output = run_in_turn([sys.executable], folder, short, short, [*short, "--checkpoint", "unbroken.pt"])
    assert "at step 4\n" in output and output.count("already trained") == 1, output
    resumed, unbroken = (torch.load(folder / name) for name in ("runs/digits.pt", "unbroken.pt"))
    assert resumed["step"] == unbroken["step"] == 11
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=1e-3, atol=1e-4)


def test_two_ranks_stop_together_and_resume(output, folder):
    assert output.count("stopped at step 4;") == 2, output
    assert_one_process_resumes_the_same_run(folder)


@pytest.mark.slow
def test_three_ranks_with_uneven_shares_stop_together_and_resume(tmp_path):
    output = run_in_turn([*LAUNCH, "-n", 3], tmp_path, [HERE / "interrupted.py", *SHORT])
    assert output.count("stopped at step 4;") == 3, output
    assert_one_process_resumes_the_same_run(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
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


@pytest.mark.slow
def test_the_binary_comparison_trains_each_method():
    job = run([sys.executable, "examples/binary_accuracy.py", "--steps", 80, "--seeds", 0], timeout=280)
    means = dict(re.findall(r"(\w+) .* mean ([\d.]+)", job.stdout))
    assert list(means) == ["float", "binary", "staged"], job.stdout
    assert min(map(float, means.values())) > 90


@pytest.mark.slow
def test_lightning_starts_the_ranks_itself():
    job = run([sys.executable, "examples/lightning_digits.py", "--steps", 150], timeout=280)
    assert job.returncode == 0, job.stdout
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", job.stdout)[1]) > 85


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
