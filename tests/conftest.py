from unittest import mock

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.ranks"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--backends",
        default="cpu,emulated,cuda",
        help="which of cpu, emulated and cuda the `device` fixture covers",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: needs minutes, root or much memory; runs with --slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "slow" in item.keywords and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("--backends").split(",")
        metafunc.parametrize(
            "backend", [name for name in chosen if name != "cuda" or torch.cuda.is_available()]
        )


@pytest.fixture
def device(backend):
    """Where to put tensors. Under "emulated" they are CPU tensors that go to the CUDA kernels."""
    if backend != "emulated":
        yield torch.device(backend)
        return
    from tests.emulator import emulate_cuda

    with emulate_cuda():
        yield torch.device("cpu")


@pytest.fixture(scope="session", autouse=True)
def _compile_each_kernel_once(pytestconfig):
    """Ranks and workers that need the same kernel wait for the first, and then find it in the cache."""
    from syncnorm.kernels.cpu import runtime

    def in_turn(function, load_or_compile=runtime._load_or_compile):
        with FileLock(pytestconfig.rootpath / "build" / "locks" / function.__qualname__):
            return load_or_compile(function)

    with mock.patch.object(runtime, "_load_or_compile", in_turn):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
