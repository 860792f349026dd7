"""Runs every check that needs a GPU, unattended and offline: python -m tests.cuda.run_on_gpu

Writes a log per step and summary.json to a folder. This module is also the pytest plugin that keeps
those runs to the tests that touch the GPU.
"""

import argparse
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch

from syncnorm.kernels.cuda import runtime
from tests.support.jobs import MPIEXEC, ROOT, run

NEEDED = ["cupy", "expecttest", "hypothesis", "mpi4py", "onnx", "pytest_mpi", "pytest_timeout", "sklearn"]
KERNEL_TESTS = ["cuda", "batchnorm", "lrn", "binary"]
SANITIZED_TESTS = ["tests/cuda/test_geometry.py", "tests/lrn", "tests/binary/test_layers.py"]
ALWAYS_RUN = ["test_on_gpu.py", "test_runtime.py", "test_comm_groups.py", "test_lrn_ranks.py"]
CORES_PER_STEP = 1.5


def pytest_collection_modifyitems(config, items):
    backend = config.getoption("--backends")

    def wanted(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return item.path.name in ALWAYS_RUN or backend in map(chosen.get, ["backend", "cuda_backend"])

    items[:] = filter(wanted, items)


def pytest_runtest_logreport(report):
    """At once, so that a step that runs out of time still shows what failed in it."""
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_sessionfinish(session):
    """A step that skipped everything has shown nothing."""
    if not session.config.pluginmanager.get_plugin("terminalreporter").stats.get("passed"):
        session.exitstatus = session.exitstatus or 1


def plan_steps(backend, folder):
    """Each step's command and environment, the longest first. A step whose tool is missing is None."""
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
    pytest += ["-p", "tests.cuda.run_on_gpu", "-p", "no:cacheprovider"]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    steps = {}
    for ranks in 4, 2, 1:
        stop = ["-x"] * (ranks > 1)  # a rank that fails alone is out of step with the others
        steps[f"ranks-{ranks}"] = [*MPIEXEC, "-n", ranks, *pytest, *stop, "--with-mpi", "tests/ranks"], {}
    steps |= {name: ([*pytest, f"tests/{name}"], {}) for name in KERNEL_TESTS}
    for tool in "racecheck", "memcheck":
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        # Inside torch's cached blocks, an overrun would go unseen.
        steps[tool] = sanitizer and (
            [*command, *pytest, *SANITIZED_TESTS],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        )
    importable = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    example = [sys.executable, "examples/train.py", "--fresh", "--checkpoint", folder / "digits.pt"]
    steps["training"] = [*MPIEXEC, "-n", 2, *example], {"PYTHONPATH": importable}
    steps["two-billion"] = [*pytest, "--slow", "tests/batchnorm", "tests/lrn", "-k", "two_billion"], {}
    return steps


def run_step(name, step, folder, deadline):
    started = time.monotonic()
    if step is None:
        outcome, output = "not run", "compute-sanitizer is not installed"
    elif started >= deadline:
        outcome, output = "failed", "no time was left for this step"
    else:
        try:
            done = run(step[0], env=step[1], timeout=deadline - started)
            outcome, output = "failed" if done.returncode else "passed", done.stdout
        except (AssertionError, OSError) as error:
            outcome, output = "failed", f"{error}\nthe step did not finish"
    (folder / f"{name}.log").write_text(output)
    result = {
        "outcome": outcome,
        "seconds": round(time.monotonic() - started),
        "last_line": next(
            (line for line in reversed(output.splitlines()) if line and "Warning" not in line), ""
        ),
    }
    print(f"{name:12} {outcome:8} {result['seconds']:4} s  {result['last_line']}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "runs" / "gpu-tests")
    parser.add_argument("--seconds", type=float, default=450, help="for all the steps together")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="the steps to run (default: all)")
    parser.add_argument("--rehearse", action="store_true", help="try this script on the emulator")
    options = parser.parse_args()
    deadline, folder = time.monotonic() + options.seconds, options.folder.resolve()
    steps = plan_steps("emulated" if options.rehearse else "cuda", folder)
    if unknown := set(options.only or ()) - set(steps):
        parser.error(f"no step is called {', '.join(sorted(unknown))}; there are {', '.join(steps)}")
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("These tests need a GPU, and torch finds none.")
    if missing := [name for name in NEEDED if not find_spec(name)]:
        sys.exit(f"These tests need {', '.join(missing)}: pip install -e '.[dev,examples]'")
    if not shutil.which(MPIEXEC[0]):
        sys.exit(f"There is no {MPIEXEC[0]}. Name an mpiexec in SYNCNORM_TEST_MPIEXEC.")

    folder.mkdir(parents=True, exist_ok=True)
    names = options.only or list(steps)
    with ThreadPoolExecutor(max(1, round(len(os.sched_getaffinity(0)) / CORES_PER_STEP))) as pool:
        results = list(pool.map(lambda name: run_step(name, steps[name], folder, deadline), names))
    summary = {
        "device": "emulator" if options.rehearse else torch.cuda.get_device_name(),
        "devices": torch.cuda.device_count(),
        "torch": torch.__version__,
        "cupy": runtime.load_cupy().__version__,
        "steps": dict(zip(names, results, strict=True)),
    }
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    print(f"Logs and summary.json are in {folder}")
    sys.exit(any(result["outcome"] == "failed" for result in results))


if __name__ == "__main__":
    main()
