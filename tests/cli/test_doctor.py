import os
import sys

import pytest
import torch

import syncnorm
from syncnorm.cli import examination
from syncnorm.cli.diagnosis import Record, Trial, show
from syncnorm.comm import World
from tests.support.jobs import run, run_job

DOCTOR = [sys.executable, "-m", "syncnorm", "doctor"]


def trials(**changes):
    return {"mpi": Trial(1e-7, [0.5], 1e-5)._replace(**changes)}


def record(rank, **changes):
    healthy = Record(
        rank=rank,
        host="node",
        device=f"cuda:{rank}",
        gpu_id=f"gpu-{rank}",
        driver_gpus=2,
        cores=list(range(16)),
        host_cores=16,
        threads=8,
        software="syncnorm 1",
        kernel_failure=None,
        trials=trials(),
    )
    return healthy._replace(**changes)


def test_alone_it_starts_ranks_and_proves_that_they_synchronize():
    job = run(DOCTOR, timeout=240)
    assert job.returncode == 0, job.stdout
    for fact in ("MPI_THREAD_", "ranks with different data", "us for 1025 doubles", "no problems found"):
        assert fact in job.stdout, job.stdout


@pytest.mark.slow
def test_where_the_job_has_nccl_it_tries_both_transports_and_names_the_faster():
    """Gloo stands in for NCCL."""
    script = (
        "import torch, syncnorm.cli as c; torch.distributed.get_backend_config = lambda: 'nccl'; c.main()"
    )
    job = run_job(2, "-c", script, "doctor")
    assert job.returncode == 0 and "exchange over torch" in job.stdout, job.stdout
    assert "exchange over mpi" in job.stdout and "faster here: --transport" in job.stdout


def test_without_mpi_it_says_how_to_get_one():
    job = run(DOCTOR, env={"MPI4PY_LIBMPI": "/no/libmpi.so"})
    assert job.returncode == 1 and "pip install mpich" in job.stdout and "Traceback" not in job.stdout


@pytest.mark.slow
@pytest.mark.skipif("MPI4PY_LIBMPI" in os.environ, reason="needs the mpich wheel")
def test_under_another_mpis_mpirun_it_names_the_cause():
    job = run(["mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 2, *DOCTOR])
    assert job.returncode and "problem:" in job.stdout and "another MPI" in job.stdout, job.stdout


@pytest.mark.slow
def test_under_torchrun_it_reports_that_transport():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    job = run([*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *DOCTOR[1:]], timeout=280)
    assert job.returncode == 0 and "torch.distributed" in job.stdout and "synchronized: 2" in job.stdout, (
        job.stdout
    )


def test_the_proof_fails_for_a_layer_that_stays_local():
    with syncnorm.local():
        alone, _ = examination._prove(World(0, 1, 0, 1, torch.device("cpu")))
        one_of_two, _ = examination._prove(World(0, 2, 0, 2, torch.device("cpu")))
    assert alone < 1e-5 and one_of_two > 0.1


@pytest.mark.parametrize(
    ("changes", "is_problem", "text", "fix"),
    [
        ({"trials": trials(error=0.5)}, True, "not those of the whole batch", "another MPI"),
        ({"trials": trials(error=float("nan"))}, True, "not those of the whole batch", "another MPI"),
        (
            {"trials": trials(running_statistics=[0.6])},
            True,
            "rank 1: over mpi, the running statistics",
            "another MPI",
        ),
        ({"trials": trials(failure="no peer access")}, True, "rank 1: mpi fails: no peer", "--gpus-per-node"),
        ({"kernel_failure": "ImportError: cupy"}, True, "ImportError: cupy", "cuda12"),
        ({"software": "syncnorm 2"}, False, "other software", "one environment"),
        ({"gpu_id": None}, False, "torch cannot use", "CUDA build"),
        ({"gpu_id": "gpu-0"}, False, "ranks 0-1: a shared GPU", "one rank per GPU"),
        ({"threads": 16}, False, "more threads than cores", "OMP_NUM_THREADS"),
        ({"cores": [16], "threads": 1}, False, "bound to one", "--bind-to none"),
        ({"cores": [0], "threads": 1, "host_cores": 2}, False, "less than one core", "fewer ranks"),
        ({"trials": trials(exchange_seconds=0.01)}, False, "over 1 ms", "node"),
    ],
)
def test_each_fault_is_found_and_comes_with_its_fix(capsys, changes, is_problem, text, fix):
    assert show([record(0), record(1)], "MPICH")
    assert "fix:" not in capsys.readouterr().out
    healthy = show([record(0), record(1, **changes)], "MPICH")
    shown = capsys.readouterr().out
    assert text in shown and fix in shown and shown.count("fix:") == 1
    assert healthy == ("synchronized:" in shown) != is_problem
