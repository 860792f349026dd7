"""`syncnorm launch` on real processes, with the MPI that MPI4PY_LIBMPI chooses."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.cli.running import LAUNCH, RANK, Running, facts, wait_until
from tests.support.jobs import ROOT, run

AWKWARD = [
    *["two words", "", "it's", '"quoted"', "$HOME", "$(touch pwned)", "`id`", "a;b|c&", "*", "back\\slash"],
    *[":", "--", "-n", "7", "--help", "--mca", "btl", "none", "new\nline", "naïve 图", os.fsdecode(b"\xff")],
]
UNSET = {"OMP_NUM_THREADS": "", "MKL_NUM_THREADS": ""}
CORES = sorted(os.sched_getaffinity(0))


def test_arguments_and_folder_reach_every_rank_unchanged(tmp_path):
    folder = tmp_path / "my $runs; 'here'"
    folder.mkdir()
    shutil.copy(RANK, folder / "-odd name.py")
    arguments = ["-odd name.py", "describe", *AWKWARD, *map(str, range(2000))]
    # PATH lacks the environment, and offers Debian's mpiexec.
    job = run([*LAUNCH, "-n", 3, "--", *arguments], cwd=folder, env=UNSET | {"PATH": "/usr/bin:/bin"})
    assert job.returncode == 0, job.stdout
    ranks = facts(job.stdout)
    assert [(rank["rank"], rank["size"]) for rank in ranks] == [(0, 3), (1, 3), (2, 3)]
    for rank in ranks:
        assert rank["argv"] == arguments
        assert rank["folder"] == rank["path"] == str(folder)
        assert rank["cores"] == CORES and rank["RANK"] == str(rank["rank"])
        assert not rank["malloc"]  # such settings can double the peak memory
        assert 1 <= int(rank["OMP_NUM_THREADS"]) <= max(1, len(CORES) // 3)
    assert not list(tmp_path.rglob("pwned"))


def test_a_module_runs_on_cores_of_its_own_with_the_users_settings():
    settings = {"OMP_NUM_THREADS": "5", "UCX_NET_DEVICES": "all", "PYTHON": sys.executable}
    options = ["-n", 2, "--bind", "--no-label", "-m", "tests.cli.rank_script"]
    job = run([ROOT / "launch/local.sh", *options, "describe", "-m"], env=settings)
    first, second = facts(job.stdout)
    assert "[0] " not in job.stdout
    assert sorted(first["cores"] + second["cores"]) == CORES or len(CORES) == 1
    for rank in first, second:
        assert rank["argv"] == [str(RANK), "describe", "-m"]
        assert (rank["OMP_NUM_THREADS"], rank["UCX_NET_DEVICES"]) == ("5", "all")


@pytest.mark.slow
def test_without_gpus_the_default_is_one_rank_inside_the_launchers_cores():
    command = ["taskset", "-c", CORES[-1], *LAUNCH, RANK, "describe"]
    (rank,) = facts(run(command, env=UNSET | {"CUDA_VISIBLE_DEVICES": ""}).stdout)
    assert (rank["cores"], rank["OMP_NUM_THREADS"]) == (CORES[-1:], "1")


def test_input_reaches_rank_zero_and_output_is_whole_labelled_and_logged(tmp_path):
    (tmp_path / "rank0.log").write_text("an earlier run\n")
    command = [*LAUNCH, "-n", "2", "--log-dir", tmp_path, RANK, "chatter"]
    job = subprocess.run(command, input=b"hello\n", capture_output=True, timeout=120, check=True)
    assert b"[0] read hello 42\n" in job.stderr
    for rank in range(2):
        lines = [line for line in job.stdout.decode().splitlines() if line.startswith(f"[{rank}] ")]
        assert lines == [*(f"[{rank}] line {n} of {rank}" for n in range(200)), f"[{rank}] no newline"]
        assert b"[%d] from C \xff\n" % rank in job.stderr
        log = (tmp_path / f"rank{rank}.log").read_bytes()
        assert b"\nline 199 of %d\n" % rank in log and b"from C \xff" in log
    assert (tmp_path / "rank0.log").read_bytes().startswith(b"an earlier run\n")


@pytest.mark.parametrize(
    ("how", "code", "shown"),
    [
        ("early", 1, "[1] RuntimeError: before MPI"),
        pytest.param("exit", 6, "ended with code 6", marks=pytest.mark.slow),
        ("killed", 137, "ended with code 137, Killed"),
        pytest.param("abort", 7, "", marks=pytest.mark.slow),
        ("leave", 1, "ended with code 0, by os._exit"),
        pytest.param("all leave", 0, "", marks=pytest.mark.slow),
    ],
)
def test_one_failure_ends_all_ranks_despite_live_threads(how, code, shown):
    with Running([*LAUNCH, "-n", 2, RANK, "fail", how]) as job:
        assert job.finish(timeout=60) == code, job.output
        assert shown in job.output
        assert not any(os.path.exists(word) for word in job.output.split() if word.startswith("/dev/shm/"))


@pytest.mark.parametrize(
    ("sent", "received", "style"),
    [
        ("SIGTERM", "SIGTERM", "saving"),
        pytest.param("SIGINT", "SIGINT", "prompt", marks=pytest.mark.slow),
        pytest.param("SIGHUP", "SIGTERM", "prompt", marks=pytest.mark.slow),
    ],
)
def test_each_signal_reaches_every_rank_once(sent, received, style):
    with Running([*LAUNCH, "-n", 2, RANK, "wait", style]) as job:
        job.expect("ready", 2)
        for name in ("SIGUSR1", "SIGUSR2"):
            job.signal(signal.Signals[name])
            job.expect(f"got {name}", 2)
        job.signal(signal.Signals[sent])
        assert job.finish() == 0, job.output
        assert job.output.count(f"got {received}") == 2 and job.output.count("got ") == 6
        assert job.output.count("saved") == (2 if style == "saving" else 0)


@pytest.mark.slow
def test_ctrl_c_interrupts_a_script_without_handlers():
    with Running([*LAUNCH, "-n", 2, RANK, "wait", "unprepared"]) as job:
        job.expect("ready", 2)
        job.signal(signal.SIGINT)
        assert job.finish() == 130, job.output
        assert "KeyboardInterrupt" in job.output


@pytest.mark.slow
def test_ranks_that_ignore_a_stop_are_killed_after_the_grace():
    with Running([*LAUNCH, "-n", 2, "--grace", 0, RANK, "wait", "stubborn"]) as job:
        job.expect("ready", 2)
        job.signal(signal.SIGTERM)
        assert job.finish(timeout=60) == 143, job.output


def test_ctrl_z_stops_the_ranks_and_a_second_ctrl_c_kills_them():
    with Running(["nohup", *LAUNCH, "-n", 2, "--grace", 600, RANK, "wait", "stubborn"]) as job:
        job.expect("ready", 2)
        job.signal(signal.SIGHUP)
        job.signal(signal.SIGTSTP)
        launcher = psutil.Process(job.process.pid)
        wait_until(lambda: launcher.status() == psutil.STATUS_STOPPED, launcher.status)
        ranks = [one for one in job.members() if "syncnorm.cli.script" in one.cmdline()]
        wait_until(lambda: [rank.status() for rank in ranks] == [psutil.STATUS_STOPPED] * 2, lambda: ranks)
        job.signal(signal.SIGCONT)
        job.signal(signal.SIGINT)
        job.expect("got SIGINT", 2)
        wait_until(lambda: job.signal(signal.SIGINT) or job.process.poll() is not None, lambda: job.output)
        assert job.finish() == 130, job.output
        assert "SIGHUP" not in job.output


def test_killing_the_launcher_leaves_no_process():
    with Running([*LAUNCH, "-n", 2, RANK, "wait", "stubborn"]) as job:
        job.expect("ready", 2)
        job.process.kill()
        assert job.finish() == -signal.SIGKILL


@pytest.mark.slow
def test_a_dry_run_starts_nothing_and_prints_a_command_that_works(tmp_path):
    logs = tmp_path / "logs"
    printed = run([*LAUNCH, "-n", 2, "--dry-run", "--log-dir", logs, RANK, "describe", *AWKWARD]).stdout
    assert not logs.exists()
    assert facts(run(["sh", "-c", printed]).stdout)[1]["argv"][2:] == AWKWARD


def test_without_mpi_it_ends_with_the_cause_and_code_2():
    job = run([*LAUNCH, "-n", 2, RANK], env={"MPI4PY_LIBMPI": "/no/libmpi.so"})
    assert job.returncode == 2 and job.stdout.startswith("syncnorm: mpi4py finds no MPI library"), job.stdout


def test_the_command_line_loads_no_torch():
    check = (
        "import sys, syncnorm.cli.app, syncnorm.cli.rank; print({'torch', 'numba', 'numpy'} & {*sys.modules})"
    )
    assert run([sys.executable, "-c", check]).stdout == "set()\n"


@pytest.mark.slow
def test_a_signal_for_a_ranks_whole_process_tree_is_not_repeated():
    with Running([*LAUNCH, "-n", 1, RANK, "wait", "prompt"]) as job:
        job.expect("ready")
        shim = next(one for one in job.members() if one.cmdline()[2:4] == ["-m", "syncnorm.cli.rank"])
        for member in [*shim.children(), shim]:
            member.send_signal(signal.SIGUSR1)
        job.expect("got SIGUSR1")
        job.signal(signal.SIGTERM)
        assert job.finish() == 0 and job.output.count("got SIGUSR1") == 1, job.output
