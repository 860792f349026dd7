"""The package as users install it, run outside the checkout. Dependencies come from this environment."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.jobs import ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def succeed(*command, cwd):
    job = run(command, cwd=cwd, timeout=400)
    assert job.returncode == 0, job.stdout
    return job.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_launcher_runs_two_ranks(tmp_path, source):
    venv = tmp_path / "a venv"
    succeed(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    (packages,) = venv.glob("lib/python*/site-packages")
    # A folder named in a .pth file comes after the venv's own, and its editable installs are not read.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for library in Path(sys.prefix, "lib").glob("libmpi.so.*"):
        (venv / "lib" / library.name).symlink_to(library)
    pip = [venv / "bin/python", "-m", "pip"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        succeed(*pip, "wheel", *offline, ROOT, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    succeed(*pip, "install", "--ignore-installed", *offline, requirement, cwd=tmp_path)

    where = succeed(venv / "bin/python", "-c", "import syncnorm; print(syncnorm.__path__[0])", cwd=tmp_path)
    assert where.strip() == str(packages / "syncnorm")
    kernels = succeed("git", "ls-files", "syncnorm/*.cu", "syncnorm/*.cuh", cwd=ROOT).split()
    assert kernels and all((packages / name).is_file() for name in kernels)
    shutil.copy(ROOT / "examples/minimal.py", tmp_path)
    assert (
        succeed(venv / "bin/syncnorm", "launch", "-n", 2, "minimal.py", cwd=tmp_path).count(" of 2: loss")
        == 2
    )
