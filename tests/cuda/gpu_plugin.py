"""The pytest plugin of run_on_gpu.py. It keeps a run to the tests that touch the GPU and can run here."""

import re
from importlib.util import find_spec

import pytest

ALWAYS_RUN = ["test_on_gpu.py", "test_runtime.py", "test_comm_groups.py", "test_lrn_ranks.py"]


def pytest_addoption(parser):
    if not find_spec("pytest_mpi"):
        parser.addoption("--with-mpi", action="store_true")


def pytest_configure(config):
    config.addinivalue_line("markers", "mpi: runs on the ranks of a job")


def pytest_collection_modifyitems(config, items):
    backend = config.getoption("--backends")

    def wanted(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return item.path.name in ALWAYS_RUN or backend in map(chosen.get, ["backend", "cuda_backend"])

    items[:] = filter(wanted, items)


def skip_if_a_package_is_missing(report):
    missing = report.failed and re.search(
        r"(?m)^E +ModuleNotFoundError: (No module named '\w+')", report.longreprtext
    )
    if missing:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, missing[1])
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_a_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_a_package_is_missing((yield))


def pytest_runtest_logreport(report):
    """At once, so that a step that runs out of time still shows what failed in it."""
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_sessionfinish(session):
    """A step that skipped everything has shown nothing."""
    if not session.config.pluginmanager.get_plugin("terminalreporter").stats.get("passed"):
        session.exitstatus = session.exitstatus or 1
