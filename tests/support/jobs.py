"""Runs real processes for the tests, with a time limit."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]

# SYNCNORM_TEST_MPIEXEC names another MPI's launcher; MPI4PY_LIBMPI must then name its library.
MPIEXEC = shlex.split(os.environ.get("SYNCNORM_TEST_MPIEXEC", "")) or [
    str(Path(sys.executable).parent / "mpiexec")
]

# Other tests run meanwhile, so a rank that spins while it waits would take the core from its peer.
_SHARING_CORES = {
    "OMP_NUM_THREADS": "1",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}


def run(command, *, timeout=120, env=None, cwd=ROOT):
    """The finished process, with stderr merged into stdout. Fails the test if it outlasts `timeout`."""
    process = psutil.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | _SHARING_CORES | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        raise AssertionError(f"still running after {timeout} s:\n{process.communicate()[0]}") from None
    return subprocess.CompletedProcess(command, process.returncode, output)


def run_job(ranks, *arguments, **options):
    """`python *arguments` on real MPI ranks."""
    return run([*MPIEXEC, "-n", ranks, sys.executable, *arguments], **options)
