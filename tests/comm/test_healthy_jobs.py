"""Jobs that must succeed, with no false alarm."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from syncnorm.comm import placement
from syncnorm.comm.mpi_library import FINALIZED
from tests.support.jobs import MPIEXEC, ROOT, run, run_job

SCRIPTS = Path(__file__).parent / "scripts"


def seen_by_ranks(job):
    assert job.returncode == 0, job.stdout
    assert "syncnorm:" not in job.stdout and "[c10d]" not in job.stdout, job.stdout
    return [json.loads(line) for line in re.findall("SEEN (.*)", job.stdout)]


def check_healthy(job, transport):
    first, second = sorted(seen_by_ranks(job), key=lambda seen: seen["rank"])
    for rank, seen in enumerate([first, second]):
        assert seen["transport"] == transport and seen["local"] == [rank, 2]
        assert seen["join"] and seen["batches"] == 10
        assert seen["sum"] == seen["restarted"] == seen["caught"] == 3
        assert seen["listening"] == ["127.0.0.1"]
        assert transport == "mpi" or seen["destroyed"]
    assert first["mean"] == second["mean"]
    return first


def test_two_jobs_at_once_with_workers_long_pauses_and_a_restart():
    # The MPI library's own sockets are not under test, and its binding would leave no cores to divide.
    mpi = {
        "UCX_NET_DEVICES": "lo",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
    }
    job = [*MPIEXEC, "-n", 2, sys.executable, SCRIPTS / "healthy.py"]
    with ThreadPoolExecutor() as pool:
        divided = pool.submit(
            run, ["env", "-u", "OMP_NUM_THREADS", *job, "fork", "spawn"], env=mpi, timeout=280
        )
        chosen = pool.submit(run, ["env", "OMP_NUM_THREADS=2", *job, "forkserver"], env=mpi, timeout=280)
    divided, chosen = check_healthy(divided.result(), "mpi"), check_healthy(chosen.result(), "mpi")
    assert divided["fork"] == {"rank": 0, "refused": True, "mpi": True}
    assert divided["spawn"] == chosen["forkserver"] == {"rank": 0, "refused": True, "mpi": False}
    cores = len(placement.usable_cores()) // placement.threads_per_core()
    assert divided["threads"] == max(1, cores // 2)
    assert chosen["threads"] == 2 or cores < 2


def test_torchrun_started_by_mpirun(free_port):
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port}"]
    job = run_job(1, *torchrun, "--nproc-per-node=2", SCRIPTS / "healthy.py", "fork")
    assert check_healthy(job, "torch")["fork"] == {"rank": 0, "refused": True, "mpi": False}


OWN_MPI = """
import os
from mpi4py import MPI

trainers = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank > 0)
if MPI.COMM_WORLD.rank > 0:
    import torch
    from syncnorm import comm

    exchange = comm.resolve(trainers).exchange("ranks", "sum", 1)
    mine = torch.tensor([MPI.COMM_WORLD.rank], dtype=torch.float64)
    total = exchange.sum(mine).item()
MPI.Finalize()
if "total" in dir():
    try:
        exchange.sum(mine)
    except comm.JobError as error:
        os.write(1, f'SEEN [{total}, "{error}"]\\n'.encode())
"""


def test_a_script_that_runs_mpi_itself_and_trains_on_some_of_its_ranks():
    assert seen_by_ranks(run_job(3, "-c", OWN_MPI)) == [[3.0, FINALIZED]] * 2


ALONE = """
import sys
import syncnorm.comm.environment, syncnorm.comm.placement
assert "torch" not in sys.modules
import torch, syncnorm
from syncnorm import comm

assert comm.resolve(None) is comm.resolve("node") is comm.resolve(4) is None
world = syncnorm.init()
assert (world.rank, world.size, world.transport) == (0, 1, None) and syncnorm.init() is world
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(world.device))
assert comm.resolve(None) is None and "mpi4py.MPI" not in sys.modules
try:
    comm.connect("mpi")
except comm.JobError as error:
    print(error)
"""


def test_one_process_in_a_larger_allocation_needs_no_mpi_library():
    allocation = {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "MPI4PY_LIBMPI": str(ROOT / "no-such-libmpi.so")}
    job = run([sys.executable, "-c", ALONE], env=allocation)
    assert job.returncode == 0 and "syncnorm[mpich]" in job.stdout, job.stdout


@pytest.mark.slow
def test_sixteen_ranks_match_the_reference():
    job = run_job(16, "-m", "tests.comm.scripts.reference", timeout=280)
    assert job.returncode == 0 and job.stdout.count("MATCHED") == 16, job.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_100000_exchanges_leave_nothing_behind():
    results = seen_by_ranks(run_job(2, SCRIPTS / "endurance.py", timeout=880))
    assert len(results) == 4
    for transport, before, after in results:
        print(transport, after["rss"] - before["rss"], "bytes")
        assert after["others"] == before["others"]
        assert abs(after["rss"] - before["rss"]) < 2**20
