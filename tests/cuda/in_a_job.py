"""Whole models on a GPU, with the exchange forced on: graphs, torch.compile and the tools.

run_on_gpu.py runs this file under pytest on each rank of a job, since a transport changes a process for good.
Where it rehearses on the emulator, the same steps are taken without the graphs.
"""

import copy
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm import comm
from syncnorm.batchnorm.plan import Plan
from tests.cuda.nccl_ranks import start_nccl

TRANSPORT = os.environ["SYNCNORM_TRANSPORT"]


@pytest.fixture(scope="session")
def world():
    world = start_nccl() if "STORE" in os.environ else syncnorm.init(timeout=200)
    torch.backends.cudnn.allow_tf32 = False
    with comm.force(TRANSPORT):
        yield world


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU())
        self.conv, self.norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)
        # So many channels take two allreduces on NCCL.
        self.head = nn.Sequential(nn.Conv2d(8, 1100, 1), nn.BatchNorm2d(1100), nn.AdaptiveAvgPool2d(1))

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.relu(self.norm(self.conv(x)) + x))


def networks(device):
    """A fused model, and the plain float64 one that it must follow."""
    plain = Network()
    model = syncnorm.convert(copy.deepcopy(plain), fuse=True).to(device)
    return model, plain.double()


def check_step(world, run, model, twin, batches=None, averaged=False):
    """One step of `run` on this rank's part, against `twin` on the whole batch."""
    batches = batches or [2] * world.size
    whole = (torch.randn(sum(batches), 3, 9, 9) + torch.randn(sum(batches), 1, 1, 1)).requires_grad_()
    x = whole.detach().split(batches)[world.rank].to(model.conv.weight.device, copy=True).requires_grad_()
    model.zero_grad(), twin.zero_grad()
    y, expected = run(x), twin(whole.double())
    y.sin().mean(1).sum().backward()
    expected.sin().mean(1).sum().backward()
    gradients = [parameter.grad.to("cpu", copy=True) for parameter in model.parameters()]
    for gradient in gradients:
        if averaged:
            gradient *= world.size
        elif world.size > 1:
            dist.all_reduce(gradient)
    mine = [tensor.split(batches)[world.rank] for tensor in (expected, whole.grad)]
    torch.testing.assert_close(
        [y, x.grad, *gradients, *model.buffers()],
        [*mine, *(parameter.grad for parameter in twin.parameters()), *twin.buffers()],
        rtol=1e-4,
        atol=1e-5,
        check_device=False,
        check_dtype=False,
    )


@contextmanager
def count_calls(owner, name):
    """A mock would keep the tensors of each call alive, and with them autograd's nodes and their streams."""
    count, original = [0], getattr(owner, name)

    def counted(*arguments):
        count[0] += 1
        return original(*arguments)

    with mock.patch.object(owner, name, counted):
        yield count


def check_replayed_step(world, run, model, twin, **options):
    """Each direction is one graph, in which no layer needs the host. Only NCCL allows that."""
    with count_calls(torch.cuda.CUDAGraph, "replay") as replays, count_calls(Plan, "forward") as on_host:
        check_step(world, run, model, twin, **options)
    if TRANSPORT == "torch" and world.device.type == "cuda":
        assert (replays[0], on_host[0]) == (2, 0)
    else:
        assert on_host[0] == 3


def graphed(world, model, twin):
    if world.device.type == "cuda":
        if TRANSPORT != "torch":
            pytest.skip("only NCCL can be captured")
        torch.cuda.make_graphed_callables(model, (torch.randn(2, 3, 9, 9).cuda().requires_grad_(),))
        twin.load_state_dict(model.state_dict())  # the warm-up has moved the running statistics
    return model


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_graphed_callables(world, device, layout):
    model, twin = networks(device)
    graphed(world, model.to(memory_format=layout), twin)
    for _ in range(3):
        check_replayed_step(world, model, model, twin)


def test_graphed_callables_under_ddp(world, device):
    model, twin = networks(device)
    run = nn.parallel.DistributedDataParallel(graphed(world, model, twin))
    for _ in range(3):
        check_replayed_step(world, run, model, twin, averaged=True)


def test_low_memory(world, device):
    model, twin = networks(device)
    model.forward = syncnorm.low_memory()(model.forward)
    with count_calls(Plan, "forward") as passes:
        check_step(world, model, model, twin)
    assert passes[0] == 4  # the stem's output is made again
    check_step(world, graphed(world, model, twin), model, twin)


def test_patch(world, device):
    twin = Network()
    model = copy.deepcopy(twin).to(device)
    with syncnorm.patch(fuse=True):
        run = nn.parallel.DistributedDataParallel(model)
        with count_calls(Plan, "forward") as passes:
            check_step(world, run, model, twin.double(), averaged=True)
    assert passes[0] == 3


def test_profile(world, device):
    model, twin = networks(device)
    with syncnorm.profile() as report:
        for _ in range(3):
            check_step(world, model, model, twin)
    rows = [row for row in report.rows if row.calls]
    assert [(row.name, row.calls) for row in rows] == [("stem.1", 3), ("norm", 3), ("head.1", 3)]
    for row in rows:
        assert 0 < row.kernel_seconds < report.seconds and 0 < row.waiting_seconds < report.seconds
        assert (row.mean_gap > 1e-4) == (world.size > 1)


def test_reduce_overhead(world, device):
    model, twin = networks(device)
    run = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):  # to warm up and record
        check_step(world, run, model, twin)
    check_replayed_step(world, run, model, twin)

    # Rank 0 meets a new shape, and runs its layers eagerly while the others replay theirs.
    uneven = [3] + [2] * (world.size - 1)
    for _ in range(3):
        check_step(world, run, model, twin, uneven)
    check_replayed_step(world, run, model, twin, batches=uneven)


def test_reduce_overhead_under_ddp(world, device):
    model, twin = networks(device)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    run = nn.parallel.DistributedDataParallel(compiled)
    for _ in range(3):
        check_step(world, run, model, twin, averaged=True)
    check_replayed_step(world, run, model, twin, averaged=True)
