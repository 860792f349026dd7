"""The layer under torch.compile."""

import copy
import itertools

import pytest
import torch
from mpi4py import MPI
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import syncnorm
from tests.support.reference import assert_matches, check, draw, make_layer
from tests.support.training import assert_same_gradients, assert_same_state, batch, loss_of, pair

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def _two_ranks(world):
    if world.size != 2:
        pytest.skip("compiling is slow, and two ranks show all there is to see")
    torch.compiler.reset()


def test_a_network_under_ddp_with_inductor(world):
    ours, reference = pair()
    wrapped = DistributedDataParallel(torch.compile(ours, fullgraph=True))
    for _ in range(2):
        images, mine = batch(world)
        loss_of(wrapped(images[mine])).backward()
        loss_of(reference(images)).backward()
        assert_same_gradients(ours, reference)
        assert_same_state(ours, reference)


@pytest.mark.parametrize(("activation", "masked"), [(None, False), ("leaky_relu", True), ("silu", True)])
def test_fusions_with_sizes_that_change_on_one_rank(world, activation, masked):
    layer = make_layer(4, activation=activation, momentum=None)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for length in 5, 9, 12:
        check(
            layer,
            draw([(3, 4, 5), (2, 4, length)], residual=True, masked=masked),
            "cpu",
            world.rank,
            run=run,
        )


def test_the_function_with_a_communicator(world):
    layer, communicator = make_layer(4), MPI.COMM_WORLD.Dup()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice(x, group):
        syncnorm.functional.batch_norm(x, None, None, training=True)
        tensors = layer.running_mean, layer.running_var, layer.weight, layer.bias
        return syncnorm.functional.batch_norm(x, *tensors, True, process_group=group)

    shards = draw([(3, 4, 5)] * 2)
    for group in communicator, None, torch.distributed.group.WORLD:
        check(layer, shards, "cpu", world.rank, run=lambda x, *_, group=group: twice(x, group))
    alone = MPI.COMM_WORLD.Split(world.rank)
    check(layer, [shards[world.rank]], "cpu", run=lambda x, *_: twice(x, alone))
    own = [torch.distributed.new_group([rank]) for rank in range(2)][world.rank]
    check(layer, [shards[world.rank]], "cpu", run=lambda x, *_: twice(x, own))


@pytest.mark.parametrize("inside", [True, False])
def test_checkpointing(world, inside):
    (ours, reference), (images, mine) = pair(), batch(world)
    options = {"fullgraph": True, "backend": "aot_eager"}
    if inside:
        y = torch.compile(lambda x: checkpoint(ours, x, use_reentrant=False), **options)(images[mine])
    else:
        y = checkpoint(torch.compile(ours, **options), images[mine], use_reentrant=False)
    loss_of(y).backward()
    loss_of(reference(images)).backward()
    assert_same_gradients(ours, reference, 2)
    assert_same_state(ours, reference)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_checkpointed_graph_runs_twice_before_one_backward(world, compiler):
    ours, reference = pair()
    run = torch.compile(lambda x: checkpoint(ours, x, use_reentrant=False), backend=compiler)
    batches = [batch(world), batch(world)]
    sum(loss_of(run(images[mine])) for images, mine in batches).backward()
    sum(loss_of(reference(images)) for images, _ in batches).backward()
    assert_same_gradients(ours, reference, 2)
    assert_same_state(ours, reference)


@pytest.mark.parametrize("options", [{"momentum": None}, {"momentum": 0.7, "unbiased_running_var": False}])
def test_buffers_move_as_in_eager_mode_even_on_bad_batches(world, options):
    eager = make_layer(4, torch.float16, **options)
    layer = copy.deepcopy(eager)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x = torch.randn(3, 4).half() * (1 + world.rank)
    x[0, 0], x[0, 1] = torch.nan, 60000  # the second channel's variance overflows float16
    for sample in x, x.flip(1), x[:0]:
        eager(sample), run(sample)
        torch.testing.assert_close(layer.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_local_around_and_inside_compiled_code(world):
    (ours, reference), (images, mine) = pair(), batch(world)

    def alone(x):
        with syncnorm.local():
            return ours(x)

    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_matches(compiled(images[mine]), reference(images)[mine])
    with syncnorm.local():
        assert_matches(compiled(images[mine]), reference(images[mine]))
    assert_matches(torch.compile(alone, backend="aot_eager")(images[mine]), reference(images[mine]))


def test_inductor_keeps_two_branches_in_step_on_ranks_of_different_sizes(world):
    def branch(*widths):
        pairs = itertools.pairwise(widths)
        return nn.Sequential(*(nn.Sequential(nn.Conv2d(a, b, 1), make_layer(b)) for a, b in pairs))

    left, right = branch(16, 64, 8), branch(16, 48, 9)
    sides = (4, 40) if world.rank else (40, 4)
    inputs = [torch.randn(2, 16, side, side, requires_grad=True) for side in sides]

    def both(x, y):
        return loss_of(left(x)) + loss_of(right(y))

    compiled = torch.compile(both, fullgraph=True)
    actual, expected = (torch.autograd.grad(run(*inputs), inputs) for run in (compiled, both))
    torch.testing.assert_close(actual, expected)


def test_one_graph_serves_every_instance_of_a_block(world):
    with torch._dynamo.config.patch(error_on_recompile=True):
        for layer in [make_layer(4) for _ in range(3)]:
            run = torch.compile(layer, fullgraph=True, backend="aot_eager")
            check(layer, draw([(3, 4, 5)] * 2), "cpu", world.rank, run=run)
