import re

import pytest

from tests.support.jobs import ROOT, run_job


@pytest.mark.slow
def test_the_graphs_example_learns_on_cpus_with_the_same_statistics_on_each_rank():
    environment = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    job = run_job(2, ROOT / "examples/graphs.py", env=environment)
    results = re.findall(r"of 2: loss ([\d.]+), running mean (-?\d\.\d{8})", job.stdout)
    assert job.returncode == 0 and len(results) == 2, job.stdout
    assert all(float(loss) < 0.3 for loss, _ in results) and results[0][1] == results[1][1]
