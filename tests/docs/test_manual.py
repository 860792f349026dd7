"""The README and the guides, done as a reader would: on two ranks, outside the checkout."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import syncnorm
from tests.docs import pages
from tests.support.jobs import run

ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "CUDA_VISIBLE_DEVICES": "",  # the fragments keep their tensors on the CPU
    "PET_LOCAL_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
COMMANDS = {
    line
    for page in pages.PAGES
    for block in pages.blocks(page, "sh")
    for line in block.splitlines()
    if line.endswith(".py")
}


@pytest.fixture
def folder(tmp_path):
    pages.save_scripts(tmp_path)
    return tmp_path


def assert_synchronized(output):
    first, second = re.findall(r"running mean (-?\d\.\d{8})", output)
    assert first == second


def test_the_python_runs_and_prints_what_the_pages_show(folder):
    """One job does it all, since starting one costs more than the code."""
    job = run(["syncnorm", "launch", "-n", 2, pages.__file__], cwd=folder, env=ENVIRONMENT, timeout=280)
    (success,), (failure,) = (pages.blocks(f"docs/{page}.md", "text") for page in ("index", "pitfalls"))
    assert all(line in job.stdout for line in (success + failure).splitlines()), job.stdout
    assert job.returncode != 0
    assert_synchronized(job.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_a_command_trains_on_two_ranks(folder, command):
    job = run(shlex.split(command), cwd=folder, env=ENVIRONMENT, timeout=280)
    assert job.returncode == 0, job.stdout
    if command.endswith("train.py"):
        assert_synchronized(job.stdout)


def test_the_reference_has_every_public_name():
    documented = set(
        re.findall(r"^::: syncnorm\.(\S+)", (pages.ROOT / "docs/api.md").read_text(), re.MULTILINE)
    )
    public = set(syncnorm.__all__) - {"binary", "functional"}
    for module in "binary", "functional":
        public |= {f"{module}.{name}" for name in set(getattr(syncnorm, module).__all__) - public}
    assert not public - documented


def test_the_changelog_has_this_version():
    assert f"\n## {syncnorm.__version__}\n" in (pages.ROOT / "CHANGELOG.md").read_text()
