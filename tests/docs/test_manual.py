"""The README and the guides, done as a reader would: on two ranks, outside the checkout."""

import os
import re
import sys
from pathlib import Path

import pytest

import syncnorm
from tests.docs import pages
from tests.support.jobs import run_job

ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "CUDA_VISIBLE_DEVICES": "",  # the fragments keep their tensors on the CPU
    "PET_LOCAL_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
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
