import os

import pytest

from tests.cli.namespaces import two_hosts


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with two_hosts(tmp_path_factory.mktemp("cluster")) as folder:
        yield folder
