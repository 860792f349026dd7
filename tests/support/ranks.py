"""A pytest plugin that runs tests/ranks on real MPI ranks, and gives each of those tests one result.

The tests are collected here, and selected like any others. One job for each number of ranks runs them all,
and a test passes if it has passed on every rank of every job.
"""

import json
import os
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import mpi4py
import pytest
from filelock import FileLock, Timeout

from tests.support.jobs import ROOT, run_job

FOLDER = ROOT / "tests" / "ranks"
_RESULTS = "SYNCNORM_TEST_RESULTS"
_ATTEMPTS = 3  # a failure puts the ranks out of step, so the tests after it need a new job


def pytest_addoption(parser):
    parser.addoption("--ranks", default="4,3,2,1", help="the sizes of the jobs that run tests/ranks")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        shared = tempfile.TemporaryDirectory(prefix="syncnorm-ranks-")
        config.add_cleanup(shared.cleanup)
        config.ranks_folder = shared.name


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["ranks_folder"] = node.config.ranks_folder


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    if collector.path.parent != FOLDER or collector.config.getoption("--with-mpi"):
        return (yield)
    # Starting MPI here would leave variables behind that break the jobs.
    with mock.patch.object(mpi4py, "MPI", None, create=True):
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    for index, item in enumerate(items):
        if item.path.parent == FOLDER and not config.getoption("--with-mpi"):
            items[index] = OnRanks.from_parent(
                item.session, name=item.name, nodeid=item.nodeid, path=item.path
            )
            items[index].add_marker(pytest.mark.timeout(3600))  # each job has a limit of its own


def pytest_runtest_logreport(report):
    """On a rank."""
    if _RESULTS in os.environ and (report.when == "call" or not report.passed):
        why = report.longrepr[2] if report.skipped else report.longreprtext
        with open(f"{os.environ[_RESULTS]}.{os.getpid()}.jsonl", "a") as file:
            print(json.dumps([report.nodeid, report.outcome, why]), file=file)


class OnRanks(pytest.Item):
    def runtest(self):
        jobs = {ranks: job.get(self.nodeid) for ranks, job in _results(self.session).items()}
        for ranks, result in jobs.items():
            if not result or result[0] == "failed":
                why = result[1] if result else f"not run, after {_ATTEMPTS} failures"
                pytest.fail(f"On {ranks} ranks: {why}", pytrace=False)
        if all(outcome == "skipped" for outcome, _ in jobs.values()):
            pytest.skip(next(iter(jobs.values()))[1])

    def reportinfo(self):
        return self.path, 0, self.name


@cache
def _results(session):
    """By number of ranks and test. xdist's workers first take the jobs that no other has started."""
    config = session.config
    folder = Path(getattr(config, "ranks_folder", None) or config.workerinput["ranks_folder"])
    tests = [item.nodeid for item in session.items if isinstance(item, OnRanks)]
    files = {int(ranks): folder / f"{ranks}.json" for ranks in config.getoption("--ranks").split(",")}
    for patience in 0, -1:
        for ranks, file in files.items():
            try:
                with FileLock(f"{file}.lock", timeout=patience):
                    if not file.exists():
                        file.write_text(json.dumps(_run(ranks, tests, folder, config)))
            except Timeout:
                continue
    return {ranks: json.loads(file.read_text()) for ranks, file in files.items()}


def _run(ranks, tests, folder, config):
    options = ["--with-mpi", "-q", "-x", "-p", "no:cacheprovider", "-p", "no:xdist"]
    options += [f"--backends={config.getoption('--backends')}", *["--slow"] * config.getoption("--slow")]
    results = {}
    for attempt in range(_ATTEMPTS):
        if not (left := [test for test in tests if test not in results]):
            break
        prefix = folder / f"{ranks}-{attempt}"
        try:
            job = run_job(ranks, "-m", "pytest", *options, *left, env={_RESULTS: str(prefix)}, timeout=840)
            output, code = job.stdout, job.returncode
        except AssertionError as timeout:
            output, code = str(timeout), 1
        lines = (line for file in folder.glob(f"{prefix.name}.*") for line in file.read_text().splitlines())
        reports = [json.loads(line) for line in lines]
        failed = False
        for test in left:
            own = [report[1:] for report in reports if report[0] == test]
            failures = [report for report in own if report[0] == "failed"]
            if failures or len(own) < ranks:
                results[test], failed = failures[0] if failures else ("failed", output), True
                break
            results[test] = min(own)  # "passed" before "skipped"
        if code and not failed:
            results[left[-1]] = "failed", f"the job ended with code {code} after its last test:\n{output}"
    return results
