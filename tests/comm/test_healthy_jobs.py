"""Jobs that must succeed, with no false alarm."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from syncnorm.comm import placement
from syncnorm.comm.mpi import FINALIZED
from tests.cli.running import LAUNCH
from tests.support.jobs import MPIEXEC, ROOT, run, run_job

SCRIPTS = Path(__file__).parent / "scripts"
CORES = len(placement.usable_cores()) // placement.threads_per_core()


def seen_by_ranks(job):
    assert job.returncode == 0, job.stdout
    assert not re.search(r"syncnorm: (?!compiling)|\[c10d\]", job.stdout), job.stdout
    return [json.loads(line) for line in re.findall("SEEN (.*)", job.stdout)]


def check_healthy(job, transport):
    first, second = sorted(seen_by_ranks(job), key=lambda seen: seen["rank"])
    for rank, seen in enumerate([first, second]):
        assert seen["transport"] == transport and seen["local"] == [rank, 2]
        assert seen["join"] and seen["batches"] == 10
        assert seen["sum"] == seen["restarted"] == seen["caught"] == 3
        assert seen["listening"] == ["127.0.0.1"]
        assert seen["second thread" if transport == "mpi" else "destroyed"] and seen["forked"] == 5
        assert seen["variables"] == [str(rank), str(rank), "2", "0"]
    assert first["mean"] == second["mean"]
    return first


def run_healthy(threads, *workers):
    # The MPI library's own sockets are not under test, and its binding would leave no cores to divide.
    mpi = {
        "UCX_NET_DEVICES": "lo",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
    }
    job = [*MPIEXEC, "-n", 2, sys.executable, SCRIPTS / "healthy.py", *workers]
    return check_healthy(run(["env", threads, *job], env=mpi, timeout=280), "mpi")


def run_torchrun_style(transport):
    stale = {"MASTER_PORT": "1", "WORLD_SIZE": "8", "RANK": "5"}
    job = run([*LAUNCH, "-n", 2, "--transport", transport, SCRIPTS / "torchrun_style.py"], env=stale)
    for seen in check_torchrun_style(job, transport.replace("auto", "mpi"), [(0, 0, 2), (0, 1, 2)]):
        assert seen["listening"] == ["127.0.0.1"]


def test_a_job_with_pauses_and_a_restart_beside_a_script_for_torchrun_that_matches_one_process():
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(run_torchrun_style, "auto")
        seen = run_healthy("--unset=OMP_NUM_THREADS", "fork")
    beside.result()
    assert seen["fork"] == {"rank": 0, "refused": True, "mpi": True}
    assert seen["threads"] == max(1, CORES // 2)


@pytest.mark.slow
def test_processes_that_a_rank_starts_afresh_leave_mpi_alone():
    seen = run_healthy("OMP_NUM_THREADS=2", "spawn", "forkserver", "script")
    assert seen["spawn"] == seen["forkserver"] == {"rank": 0, "refused": True, "mpi": False}
    assert "a process that a rank started" in seen["script"]
    assert seen["threads"] == min(2, CORES)


@pytest.mark.slow
def test_torchrun_started_by_mpirun(free_port):
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port}"]
    job = run_job(1, *torchrun, "--nproc-per-node=2", SCRIPTS / "healthy.py", "fork")
    assert check_healthy(job, "torch")["fork"] == {"rank": 0, "refused": True, "mpi": False}


def check_torchrun_style(job, transport, places):
    """`places` holds each rank's node, local rank and local size."""
    ranks = sorted(seen_by_ranks(job), key=lambda seen: seen["RANK"])
    assert [(seen["GROUP_RANK"], seen["LOCAL_RANK"], seen["LOCAL_WORLD_SIZE"]) for seen in ranks] == places
    assert {seen["transport"] for seen in ranks} == {transport}
    return ranks


@pytest.mark.slow
def test_a_script_for_torchrun_matches_one_process_on_the_torch_transport():
    run_torchrun_style("torch")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_lightning_starts_its_own_ranks_after_init(strategy):
    job = run(
        [sys.executable, SCRIPTS / "lightning_after_init.py", strategy], env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert seen_by_ranks(job) == [[0.5, 2]] * 2


@pytest.mark.slow
@pytest.mark.skipif("MPI4PY_LIBMPI" not in os.environ, reason="needs Open MPI")
def test_ranks_that_were_given_only_pmixs_variables_join():
    hide = "unset OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_RANK; exec $0 $1"
    job = run([*MPIEXEC, "-n", 2, "sh", "-c", hide, sys.executable, ROOT / "examples/minimal.py"])
    assert job.returncode == 0 and job.stdout.count(" of 2: loss") == 2, job.stdout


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


@pytest.mark.slow
def test_a_script_that_runs_mpi_itself_and_trains_on_some_of_its_ranks():
    assert seen_by_ranks(run_job(3, "-c", OWN_MPI)) == [[3.0, FINALIZED]] * 2


ALONE = """
import sys
import syncnorm.comm.environment, syncnorm.comm.placement
assert "torch" not in sys.modules
import threading, torch, syncnorm
from syncnorm import comm

syncnorm.SyncBatchNorm1d(4)
assert sys.excepthook is sys.__excepthook__ and threading.active_count() == 1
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


KEPT = """
import functools, os
from syncnorm.comm import shutdown

def resource(name):  # a method would keep this script's other variables alive
    return type("Resource", (), {"__del__": staticmethod(functools.partial(os.write, 1, name))})()

ordinary, kept = resource(b"ordinary"), resource(b"kept")
shutdown.keep_past_exit(kept)
"""


def test_what_is_kept_past_exit_is_never_torn_down():
    job = run([sys.executable, "-c", KEPT])
    assert (job.returncode, job.stdout) == (0, "ordinary")
