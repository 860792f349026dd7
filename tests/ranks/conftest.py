import pytest

import syncnorm
from syncnorm.comm import mpi


@pytest.fixture(scope="session")
def world():
    world = syncnorm.init(timeout=280)
    if world.size == 3:  # this job stands for one on several machines, where MPI adds every message
        mpi.MOST_SHARING = 0
    return world
