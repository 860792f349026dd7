"""Each framework's own training entry point, unedited, on two CPU ranks. See scripts/witness.py."""

import sys
from pathlib import Path

import pytest

from tests.support.jobs import run

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "scripts"
LAUNCH = ["-m", "syncnorm", "launch", "-n", 2]


@pytest.fixture
def python(tmp_path):
    """Runs Python offline in a folder of its own, and returns the output."""
    env = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}

    def python(*arguments, code=0):
        job = run([sys.executable, *arguments], cwd=tmp_path, env=env, timeout=280)
        assert job.returncode == code, job.stdout
        return job.stdout

    return python


@pytest.mark.parametrize(
    ("command", "layers", "fused", "trainings"),
    [
        ("timm", 13, 9, 1),
        ("timm --sync-bn", 13, 9, 1),
        ("mmengine", 3, 2, 2),
        ("transformers", 6, 5, 2),
        ("accelerate", 2, 1, 1),
        ("lightning lightning", 2, 1, 2),
        ("lightning pytorch_lightning", 2, 1, 2),
        ("monai", 3, 0, 1),  # a dropout stands before each activation
    ],
)
def test_under_the_patch(python, command, layers, fused, trainings):
    name, *arguments = command.split()
    output = python(*LAUNCH, "--patch", "--fuse", SCRIPTS / f"train_{name}.py", *arguments)
    assert output.count(f"whole batch in {layers} layers") == 2 * trainings, output
    assert output.count(f"{layers} batch norm layers synchronized ({fused} fused) over 2 ranks") == trainings


def test_ultralytics_and_its_checkpoint_without_syncnorm(python):
    output = python(*LAUNCH, "--patch", "--fuse", SCRIPTS / "train_ultralytics.py")
    assert output.count("whole batch in 81 layers") == 4, output
    assert output.count("81 batch norm layers synchronized (77 fused) over 2 ranks") == 2
    python(SCRIPTS / "predict_ultralytics.py")


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_the_plugin_where_lightning_starts_the_ranks(python, package):
    output = python(SCRIPTS / "train_lightning.py", package, "--plugin")
    assert output.count("whole batch in 2 layers") == 4, output


def test_ranks_that_a_patched_script_starts_itself_are_an_error(python):
    output = python("-m", "syncnorm", "run", SCRIPTS / "train_lightning.py", "lightning", code=1)
    assert "has started ranks of its own, which are not patched" in output


def test_the_witness_objects_to_an_unpatched_run(python):
    assert "is off by" in python(*LAUNCH, SCRIPTS / "train_accelerate.py", code=1)
