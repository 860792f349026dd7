"""A small network on MPI ranks, and its float64 twin on the whole batch."""

import torch
from mpi4py import MPI
from torch import nn

import syncnorm
from tests.support.reference import assert_matches


def network(norm, dtype=torch.float64):
    torch.manual_seed(1)
    layers = [nn.Conv2d(2, 6, 3, bias=False), norm(6), nn.Tanh(), nn.Conv2d(6, 4, 1, bias=False), norm(4)]
    return nn.Sequential(*layers).to(dtype)


def pair(device="cpu", dtype=torch.float64):
    """Our network, and torch's in float64 for the whole batch."""
    return network(syncnorm.SyncBatchNorm2d, dtype).to(device), network(nn.BatchNorm2d)


def batch(world):
    """All ranks' images, and this rank's slice of them."""
    return torch.randn(2 * world.size, 2, 6, 6).double() + 1, slice(2 * world.rank, 2 * world.rank + 2)


def loss_of(y):
    return y.sin().mean()


def assert_same_state(ours, reference, tolerance=1e-11):
    for (name, actual), expected in zip(
        ours.state_dict().items(), reference.state_dict().values(), strict=True
    ):
        assert_matches(actual.double(), expected.double(), name, tolerance=tolerance)


def assert_same_gradients(ours, reference, ranks=1, tolerance=1e-11):
    """Our gradients, averaged over `ranks` as DDP would, are the reference's."""
    for (name, actual), expected in zip(ours.named_parameters(), reference.parameters(), strict=True):
        gradient = actual.grad.cpu() if ranks == 1 else MPI.COMM_WORLD.allreduce(actual.grad.cpu()) / ranks
        assert_matches(gradient, expected.grad, name, tolerance=tolerance)
