"""The launcher's choices, as functions."""

import os
import signal
import tempfile
import threading
import time
from io import FileIO

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from syncnorm.cli import LaunchError, machine, output, starters
from syncnorm.cli.app import app
from syncnorm.cli.launch import launch
from syncnorm.cli.rank import pinned_cores
from syncnorm.cli.task import Task

MPICH = machine.Library("MPICH", (5, 0, 2), None)
OPEN_MPI = machine.Library("Open MPI", (5, 0, 1), None)


def program(path, prints):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\necho "{prints}"\n')
    path.chmod(0o755)
    return str(path)


def through_relay(chunks, log=None):
    source, sink = os.pipe()
    with tempfile.TemporaryFile() as file:
        thread = threading.Thread(target=output.relay, args=(source, file.fileno(), b"[1] ", log))
        thread.start()
        for chunk in chunks:
            os.write(sink, chunk)
            time.sleep(0.005)
        os.close(sink)
        thread.join()
        os.close(source)
        file.seek(0)
        return file.read()


@pytest.mark.parametrize("hold", [0.001, 60])
def test_labels_do_not_depend_on_how_output_is_cut(monkeypatch, hold):
    monkeypatch.setattr(output, "_HOLD_SECONDS", hold)
    text = b"a\r\n\n10%\r20%\nend"
    for cut in range(len(text)):
        assert through_relay([text[:cut], text[cut:]]) == b"[1] a\r\n[1] \n[1] 10%\r[1] 20%\n[1] end\n"


def test_a_full_disk_stops_the_log_and_not_the_output(capfd):
    with FileIO("/dev/full", "w") as log:
        assert through_relay([b"one\n", b"two\n"], log) == b"[1] one\n[1] two\n"
    assert capfd.readouterr().err.count("stopped writing the log") == 1


@given(st.integers(1, 40), st.integers(1, 40))
def test_pinning_uses_cores_evenly(cores, ranks):
    shares = [pinned_cores(list(range(cores)), rank, ranks) for rank in range(ranks)]
    used = [core for share in shares for core in share]
    assert set(used) == set(range(cores)) and len(used) == max(cores, ranks)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_a_long_command_line_is_cut_into_words_that_linux_takes():
    task = Task(1, [os.urandom(100).hex() for _ in range(2000)], *[None] * 12)
    assert max(map(len, task.encode())) < 2**17 and Task.decode(task.encode()) == task


def test_mpiexec_is_the_librarys_own(tmp_path, monkeypatch):
    hydra = program(tmp_path / "venv/bin/mpiexec", "HYDRA build details")
    program(tmp_path / "old/mpiexec", "mpiexec (OpenRTE) 4.1.4")
    new = program(tmp_path / "new/mpiexec.openmpi", "mpiexec (Open MPI) 5.0.1")
    monkeypatch.setenv("PATH", f"{tmp_path}/old:{tmp_path}/new")
    assert machine.find_mpiexec(machine.Library("MPICH", (5,), tmp_path / "venv/lib/libmpi.so")) == hydra
    assert machine.find_mpiexec(OPEN_MPI) == new
    with pytest.raises(LaunchError, match="neither beside it nor on PATH"):
        machine.find_mpiexec(MPICH)


def test_the_users_binding_wins(monkeypatch):
    assert "none" in starters.mpiexec("mpiexec", OPEN_MPI, 2, {}, []).command
    by_option = starters.mpiexec("mpiexec", OPEN_MPI, 2, {}, ["--bind-to", "socket"])
    monkeypatch.setenv("OMPI_MCA_hwloc_base_binding_policy", "core")
    for starter in by_option, starters.mpiexec("mpiexec", OPEN_MPI, 2, {}, []):
        assert "none" not in starter.command and not starter.leaves_unbound


def test_srun_is_used_only_where_it_can_wire_up_this_mpi(tmp_path, monkeypatch):
    program(tmp_path / "srun", "$([ $1 = --mpi=pmi2 ] && echo $6 || echo Invalid MPI type)")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    starter = starters.srun(MPICH, 4, [])
    assert {"--mpi=pmi2", "--ntasks=4", "--cpus-per-task=8"} <= set(starter.command)
    assert starter.carriers[signal.SIGTERM] == signal.SIGINT and not starter.signal_meanings
    assert starters.srun(OPEN_MPI, 4, []) is None
    monkeypatch.setenv("SLURM_MPI_TYPE", "pmix_v5")
    chosen = starters.srun(OPEN_MPI, 4, [])
    assert not any(word.startswith("--mpi") for word in chosen.command)


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ({}, 4),
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "3", "SLURM_GPUS_ON_NODE": "2"}, 6),
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "3", "SLURM_NTASKS": "5"}, 5),
    ],
)
def test_the_default_is_one_rank_per_gpu(monkeypatch, capsys, environment, ranks):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(machine, "count_gpus", lambda: 4)
    monkeypatch.setattr(machine, "find_library", lambda: MPICH)
    monkeypatch.setattr(machine, "find_mpiexec", lambda *_: "mpiexec")
    monkeypatch.setattr(starters, "srun", lambda *_: None)
    launch([__file__], dry_run=True)
    assert f"\nmpiexec -n {ranks} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        (["missing.py"], {}, "there is no script 'missing.py'"),
        (["python", __file__], {}, "leave out python"),
        (["--hosts", "a", "--hostfile", "b", __file__], {}, "not both"),
        (["--hosts=-oProxyCommand=id", __file__], {}, "is not one host"),
        (["--mpiexec", "true", __file__], {}, "does not belong to"),
        (["--mpi-args", "'", __file__], {}, "--mpi-args: No closing quotation"),
        (["--log-dir", __file__, __file__], {}, "is a file"),
        ([__file__], {"SYNCNORM_TRANSPORT": "nccl"}, "'nccl' is not one of"),
        ([__file__], {"PMI_SIZE": "2"}, "Run `syncnorm launch` once"),
    ],
)
def test_a_request_that_cannot_work_is_refused(monkeypatch, arguments, environment, cause):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # which the launcher changes
    monkeypatch.setattr(machine, "find_library", lambda: MPICH)
    with pytest.raises((LaunchError, typer.BadParameter), match=cause):
        app(["launch", "-n", "2", "--dry-run", *arguments], standalone_mode=False)
