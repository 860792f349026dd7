"""A job across two network namespaces that act as hosts, joined by one link and by nothing else."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.jobs import run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
    pytest.mark.skipif("MPI4PY_LIBMPI" in os.environ, reason="drives MPICH's mpiexec"),
]

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
PREFIX = f"syncnorm-{os.getpid()}"
NAMESPACES = [f"{PREFIX}-{address}" for address in ADDRESSES]

# Stands in for ssh, which mpiexec calls as `ssh -x HOST COMMAND...`.
REMOTE_SHELL = f"""#!/bin/sh
host=$2; shift 2
exec ip netns exec {PREFIX}-$host unshare --uts sh -c "hostname host-${{host##*.}}; exec $*"
"""


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def train(tmp_path):
    shell = tmp_path / "ssh"
    shell.write_text(REMOTE_SHELL)
    shell.chmod(0o755)
    mpiexec = [Path(sys.executable).parent / "mpiexec", "-launcher", "ssh", "-launcher-exec", shell]
    hosts = ["-iface", "wire", "-hosts", ",".join(f"{address}:2" for address in ADDRESSES), "-n", 4]
    script = [sys.executable, "-m", "tests.comm.scripts.reference"]
    command = ["ip", "netns", "exec", NAMESPACES[0], *mpiexec, *hosts, *script]
    for namespace in NAMESPACES:
        ip("netns", "add", namespace)
    try:
        ip("-n", NAMESPACES[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", NAMESPACES[1])
        for namespace, address in zip(NAMESPACES, ADDRESSES, strict=True):
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "wire")
            for device in "lo", "wire":
                ip("-n", namespace, "link", "set", device, "up")
        # Otherwise UCX finds that the two hosts share their memory.
        yield lambda *arguments: run([*command, *arguments], env={"UCX_TLS": "tcp,self"}, timeout=240)
    finally:
        for namespace in NAMESPACES:
            ip("netns", "delete", namespace)


@pytest.mark.parametrize("transport", ["mpi", "torch"], ids="over {}".format)  # pytest-mpi skips the id "mpi"
def test_groups_match_the_reference_and_a_cut_link_ends_the_job_on_both_hosts(train, tmp_path, transport):
    training = tmp_path / "training"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(train, transport, training)
        while not (training.exists() or running.done()):
            time.sleep(0.1)
        ip("-n", NAMESPACES[1], "link", "set", "wire", "down")
        cut = time.monotonic()
        job = running.result()
    print(job.stdout, f"ended {time.monotonic() - cut:.1f} s after the cut")
    assert time.monotonic() - cut < 30 and job.returncode != 0
    assert all(f"MATCHED {rank} of 4, with 2 on this node" in job.stdout for rank in range(4))
    assert "Still waiting in the" in job.stdout and "Timed out after 8 s, waiting in the" in job.stdout
    assert "of layer 'norm'" in job.stdout
    while any(ip("netns", "pids", namespace) for namespace in NAMESPACES):
        assert time.monotonic() - cut < 30, "a process was left behind"
        time.sleep(0.1)
