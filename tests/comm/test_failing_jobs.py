"""Every way for a job to go wrong ends it soon, with a non-zero code and the cause."""

import ast
import os
import re
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.cli.running import LAUNCH
from tests.support.jobs import MPIEXEC, run, run_job

SCRIPT = Path(__file__).parent / "scripts" / "failing.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
UNEVEN = "different numbers of batches"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def failed(job):
    marks = re.findall(r"MARK (\S+) (\d+)", job.stdout)
    assert marks and job.returncode != 0, job.stdout
    assert time.time() - max(float(moment) for moment, _ in marks) < 10, job.stdout
    ranks = [psutil.Process(int(pid)) for _, pid in marks if psutil.pid_exists(int(pid))]
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in psutil.wait_procs(ranks, 10)[1])
    return job.stdout


def fail(*arguments, ranks=2):
    return failed(run_job(ranks, SCRIPT, *arguments))


@pytest.mark.parametrize(("ranks", "others"), [(2, "rank 0"), slow(3, "ranks 0-1")])
def test_diverged_ranks_name_their_layers_and_fail_even_if_the_script_catches_the_error(ranks, others):
    output = fail("diverge", ranks=ranks)
    places = {
        "twin": ("forward of layer 'usual'", "forward of layer 'twin'"),
        "wide": ("forward of layer 'usual'", "forward of layer 'wide'"),
        "skipped": ("backward of layer 'usual'", "forward of layer 'usual'"),
    }
    for transport in "mpi", "torch":
        for case, (most, last) in places.items():
            errors = re.findall(f"CAUGHT {transport} {case} untouched=True (.*)", output)
            assert len(errors) == ranks and len(set(errors)) == 1, output
            named = f"{others}: the {most}.*\n  rank {ranks - 1}: the (first )?{last}"
            assert re.search(named, ast.literal_eval(errors[0]))
    assert output.count("STILL BROKEN") == 6 * ranks


@pytest.mark.slow
def test_a_mismatch_that_the_host_did_not_wait_for_gives_nan_and_then_names_the_layers():
    output = fail("diverge_unseen")
    assert output.count("ALL NAN True BUFFERS True") == 2, output
    assert (
        "rank 0: the forward of layer 'left'" in output and "rank 1: the forward of layer 'right'" in output
    )


@pytest.mark.parametrize(("longer", "ending"), [(1, ""), slow(0, "thread")])
def test_one_more_batch(longer, ending):
    output = fail("uneven", longer, ending)
    assert f"rank {1 - longer} finished without them" in output and UNEVEN in output, output
    assert f"rank {longer}: waiting in the forward of layer 'norm'" in output


@pytest.mark.parametrize(
    ("longer", "ending"), [(0, "barrier"), slow(1, "barrier"), slow(0, ""), slow(1, "destroy_process_group")]
)
def test_one_more_batch_under_ddp(longer, ending):
    output = fail("uneven_ddp", longer, ending)
    assert UNEVEN in output, output
    if ending != "destroy_process_group":
        assert f"rank {longer}: waiting in torch.distributed's broadcast" in output


@pytest.mark.slow
def test_one_more_batch_under_torchrun(free_port):
    command = [*TORCHRUN, f"--master-port={free_port}", SCRIPT, "uneven_ddp", 1]
    output = failed(run(command))
    assert UNEVEN in output, output


@pytest.mark.slow
def test_one_more_batch_without_a_launcher(tmp_path):
    output = failed(run([sys.executable, SCRIPT, "uneven_spawned", tmp_path / "store"]))
    assert "Rank 1 lost its connection in the forward of layer 'norm'" in output and UNEVEN in output, output


@pytest.mark.slow
def test_join_without_throwing():
    output = fail("uneven_join")
    assert "rank 0: waiting in torch.distributed's all_reduce\n" in output, output
    assert (
        "rank 1: waiting in the forward of layer 'norm'" in output
        and "throw_on_early_termination=True" in output
    ), output


@pytest.mark.parametrize(
    ("launcher", "how", "last_line", "code"),
    [
        ("mpiexec", "raise", "OSError: the disk is full", 1),
        slow("launch", "exit", "SystemExit: 7", 7),
        slow("launch", "raise", "OSError: the disk is full", 1),
        slow("launch", "SystemExit", "SystemExit: no data", 1),
        slow("mpiexec", "SIGINT", "KeyboardInterrupt", 130),
    ],
)
def test_a_failing_rank_with_a_live_thread(launcher, how, last_line, code):
    start = [*LAUNCH, "-n", 2] if launcher == "launch" else [*MPIEXEC, "-n", 2, sys.executable]
    job = run([*start, SCRIPT, "die", how])
    output = failed(job)
    assert "[rank1]: Traceback" in output and f"[rank1]: {last_line}" in output, output
    assert re.search(r'\[rank1\]:   File ".*failing.py", line \d+, in <module>', output)
    assert ", in die" in output
    assert job.returncode == code


@pytest.mark.slow
def test_a_rank_that_exits_with_a_live_thread_while_another_waits():
    output = fail("die", "exit", "waiting")
    assert "rank 1 finished without them:\n[rank0]:   rank 0: waiting in the forward of" in output, output


@pytest.mark.slow
def test_a_rank_that_exits_before_it_has_started_mpi():
    output = fail("die", "exit", "early")
    assert "has exited while this one waits" in output or "exited with non-zero status" in output, output


@pytest.mark.slow
def test_a_rank_that_leaves_halfway_by_os_exit():
    output = failed(run([*LAUNCH, "-n", 2, SCRIPT, "die", "_exit", "waiting"]))
    assert re.search("rank 1 on .* ended with code 0, by os._exit", output), output


@pytest.mark.slow
def test_init_process_group_after_init_gives_the_line_to_change():
    output = fail("start_twice")
    assert 'dist.init_process_group("gloo")' in output and "if not torch.distributed.is_initialized" in output


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["PMIX_RANK", "PALS_RANKID"])
def test_a_launcher_that_gives_only_a_rank(variable):
    output = failed(run([sys.executable, SCRIPT, "start"], env={variable: "1"}))
    assert "Several processes were started" in output, output


@pytest.mark.slow
def test_a_killed_rank():
    fail("die", "SIGKILL")


@pytest.mark.parametrize(
    ("where", "place"),
    [
        ("exchange", "waiting in the forward of layer 'norm'"),
        slow("start", "waiting for all ranks to start MPI"),
    ],
)
def test_a_stall_is_reported_and_then_times_out(where, place):
    output = fail("stall", where)
    assert re.search(rf"\[rank0\]: syncnorm: Still {place}( \(of .*\))? after", output), output
    assert f"Timed out after 2 s, {place}" in output and " in stall\n" in output
    assert where == "start" or "No word from rank 1." in output


@pytest.mark.slow
def test_the_mpirun_of_another_mpi():
    if "MPI4PY_LIBMPI" in os.environ:
        launcher = [Path(sys.executable).parent / "mpiexec"]
    elif Path("/usr/bin/mpiexec.openmpi").exists() and len(MPIEXEC) == 1:
        launcher = ["/usr/bin/mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe"]
    else:
        pytest.skip("needs Debian's openmpi-bin beside the mpich wheel")
    output = failed(run([*launcher, "-n", 2, sys.executable, SCRIPT, "start"]))
    assert "The mpirun belongs to another MPI. Use `syncnorm launch`" in output, output


@pytest.mark.slow
def test_srun_without_pmi():
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2", "SLURM_LOCALID": "2"}
    output = failed(run([sys.executable, SCRIPT, "start"], env=step))
    assert "4 processes were started" in output and "srun --mpi=pmi2" in output, output
