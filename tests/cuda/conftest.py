import pytest
import torch

from syncnorm.kernels.cuda import runtime
from tests.emulator import emulate_cuda, forget_plans


def pytest_generate_tests(metafunc):
    if "cuda_backend" in metafunc.fixturenames:
        present = ["emulated", "cuda"] if torch.cuda.is_available() else ["emulated"]
        chosen = metafunc.config.getoption("--backends").split(",")
        metafunc.parametrize("cuda_backend", [name for name in present if name in chosen])


@pytest.fixture
def checked_device(cuda_backend):
    """A real GPU, or the emulator watching for races and overruns."""
    if cuda_backend == "cuda":
        yield torch.device("cuda")
    else:
        with emulate_cuda(checked=True):
            yield torch.device("cpu")


@pytest.fixture
def plan_as_if(monkeypatch):
    """Plans launches for a card with this many multiprocessors, whatever card runs them."""

    def choose(multiprocessors):
        monkeypatch.setattr(runtime, "card", lambda device: runtime.Card(multiprocessors, 228 << 10))
        forget_plans()

    yield choose
    forget_plans()
