"""Groups and exchanges on real ranks, on both transports."""

import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import syncnorm
from syncnorm import comm

pytestmark = pytest.mark.mpi
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def members(group, world, device="cpu"):
    if group is None:
        return [world.rank]
    mine = torch.eye(world.size, dtype=torch.float64, device=device)[world.rank]
    return group.exchange("members", "roll call", world.size).sum(mine).nonzero().flatten().tolist()


def test_init_agrees_with_mpi_and_torch(world):
    from mpi4py import MPI

    assert (world.rank, world.size) == (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)
    assert (world.rank, world.size) == (dist.get_rank(), dist.get_world_size())
    assert (world.local_rank, world.local_size) == (world.rank, world.size)
    assert syncnorm.init() is world
    if world.size > 1:
        with pytest.raises(ValueError, match="already chosen"):
            syncnorm.init(transport="torch")


@pytest.mark.parametrize("transport", ["mpi", "torch"])
def test_sums_of_any_width_are_the_same_bits_on_every_rank(world, transport):
    group = comm.connect(transport)
    widths = [1, 257, 8193, 30001, 2]
    exchanges = [group.exchange("wide", "forward", width) for width in widths]
    for exchange, width in list(zip(exchanges, widths, strict=True)) * 3:
        values = torch.randn(world.size, width, dtype=torch.float64)
        total = exchange.sum(values[world.rank].to(world.device)).cpu()
        torch.testing.assert_close(total, values.sum(0), rtol=0, atol=1e-14)
        first = total.clone()
        dist.broadcast(first, 0)
        assert torch.equal(total, first)


@pytest.mark.parametrize("transport", ["mpi", "torch"])
def test_named_and_counted_groups(world, transport):
    with comm.force(transport):
        assert comm.resolve(None).transport == transport
        assert comm.resolve(None) is comm.resolve("node") is comm.resolve(world.size)
        assert members(comm.resolve(None), world) == list(range(world.size))
        assert members(comm.resolve(1), world) == [world.rank]
        if world.size % 2 == 0:
            assert members(comm.resolve(2), world) == [world.rank // 2 * 2, world.rank // 2 * 2 + 1]
        elif world.size > 1:
            with pytest.raises(ValueError, match="does not divide"):
                comm.resolve(2)
    assert comm.resolve(1) is None
    assert (comm.resolve(None) is None) == (world.size == 1)


def test_communicators_and_process_groups(world):
    from mpi4py import MPI

    alike = list(range(world.rank % 2, world.size, 2))
    halves = [list(range(parity, world.size, 2)) for parity in range(min(2, world.size))]
    process_group, _ = dist.new_subgroups_by_enumeration(halves)
    assert members(comm.resolve(process_group), world) == alike
    dist.destroy_process_group(process_group)

    groups = set()
    for _ in range(3):
        communicator = MPI.COMM_WORLD.Split(world.rank % 2, -world.rank)
        groups.add(comm.resolve(communicator))
        communicator.Free()
    (group,) = groups
    assert members(group, world) == alike
    with pytest.raises(ValueError, match="freed"):
        comm.check_group(communicator)


def test_an_exchange_never_meets_the_scripts_own_collectives(world):
    from mpi4py import MPI

    for transport in "mpi", "torch":
        group = comm.connect(transport)
        members(group, world)
        if world.rank == 0:  # the others start theirs only after the exchange
            pending = MPI.COMM_WORLD.Ibarrier().Wait, dist.barrier(async_op=True).wait
        assert members(group, world) == list(range(world.size))
        if world.rank != 0:
            pending = MPI.COMM_WORLD.Ibarrier().Wait, dist.barrier(async_op=True).wait
        for wait in pending:
            wait()


def test_a_waiting_rank_keeps_the_scripts_own_messages_moving(world):
    """The receiver cannot come to the exchange until the sender, who is in it, has done its part."""
    from mpi4py import MPI

    group, strided = comm.connect("mpi"), MPI.DOUBLE.Create_vector(2**20, 1, 2).Commit()
    members(group, world)
    if world.rank == 0:
        ones = np.ones(2**21)
        sends = [MPI.COMM_WORLD.Isend((ones, 1, strided), rank) for rank in range(1, world.size)]
    else:
        time.sleep(0.1)
        MPI.COMM_WORLD.Recv(received := np.zeros(2**20), 0)
        assert received.all()
    assert members(group, world) == list(range(world.size))
    if world.rank == 0:
        MPI.Request.Waitall(sends)
    strided.Free()


def test_a_warm_forward_and_backward_enters_at_most_seven_files(world):
    layer, x = syncnorm.SyncBatchNorm2d(4), torch.randn(2, 4, 3, 3, requires_grad=True)
    gradient = torch.randn_like(x)
    for _ in range(3):
        layer(x).backward(gradient)
    entered = set()
    sys.setprofile(lambda frame, event, _: entered.add(Path(frame.f_code.co_filename)))
    try:
        layer(x).backward(gradient)
    finally:
        sys.setprofile(None)
    package = Path(syncnorm.__file__).parent
    files = {path.relative_to(package) for path in entered if path.is_relative_to(package)}
    assert len(files) <= 7, files
    assert (Path("comm/channel.py") in files) == (world.size > 1)


@needs_gpu
@pytest.mark.parametrize("transport", ["mpi", "torch"])
def test_an_exchange_follows_the_current_stream(world, transport):
    exchange = comm.connect(transport).exchange("streams", "forward", 3)
    totals = []
    for step, stream in enumerate([torch.cuda.Stream(), torch.cuda.Stream()] * 2):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            totals.append(exchange.sum(torch.full((3,), step, dtype=torch.float64, device=world.device)))
    torch.cuda.synchronize()
    assert [total.tolist() for total in totals] == [[step * world.size] * 3 for step in range(4)]


@needs_gpu
def test_nccl_is_captured_and_replayed(world):
    if "nccl" not in dist.get_backend_config():
        pytest.skip("needs a GPU for each rank")
    exchange = comm.connect("torch").exchange("graph", "forward", 3)
    values = torch.zeros(3, dtype=torch.float64, device=world.device)
    for _ in range(3):
        exchange.sum(values)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = exchange.sum(values)
    for step in range(3):
        values.fill_(step)
        graph.replay()
        assert total.tolist() == [step * world.size] * 3
