"""Jobs across two network namespaces."""

import os
import signal
import subprocess
import sys

import pytest

from tests.cli.running import RANK, Running, facts
from tests.comm.test_healthy_jobs import SCRIPTS, check_torchrun_style
from tests.support.jobs import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(cluster):
    def start(hosts, *arguments):
        env = {
            "PATH": f"{cluster}:{os.environ['PATH']}",
            "PYTHON": sys.executable,
            "AWKWARD": "it's $HOME; `id`",
            "CUDA_VISIBLE_DEVICES": "3",
            "HYDRA_LAUNCHER_EXEC": str(cluster / "ssh"),
            "UCX_TLS": "tcp,self",  # UCX sees one kernel, and would use shared memory between the hosts
        }
        return Running([cluster / "nodea", ROOT / "launch/hosts.sh", hosts, *arguments], env=env)

    return start


def test_a_host_file_places_ranks_with_our_folder_environment_and_arguments(launch, tmp_path):
    (tmp_path / "my hosts").write_bytes(b"# two hosts\r\nnodea slots=1\r\n\r\nnodeb:2\r\n")
    with launch(tmp_path / "my hosts", RANK, "describe", "a b", "$HOME", ":") as job:
        assert job.finish() == 0, job.output
        ranks = facts(job.output)
    assert [rank["host"] for rank in ranks] == ["nodea", "nodeb", "nodeb"]
    assert [rank["GROUP_RANK"] for rank in ranks] == ["0", "1", "1"]
    assert [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] == ["3", None, None]
    for rank in ranks:
        assert rank["argv"][2:] == ["a b", "$HOME", ":"]
        assert (rank["folder"], rank["AWKWARD"]) == (str(ROOT), "it's $HOME; `id`")


@pytest.mark.parametrize("hosts", ["nodea:2,nodeb:2", "nodeb:2,nodea:2"])
def test_a_script_for_torchrun_matches_one_process(launch, hosts):
    with launch(hosts, SCRIPTS / "torchrun_style.py") as job:
        done = subprocess.CompletedProcess([], job.finish(), job.output)
    check_torchrun_style(done, "mpi", [(0, 0, 2), (0, 1, 2), (1, 0, 2), (1, 1, 2)])


def test_signals_reach_the_other_host(launch):
    with launch("nodea,nodeb", RANK, "wait", "saving") as job:
        job.expect("ready", 2)
        job.signal(signal.SIGUSR1)
        job.expect("got SIGUSR1", 2)
        job.signal(signal.SIGTERM)
        assert job.finish() == 0 and job.output.count("saved") == 2, job.output


@pytest.mark.parametrize(("how", "code"), [("early", 1), ("killed", 137)])
def test_a_failure_on_the_other_host_ends_the_job(launch, how, code):
    with launch("nodea,nodeb", RANK, "fail", how) as job:
        assert job.finish() == code and "rank 1 on nodeb ended" in job.output, job.output


def test_killing_the_launcher_leaves_nothing_on_either_host(launch):
    with launch("nodea,nodeb", RANK, "wait", "stubborn") as job:
        job.expect("ready", 2)
        job.process.kill()
        assert job.finish() == -signal.SIGKILL


def test_an_unreachable_host_ends_the_job(launch):
    with launch("nodea,nowhere", RANK, "describe") as job:
        assert job.finish(timeout=40) != 0 and "nowhere" in job.output


def test_doctor_proves_synchronization_across_hosts(launch):
    with launch("nodea,nodeb", "-m", "syncnorm", "doctor") as job:
        assert job.finish(timeout=240) == 0, job.output
        assert "nodeb" in job.output and "synchronized: 2 ranks" in job.output
