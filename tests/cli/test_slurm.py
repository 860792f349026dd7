"""launch/slurm.sh on a real one-node Slurm, inside a network namespace.

Needs Debian's slurm-wlm and munge, and libpmix-dev for Open MPI.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.cli.running import RANK, facts, wait_until
from tests.comm.test_healthy_jobs import SCRIPTS, check_torchrun_style
from tests.support.jobs import MPIEXEC, ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=nodea
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
NodeName=nodea CPUs={cpus}
PartitionName=all Nodes=nodea Default=YES
"""


class Slurm:
    def __init__(self, node, folder):
        self.node, self.folder = node, folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PYTHON": sys.executable}

    def __call__(self, *command):
        return run([self.node, *command], env=self.env, timeout=240)

    def submit(self, *arguments, options=("--ntasks=2",)):
        output = f"--output={self.folder}/%j.out"
        return int(
            self("sbatch", "--parsable", output, *options, ROOT / "launch/slurm.sh", *arguments).stdout
        )

    def output(self, job):
        path = self.folder / f"{job}.out"
        return path.read_text() if path.exists() else ""

    def expect(self, job, text, count=1):
        wait_until(lambda: self.output(job).count(text) >= count, lambda: self.output(job), timeout=240)

    def finish(self, job, timeout=90):
        wait_until(lambda: not self("squeue", "--noheader").stdout, lambda: self.output(job), timeout=timeout)
        return int(re.search(r" ExitCode=(\d+)", self("scontrol", "show", "job", job).stdout)[1])


@pytest.fixture(scope="module")
def slurm(cluster, tmp_path_factory):
    if not shutil.which("slurmctld"):
        pytest.skip("needs slurm-wlm and munge")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, cpus=os.cpu_count()))
    # Nothing here uses cgroups. Naming a version keeps slurmd from looking for them.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "spool").mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    slurm = Slurm(cluster / "nodea", folder)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
    with contextlib.ExitStack() as undo:
        log = undo.enter_context((folder / "daemons.log").open("w"))
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = subprocess.Popen(
                [slurm.node, *command], env=os.environ | slurm.env, stdout=log, stderr=log
            )
            undo.callback(daemon.wait, 60)
            undo.callback(daemon.terminate)
            wait_until((folder / "munge.socket").exists, (folder / "daemons.log").read_text)
        wait_until(lambda: "idle" in slurm("sinfo").stdout, (folder / "daemons.log").read_text, timeout=60)
        yield slurm


@pytest.mark.parametrize(
    ("options", "arguments", "ranks"),
    [(["--ntasks=2"], [], 2), (["--ntasks=1", "--cpus-per-task=2"], ["-n", 3], 3), ([], [], 1)],
)
def test_the_allocation_or_n_sets_the_ranks(slurm, options, arguments, ranks):
    job = slurm.submit(*arguments, RANK, "describe", "a b", "$HOME", "-n", options=options)
    assert slurm.finish(job) == 0, slurm.output(job)
    seen = facts(slurm.output(job))
    assert [rank["argv"][2:] for rank in seen] == [["a b", "$HOME", "-n"]] * ranks


def test_a_script_for_torchrun_matches_one_process(slurm):
    job = slurm.submit(SCRIPTS / "torchrun_style.py")
    done = subprocess.CompletedProcess([], slurm.finish(job), slurm.output(job))
    check_torchrun_style(done, "mpi", [(0, 0, 2), (0, 1, 2)])


def test_mpiexec_works_inside_an_allocation(slurm):
    job = slurm.submit("--mpiexec", MPIEXEC[0], RANK, "describe")
    assert slurm.finish(job) == 0 and len(facts(slurm.output(job))) == 2, slurm.output(job)


@pytest.mark.parametrize(("how", "code"), [("early", 1), ("exit", 6), ("killed", 137), ("leave", 1)])
def test_a_failure_ends_the_job_with_its_code(slurm, how, code):
    job = slurm.submit(RANK, "fail", how)
    assert slurm.finish(job) == code, slurm.output(job)


@pytest.mark.parametrize("scancel", [[], ["--batch", "--signal=INT"], ["--batch", "--signal=TERM"]])
def test_a_cancelled_job_has_time_to_save(slurm, scancel):
    job = slurm.submit(RANK, "wait", "saving")
    slurm.expect(job, "ready", 2)
    slurm("scancel", *scancel, job)
    slurm.finish(job)
    assert slurm.output(job).count("saved") == slurm.output(job).count("] got SIG") == 2, slurm.output(job)


def test_the_time_limits_warning_stops_training_and_one_rank_resumes(slurm, tmp_path):
    train = [ROOT / "examples/train.py", "--checkpoint", tmp_path / "digits.pt"]
    job = slurm.submit(*train, "--epochs", 10_000, options=["--ntasks=2", "--time=10"])
    slurm.expect(job, "epoch 1/")
    minutes_run = int(slurm("squeue", "--noheader", "--format=%M").stdout.partition(":")[0])
    slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes_run + 3}")  # the warning is now near
    assert slurm.finish(job, timeout=400) == 0, slurm.output(job)
    first, second = re.findall(r"stopped at step (\d+)", slurm.output(job))
    assert first == second
    job = slurm.submit(*train, "--epochs", int(first) // 44 + 2, options=["--ntasks=1"])
    assert slurm.finish(job) == 0 and f"at step {first}" in slurm.output(job), slurm.output(job)


def test_plain_srun_without_pmi_is_an_error_with_its_fix(slurm):
    job = slurm("srun", "--ntasks=2", "--mpi=none", sys.executable, ROOT / "examples/minimal.py")
    assert job.returncode and "running mean" not in job.stdout, job.stdout
    # Open MPI 4 stops inside MPI_Init, with a message of its own.
    assert "--mpi=pmi" in job.stdout or "SLURM's PMIx support" in job.stdout, job.stdout
