"""Runs every check that needs a GPU, unattended and offline: python -m tests.cuda.run_on_gpu

Writes a log per step and summary.json to a folder, and exits with 0 only if every step has passed.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch

from syncnorm.bench.report import cuda_path_digest
from syncnorm.kernels.cuda import runtime
from tests.support.jobs import MPIEXEC, ROOT, run

NEEDED = ["cupy", "hypothesis", "mpi4py", "numba", "pytest"]  # tests that need more are skipped without it
SANITIZED = [
    "tests/cuda/test_geometry.py",
    "tests/batchnorm/test_activations.py",
    "tests/lrn",
    "tests/binary/test_layers.py",
]
CORES_PER_STEP = 1.5


def plan_steps(backend, work):
    """Each step's command and environment, the most valuable first."""
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rs",
        "--tb=short",
        "--durations=5",
        f"--backends={backend}",
    ]
    pytest += ["-p", "tests.cuda.gpu_plugin", "-p", "no:cacheprovider"]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    sanitizer = shutil.which("compute-sanitizer") or toolkit / "compute-sanitizer"
    importable = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}

    def on_ranks(ranks, tests):
        stop = ["-x"] * (ranks > 1)  # a rank that fails alone is out of step with the others
        return [*MPIEXEC, "-n", ranks, *pytest, *stop, "--with-mpi", tests]

    def sanitized(tool):
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        # Inside torch's cached blocks, an overrun would go unseen.
        return [*command, *pytest, *SANITIZED], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    nccl = {"SYNCNORM_TRANSPORT": "torch"}
    training = [sys.executable, "examples/train.py", "--fresh", "--checkpoint", work / "digits.pt"]
    return {
        "batchnorm": ([*pytest, "tests/batchnorm"], {}),
        "nccl-1": ([*pytest, "tests/cuda/in_a_job.py"], nccl),
        "cuda": ([*pytest, "--slow", "tests/cuda"], {}),
        "ranks-2": (on_ranks(2, "tests/ranks"), {}),
        "nccl-2": (on_ranks(2, "tests/cuda/in_a_job.py"), nccl | {"STORE": str(work / "store")}),
        "memcheck": sanitized("memcheck"),
        "activations": ([*pytest, "--slow", "tests/batchnorm/test_activations.py"], {}),
        "lrn": ([*pytest, "tests/lrn"], {}),
        "mpi-2": (on_ranks(2, "tests/cuda/in_a_job.py"), {"SYNCNORM_TRANSPORT": "mpi"}),
        "racecheck": sanitized("racecheck"),
        "ranks-4": (on_ranks(4, "tests/ranks"), {}),
        "graphs-example": ([sys.executable, "examples/graphs.py"], importable),
        "ranks-1": (on_ranks(1, "tests/ranks"), {}),
        "binary": ([*pytest, "tests/binary"], {}),
        "tools": ([*pytest, "tests/tools"], {}),
        "training": ([*MPIEXEC, "-n", 2, *training], importable),
        "two-billion": ([*pytest, "--slow", "tests/batchnorm", "tests/lrn", "-k", "two_billion"], {}),
    }


def run_step(name, step, folder, deadline):
    (command, environment), started = step, time.monotonic()
    if not shutil.which(command[0]):
        outcome, output = "not run", f"there is no {Path(command[0]).name}"
    elif started >= deadline:
        outcome, output = "not run", "no time was left"
    else:
        try:
            done = run(command, env=environment, timeout=deadline - started)
            outcome, output = "failed" if done.returncode else "passed", done.stdout
        except (AssertionError, OSError) as error:
            outcome, output = "failed", f"{error}\nthe step did not finish"
    (folder / f"{name}.log").write_text(output)
    lines = (line for line in reversed(output.splitlines()) if line and "Warning" not in line)
    result = {"outcome": outcome, "seconds": round(time.monotonic() - started), "last_line": next(lines, "")}
    print(f"{name:14} {outcome:8} {result['seconds']:4} s  {result['last_line']}", flush=True)
    return result


def commit():
    """A copy of the tree without its history is told in SYNCNORM_COMMIT."""
    described = shutil.which("git") and run(["git", "describe", "--always", "--dirty", "--exclude=*"])
    found = described and not described.returncode and described.stdout.strip()
    return os.environ.get("SYNCNORM_COMMIT") or found or "unknown"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "runs" / "test-gpu")
    parser.add_argument("--seconds", type=float, default=540, help="for all the steps together")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="the steps to run (default: all)")
    parser.add_argument("--rehearse", action="store_true", help="try this script on the emulator")
    options = parser.parse_args()
    deadline, folder = time.monotonic() + options.seconds, options.folder.resolve()
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("These tests need a GPU, and torch finds none.")
    if missing := [name for name in NEEDED if not find_spec(name)]:
        sys.exit(f"These tests need {', '.join(missing)}: pip install -e '.[dev]'")
    summary = {
        "commit": commit(),
        "cuda_path": cuda_path_digest(),
        "device": "emulator" if options.rehearse else torch.cuda.get_device_name(),
        "devices": torch.cuda.device_count(),
        "torch": torch.__version__,
        "cupy": runtime.load_cupy().__version__,
    }

    workers = max(1, round(len(os.sched_getaffinity(0)) / CORES_PER_STEP))
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(workers) as pool:
        steps = plan_steps("emulated" if options.rehearse else "cuda", Path(work))
        if unknown := set(options.only or ()) - set(steps):
            parser.error(f"no step is called {', '.join(sorted(unknown))}; there are {', '.join(steps)}")
        folder.mkdir(parents=True, exist_ok=True)
        names = options.only or list(steps)
        results = list(pool.map(lambda name: run_step(name, steps[name], folder, deadline), names))
    summary["steps"] = dict(zip(names, results, strict=True))
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    print(f"Logs and summary.json are in {folder}")
    sys.exit(any(result["outcome"] != "passed" for result in results))


if __name__ == "__main__":
    main()
