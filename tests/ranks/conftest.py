import pytest

import syncnorm


@pytest.fixture(scope="session")
def world():
    return syncnorm.init(timeout=280)
