"""Nestings of activation checkpoints and `local()`: a recomputed call is as its first run was, or refused.

A program is a list of steps. A step is a layer's number, or a wrapper's name followed by more steps.
"""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from mpi4py import MPI
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import syncnorm
from tests.support.checkpointing import WithoutContext
from tests.support.reference import assert_matches, make_layer

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
]

ROWS = 4  # on each rank
MODES = ["checkpoint", "reentrant"]


@pytest.fixture(autouse=True)
def _two_ranks(world):
    if world.size != 2:
        pytest.skip("two ranks tell a local call from a synchronized one")


def gradient(body, x):
    """As in a gradient penalty: a backward runs, and recomputes, in the middle of a forward."""
    with torch.enable_grad():
        x = x if x.requires_grad else x.detach().requires_grad_()
        return x + torch.autograd.grad(body(x).sin().sum(), x, create_graph=True)[0].tanh()


def saliency(body, x):
    """The same through `backward()`, which reentrant checkpoints need."""
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        body(leaf).sin().sum().backward()
    return x * leaf.grad.cos()


def local(body, x):
    with syncnorm.local():
        return body(x)


def offloaded(body, x):
    with torch.autograd.graph.save_on_cpu():
        return body(x)


COMPUTING = {"gradient": gradient, "saliency": saliency}
WRAPPERS = COMPUTING | {
    "local": local,
    "offloaded": offloaded,
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "selective": partial(
        checkpoint,
        use_reentrant=False,
        context_fn=partial(
            create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE
        ),
    ),
    "compiled": lambda body, x: torch.compile(body, backend="aot_eager")(x),
    "without_context": WithoutContext.apply,
}


def run(layers, steps, x):
    for step in steps:
        if isinstance(step, int):
            x = x + layers[step](x).sin()
        else:
            x = WRAPPERS[step[0]](partial(run, layers, step[1:]), x)
    return x


def run_reference(layers, steps, x, rank, alone=False):
    """On all ranks' rows, with no checkpoints. The buffers follow those of `rank`."""
    for step in steps:
        if isinstance(step, int):
            layer, parts = layers[step], x.split(ROWS if alone else len(x))
            results = [
                layer(part)
                if not alone or index == rank
                else F.batch_norm(part, None, None, layer.weight, layer.bias, True)
                for index, part in enumerate(parts)
            ]
            x = x + torch.cat(results).sin()
        else:
            body = partial(run_reference, layers, step[1:], rank=rank, alone=alone or step[0] == "local")
            x = COMPUTING[step[0]](body, x) if step[0] in COMPUTING else body(x)
    return x


def in_a_block(loss):
    with syncnorm.local():
        loss.backward()


def on_another_thread(loss):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loss.backward).result()


def twice(loss):
    (loss / 4).backward(retain_graph=True)
    in_a_block(loss * 3 / 4)


BACKWARDS = [torch.Tensor.backward, in_a_block, on_another_thread, twice]


CHECKPOINTS = [*MODES, "selective", "without_context"]


def checkpoints_within_a_block(steps, state=None):
    """Whether a checkpoint begins between some layer and the innermost `local()` around it."""
    for step in steps:
        if isinstance(step, int):
            if state == "checkpointed":
                return True
        else:
            inner = "checkpointed" if state and step[0] in CHECKPOINTS else state
            if checkpoints_within_a_block(step[1:], "local" if step[0] == "local" else inner):
                return True
    return False


def check(world, program, *arguments, **options):
    if not checkpoints_within_a_block(program):
        return compare(world, program, *arguments, **options)
    with pytest.raises(RuntimeError, match=r"Enter local\(\) inside the checkpointed function"):
        compare(world, program, *arguments, **options)


def compare(world, program, backward=torch.Tensor.backward, device="cpu", frozen=False, **options):
    ours = nn.ModuleList(make_layer(3, torch.float64, **options) for _ in range(2)).requires_grad_(not frozen)
    reference = nn.ModuleList(nn.BatchNorm1d(3, dtype=torch.float64, **options) for _ in ours)
    reference.load_state_dict(ours.state_dict())
    whole = torch.randn(ROWS * world.size, 3, 5, dtype=torch.float64, requires_grad=True)
    mine = slice(ROWS * world.rank, ROWS * (world.rank + 1))
    x = whole.detach()[mine].to(device).requires_grad_()

    y, expected = run(ours.to(device), program, x), run_reference(reference, program, whole, world.rank)
    backward(y.sin().sum())
    expected.sin().sum().backward()

    # Every exchange comes before the first assertion, so that a failure on one rank stalls no other.
    gradients = [
        (MPI.COMM_WORLD.allreduce(actual.grad.cpu()), wanted.grad)
        for actual, wanted in zip(ours.parameters(), reference.parameters(), strict=True)
        if wanted.grad is not None and not frozen
    ]
    buffers = zip(ours.buffers(), reference.buffers(), strict=True)
    for actual, wanted in (y, expected[mine]), (x.grad, whole.grad[mine]), *gradients, *buffers:
        assert_matches(actual.double(), wanted.double(), str(program), tolerance=1e-10)


@pytest.mark.parametrize("backward", BACKWARDS)
@pytest.mark.parametrize("inner", MODES)
@pytest.mark.parametrize("outer", MODES)
def test_a_checkpoint_that_synchronizes_and_holds_a_local_checkpoint(world, device, outer, inner, backward):
    alone = (inner, ("local", 0))
    for steps in (0, alone), (alone, 0), (0, alone, (inner, 0)), (0, ("local", (inner, 0))):
        check(world, [(outer, *steps)], backward, device)


def random_program(generator, wrappers, depth):
    steps = []
    for _ in range(generator.randint(1, 2 + (depth > 2))):
        if depth and generator.random() < 0.65:
            name = generator.choice(wrappers)
            # torch refuses `autograd.grad` through a reentrant checkpoint.
            inside = ["checkpoint", "local"] if name == "gradient" else wrappers
            if name == "local" and generator.random() < 0.8:  # or most programs would be refused
                inside = [wrapper for wrapper in inside if wrapper not in MODES]
            steps.append((name, *random_program(generator, inside, depth - 1)))
        else:
            steps.append(generator.randrange(2))
    return steps


# Every rank must run the same examples, even after a failure, which Hypothesis does not promise.
@pytest.mark.parametrize("seed", range(30))
def test_random_nestings(world, seed):
    program = random_program(random.Random(seed), [*MODES, "local"], depth=4)
    check(world, program, BACKWARDS[seed % len(BACKWARDS)])


@pytest.mark.parametrize("seed", range(20))
def test_random_nestings_that_take_gradients_inside(world, seed):
    program = random_program(random.Random(seed), ["checkpoint", "local", "gradient"], depth=3)
    check(world, [("checkpoint", *program)], BACKWARDS[seed % len(BACKWARDS)])


@pytest.mark.parametrize("inner", MODES)
@pytest.mark.parametrize("outer", MODES)
def test_a_backward_inside_a_checkpoint(world, outer, inner):
    for steps in (
        [0, ("saliency", (inner, ("local", 0)), (inner, 0)), 0],
        [0, ("local", ("saliency", (inner, 0))), 0],
    ):
        check(world, [(outer, *steps)], frozen=True)


@pytest.mark.parametrize("wrapper", ["selective", "offloaded"])
def test_other_modes_and_hooks(world, wrapper):
    check(world, [("checkpoint", 0, ("local", (wrapper, 0)), 0)])
    check(world, [(wrapper, 0, ("local", ("checkpoint", 0)), 0)])
    check(world, [("local", ("checkpoint", (wrapper, 0), 1)), 0])


@pytest.mark.parametrize("mode", MODES)
def test_forwards_on_two_threads_share_one_backward(world, mode):
    layer, x = make_layer(3, torch.float64), torch.randn(ROWS, 3).double() * (1 + world.rank)
    x.requires_grad_()
    losses = []
    # Each new thread numbers its autograd nodes from 0.
    for program in [(mode, ("local", 0))], [(mode, 0)]:
        with ThreadPoolExecutor(1) as thread:
            losses.append(thread.submit(run, [layer], program, x).result().sin().sum())
    sum(losses).backward()
    plain = run([layer], [("local", 0)], x).sin().sum() + run([layer], [0], x).sin().sum()
    assert_matches(x.grad, *torch.autograd.grad(plain, x))


@pytest.mark.parametrize("outer", MODES)
def test_one_rank_recomputes_nested_checkpoints_by_itself(world, outer):
    layer, x = make_layer(3, torch.float64), torch.randn(ROWS, 3, dtype=torch.float64, requires_grad=True)
    if world.rank == 0:
        program = [(outer, ("local", 0), ("reentrant", ("checkpoint", ("local", 0)), ("local", 0)))]
        on_another_thread(run([layer], program, x).sin().sum())
        assert_matches(x.grad, *torch.autograd.grad(run([layer], [("local", 0, 0, 0)], x).sin().sum(), x))
    check(world, [0])


def test_another_librarys_checkpointing_is_right_or_refused(world):
    check(world, [("without_context", 0, 1)], frozen=True)
    check(world, [("without_context", ("local", 0), 1)], frozen=True)
    check(world, [("local", ("without_context", 0))], frozen=True)


@pytest.mark.parametrize("mode", MODES)
def test_local_forwards_through_a_checkpoint_leave_synchronized_training_alone(world, mode):
    layer, x = make_layer(3, torch.float64), torch.randn(ROWS, 3).double() * (1 + world.rank)
    x.requires_grad_()
    (expected,) = torch.autograd.grad(run([layer], [0], x).sin().sum(), x)
    for probes in 1, 100:
        loss, x.grad = run([layer], [(mode, 0)], x).sin().sum(), None
        kept = [run([layer], [("local", (mode, 0))], x) for _ in range(probes if world.rank == 0 else 0)]
        if probes > 1:  # past the most blocks that a layer tells apart
            loss = run([layer], [(mode, 0)], x).sin().sum()
        loss.backward()
        assert_matches(x.grad, expected)
        if kept:
            with pytest.raises(RuntimeError, match=r"local\(\)"):
                kept[0].sum().backward()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_the_graph(world, mode, backward):
    layer, x = make_layer(3), torch.randn(ROWS, 3, requires_grad=True)
    seen = weakref.ref(x)
    gc.disable()
    try:
        with syncnorm.local():  # a block that stays open must hold nothing either
            y = run([layer], [(mode, ("local", 0, 0))], x)
            if backward:
                y.sum().backward()
            del x, y
            assert seen() is None
    finally:
        gc.enable()


class TestCompiled:
    @pytest.fixture(autouse=True)
    def _fresh_compiler(self):
        torch.compiler.reset()

    def test_a_graph_that_recomputes_inside_checkpoints(self, world):
        graph = ("compiled", ("checkpoint", 0))
        for mode, backward in zip(MODES, (in_a_block, on_another_thread), strict=True):
            for program in [(mode, graph, ("local", ("compiled", 0)), graph)], [("local", graph)]:
                # Such a graph saves the buffers, which autograd refuses after a second call.
                check(world, program, backward, track_running_stats=False)

    @pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
    def test_blocks_and_checkpoints_inside_compiled_code(self, world):
        check(world, [("compiled", ("checkpoint", 0, ("checkpoint", ("local", 0))))])
        check(world, [("checkpoint", 0, ("compiled", ("checkpoint", ("local", 0))))])

    @pytest.mark.slow
    def test_compiled_autograd_is_right_or_refused(self, world):
        def backward(loss):
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()

        check(world, [("local", ("checkpoint", 0))], backward)
        check(world, [("local", ("reentrant", 0))], backward)
        check(world, [("checkpoint", ("local", 0), 0)], backward)
