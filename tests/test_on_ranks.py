"""Runs tests/ranks on real MPI ranks."""

import pytest

from tests.support.jobs import run_job


@pytest.mark.timeout(900)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_on_ranks(ranks, pytestconfig):
    backends = pytestconfig.getoption("--backends")
    options = ["--with-mpi", "-q", "-x", "-p", "no:cacheprovider", "-p", "no:xdist", f"--backends={backends}"]
    job = run_job(ranks, "-m", "pytest", "tests/ranks", *options, timeout=840)
    assert job.returncode == 0, job.stdout
    assert job.stdout.count(" passed") == ranks, job.stdout
