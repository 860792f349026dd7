"""The README and the guides, done as a reader would: on two ranks, outside the checkout."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import syncnorm
from tests.docs import pages
from tests.support.jobs import run, run_job

ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "CUDA_VISIBLE_DEVICES": "",  # the fragments keep their tensors on the CPU
    "PET_LOCAL_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
FIRST_COMMAND = "syncnorm launch -n 2 --patch --fuse train.py"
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


def test_the_python_runs_and_the_wrong_script_fails_as_shown(folder):
    """One job does it all, since starting one costs more than the code."""
    job = run_job(2, pages.__file__, "synced.py", "diverges.py", cwd=folder, env=ENVIRONMENT, timeout=280)
    (shown,) = pages.blocks("docs/pitfalls.md", "text")
    assert job.returncode != 0 and all(line in job.stdout for line in shown.splitlines()), job.stdout


@pytest.mark.parametrize(
    "command",
    [
        FIRST_COMMAND,
        *(pytest.param(one, marks=pytest.mark.slow) for one in sorted(COMMANDS - {FIRST_COMMAND})),
    ],
)
def test_a_command_trains_on_two_ranks(folder, command):
    assert command in COMMANDS
    job = run(shlex.split(command), cwd=folder, env=ENVIRONMENT, timeout=280)
    assert job.returncode == 0, job.stdout
    if command.endswith("train.py"):
        first, second = re.findall(r"running mean (-?\d\.\d{8})", job.stdout)
        assert first == second
    if command == FIRST_COMMAND:
        (shown,) = pages.blocks("docs/index.md", "text")
        assert shown in job.stdout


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
