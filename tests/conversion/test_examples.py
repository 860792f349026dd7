import re
import sys

import pytest

from tests.support.jobs import run, run_job


def test_why_sync(tmp_path):
    picture = tmp_path / "plot.png"
    options = "--images", 1, "--steps", 20, "--points", 2, "--plot", picture
    job = run_job(2, "examples/why_sync.py", *options, timeout=280)
    assert job.returncode == 0, job.stdout
    accuracy = dict(re.findall(r"2 x 1 images, (.*): ([\d.]+)%", job.stdout))
    assert accuracy["synchronized"] == accuracy["one big batch"] != accuracy["local statistics"]
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_lightning_starts_the_ranks_itself():
    job = run([sys.executable, "examples/lightning_digits.py", "--steps", 150], timeout=280)
    assert job.returncode == 0, job.stdout
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", job.stdout)[1]) > 85
