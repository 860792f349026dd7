"""Checkpointed and compiled runs against plain eager ones. A wrong draw changes the gradients."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from syncnorm import BinaryLinear
from tests.support.checkpointing import WithoutContext

MODES = [False, True]


def plain(function, x):
    return function(x)


def region(reentrant, **options):
    return partial(checkpoint, use_reentrant=reentrant, **options)


def make_model():
    layers = [BinaryLinear(16, 16, ratio=0.5), nn.Tanh(), BinaryLinear(16, 16, ratio=0.75), nn.Tanh()]
    return nn.Sequential(*layers).double()


def once(model, x, outer, inner):
    """Each layer runs once, in regions of different depths."""
    return outer(lambda x: model[2:](inner(model[:2], x.sin())), x).sum()


def train(model, loss_of, steps=2):
    results = []
    for step in range(steps):
        model[0].ratio = 0.5 + step / 8
        x = torch.linspace(-1, 1, 48, dtype=torch.float64).view(3, 16).to(model[0].weight.device)
        x.requires_grad_()
        model.zero_grad()
        loss = loss_of(model, x)
        loss.backward()
        results.append([loss, x.grad, [parameter.grad for parameter in model.parameters()]])
    return results, model.state_dict()


def assert_trains_like_eager(loss_of, eager=None, device="cpu", steps=2):
    model = make_model().to(device)
    expected = train(copy.deepcopy(model), eager or partial(once, outer=plain, inner=plain), steps)
    torch.testing.assert_close(train(model, loss_of, steps), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("inner", [None, *MODES])
def test_checkpointing_redraws_the_same(outer, inner):
    inside = plain if inner is None else region(inner)
    assert_trains_like_eager(partial(once, outer=region(outer, preserve_rng_state=False), inner=inside))


@pytest.mark.parametrize("reentrant", MODES)
def test_checkpointing_on_each_backend(device, reentrant):
    def loss_of(model, x, wrap):
        return wrap(model[2:], wrap(model[:2], x)).sum()

    assert_trains_like_eager(partial(loss_of, wrap=region(reentrant)), partial(loss_of, wrap=plain), device)


@pytest.mark.parametrize("reentrant", MODES)
def test_repeated_backwards_after_the_ratio_has_changed(reentrant):
    def repeated(model, x, wrap):
        model(x)
        loss = wrap(model, x).sum()
        model[0].ratio = 1
        with torch.no_grad():
            wrap(model.eval(), x)
        model.train()
        loss.backward(retain_graph=True)
        return loss

    assert_trains_like_eager(partial(repeated, wrap=region(reentrant)), partial(repeated, wrap=plain))


def twice(model, x, wrap):
    return (wrap(lambda x: model(model(x)), x) * wrap(model, x)).sum()


def then_outside(model, x, wrap):
    return model(wrap(model, x)).sum()


def interleaved(model, x, wrap):
    first = wrap(model, x).sum()
    first.backward(retain_graph=True)
    return first + wrap(model, x).sum()


@pytest.mark.parametrize("wrap", [*map(region, MODES), WithoutContext.apply])
@pytest.mark.parametrize("loss_of", [twice, then_outside, interleaved])
def test_several_random_forwards_for_one_backward_are_refused(wrap, loss_of):
    if wrap == WithoutContext.apply and loss_of is interleaved:
        pytest.skip("it cannot run backward twice")
    with pytest.raises(RuntimeError, match="one training forward for each backward"):
        train(make_model(), partial(loss_of, wrap=wrap))


@pytest.mark.parametrize("reentrant", MODES)
def test_any_number_of_forwards_where_nothing_is_random(reentrant):
    def all_binary(model, x, wrap):
        model[0].ratio = model[2].ratio = 1
        return twice(model, x, wrap)

    assert_trains_like_eager(partial(all_binary, wrap=region(reentrant)), partial(all_binary, wrap=plain))


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_selective_checkpointing(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    assert_trains_like_eager(partial(once, outer=region(False, context_fn=contexts), inner=plain))


def test_other_saved_tensor_hooks_inside_a_region():
    def hooked(function, x):
        with torch.autograd.graph.save_on_cpu():
            return function(x)

    assert_trains_like_eager(partial(once, outer=region(False), inner=hooked))


def test_another_librarys_checkpointing():
    wrapper = pytest.importorskip("fairscale.nn.checkpoint").checkpoint_wrapper

    def loss_of(model, x):
        return wrapper(nn.Sequential(model))(x).sum()

    assert_trains_like_eager(loss_of, lambda model, x: model(x).sum())


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield partial(torch.compile, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()


@pytest.mark.parametrize("backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
class TestCompiled:
    def test_each_call_in_a_graph_draws_anew(self, compiler, backend_name):
        eager = partial(twice, wrap=plain)
        assert_trains_like_eager(compiler(eager, backend=backend_name), eager)

    @pytest.mark.parametrize("reentrant", MODES)
    def test_regions_inside_a_graph(self, compiler, backend_name, reentrant):
        compiled = compiler(lambda model, x: region(reentrant)(model, x.sin()).sum(), backend=backend_name)
        assert_trains_like_eager(compiled)

    @pytest.mark.parametrize("reentrant", MODES)
    def test_a_graph_inside_a_region(self, compiler, backend_name, reentrant):
        compiled = compiler(lambda model, x: model(x.sin()), backend=backend_name)
        assert_trains_like_eager(lambda model, x: region(reentrant)(partial(compiled, model), x).sum())


def test_ratios_and_other_layers_reuse_one_graph(compiler):
    counter = CompileCounter()
    compiled = compiler(lambda model, x: model(x).sum(), backend=counter)
    for _ in range(2):
        assert_trains_like_eager(compiled, lambda model, x: model(x).sum(), steps=5)
    assert counter.frame_count == 1


def test_compiled_autocast_and_evaluation(compiler):
    layer, x = BinaryLinear(16, 16, ratio=0.5).eval(), torch.randn(3, 16)
    results = []
    for module in layer, compiler(layer):
        with torch.autocast("cpu"):
            y = module(x)
        results.append([y, *torch.autograd.grad(y.sum(), layer.weight)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", MODES)
def test_a_forward_that_had_no_backward_is_forgotten_at_the_next_step_or_refusal(reentrant):
    model, x = make_model(), torch.ones(2, 16, dtype=torch.float64, requires_grad=True)

    def loss_after_a_step():
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(0.9)
        return region(reentrant)(model, x).sum()

    loss_after_a_step()
    loss_after_a_step().backward(retain_graph=True)
    loss_after_a_step()
    with pytest.raises(RuntimeError, match="several forwards"):
        region(reentrant)(model[2:], x).sum().backward()
    twin = copy.deepcopy(model[2:])
    x.grad = None
    region(reentrant)(model[2:], x).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(twin(x).sum(), x)[0])
