import socket

import pytest


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(autouse=True)
def _timers(request, monkeypatch):
    """The scripts shorten the watchdog's timers, except under --slow, which checks the documented times."""
    if not request.config.getoption("--slow"):
        monkeypatch.setenv("SYNCNORM_TEST_SHORT_TIMERS", "1")
