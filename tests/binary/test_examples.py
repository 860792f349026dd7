import re
import sys

import pytest
import torch

from tests.support.jobs import run, run_job


def test_the_example_trains_on_two_ranks(tmp_path):
    job = run_job(2, "examples/binary.py", "--steps", 80, "--save", tmp_path / "packed.pt", timeout=280)
    assert job.returncode == 0, job.stdout
    trained, unpacked = re.findall(r"accuracy ([\d.]+), (\d+) bytes", job.stdout)
    assert float(unpacked[0]) == float(trained[0]) > 0.9
    assert 10 * int(unpacked[1]) < int(trained[1])
    assert "bits/1.0.0.weight" in torch.load(tmp_path / "packed.pt", weights_only=True)


@pytest.mark.slow
def test_the_comparison_trains_each_method():
    job = run([sys.executable, "examples/binary_accuracy.py", "--steps", 80, "--seeds", 0], timeout=280)
    means = dict(re.findall(r"(\w+) .* mean ([\d.]+)", job.stdout))
    assert list(means) == ["float", "binary", "staged"], job.stdout
    assert min(map(float, means.values())) > 90
