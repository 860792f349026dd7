import copy

import pytest
import torch
from torch import nn

from syncnorm import LocalResponseNorm

pytestmark = [pytest.mark.mpi, pytest.mark.timeout(120)]


def test_ddp_gives_the_gradients_of_one_process(world):
    if world.size != 2:
        pytest.skip("the layer does not communicate, so two ranks show all there is")
    model = nn.Sequential(nn.Conv2d(3, 8, 3), LocalResponseNorm(5, 0.9), nn.Conv2d(8, 2, 3))
    alone = copy.deepcopy(model.to(world.device, torch.float64))
    alone[1] = nn.LocalResponseNorm(5, 0.9)
    images = torch.randn(4, 3, 8, 8, dtype=torch.float64).to(world.device)

    parallel = nn.parallel.DistributedDataParallel(model)
    parallel(images.chunk(2)[world.rank]).square().mean().backward()
    alone(images).square().mean().backward()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-12, atol=1e-14)
