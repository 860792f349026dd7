"""Checkpointed and compiled runs against plain eager ones. A wrong draw changes the gradients."""

import copy
import gc
import weakref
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


def reused(model, x, outer, inner):
    """Several regions, several calls in a region, equal inputs, and calls outside any region."""

    def nest(x):
        return model(inner(lambda x: model(model(x)), x.sin()) + inner(model, x))

    return (outer(nest, x) * model(x) + outer(model, x) * outer(model, x).cos()).sum()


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
    expected = train(copy.deepcopy(model), eager or partial(reused, outer=plain, inner=plain), steps)
    torch.testing.assert_close(train(model, loss_of, steps), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("inner", [None, *MODES])
def test_checkpointing_redraws_the_same(outer, inner):
    inside = plain if inner is None else region(inner)
    assert_trains_like_eager(partial(reused, outer=region(outer, preserve_rng_state=False), inner=inside))


@pytest.mark.parametrize("reentrant", MODES)
def test_checkpointing_on_each_backend(device, reentrant):
    def loss_of(model, x, wrap):
        return wrap(model, wrap(model, x)).sum()

    assert_trains_like_eager(partial(loss_of, wrap=region(reentrant)), partial(loss_of, wrap=plain), device)


@pytest.mark.parametrize("reentrant", MODES)
def test_interleaved_and_repeated_backwards(reentrant):
    def pipeline(model, x, wrap):
        first, second = wrap(model, x).sum(), wrap(model, x).sum()
        model[0].ratio = 1
        first.backward(retain_graph=True)
        third = wrap(model, x).sum()
        second.backward()
        return first + third

    assert_trains_like_eager(partial(pipeline, wrap=region(reentrant)), partial(pipeline, wrap=plain))


def test_a_gradient_taken_inside_a_region():
    def penalized(model, x, wrap):
        def inside(x):
            (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return model(gradient)

        return wrap(inside, x).sum()

    assert_trains_like_eager(partial(penalized, wrap=region(False)), partial(penalized, wrap=plain))


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_selective_checkpointing(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    assert_trains_like_eager(partial(reused, outer=region(False, context_fn=contexts), inner=plain))


def test_other_saved_tensor_hooks_inside_a_region():
    def hooked(function, x):
        with torch.autograd.graph.save_on_cpu():
            return function(x)

    assert_trains_like_eager(partial(reused, outer=region(False), inner=hooked))


def test_another_librarys_checkpointing():
    wrapper = pytest.importorskip("fairscale.nn.checkpoint").checkpoint_wrapper

    def loss_of(model, x):
        wrapped = wrapper(nn.Sequential(model, model))
        return wrapped(wrapped(x)).sum()

    assert_trains_like_eager(loss_of, lambda model, x: model(model(model(model(x)))).sum())


def test_unknown_checkpointing_is_right_or_refused():
    assert_trains_like_eager(
        lambda model, x: WithoutContext.apply(model, x).sum(), lambda model, x: model(x).sum()
    )
    with pytest.raises(RuntimeError, match="several forwards"):
        train(make_model(), partial(twice, wrap=WithoutContext.apply))


@pytest.mark.parametrize("reentrant", MODES)
def test_the_log_does_not_keep_a_graph_alive(reentrant):
    gc.disable()
    try:
        x = torch.ones(2, 16, dtype=torch.float64, requires_grad=True)
        seen = weakref.ref(x)
        region(reentrant)(make_model(), x).sum().backward()
        del x
        assert seen() is None
    finally:
        gc.enable()


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield partial(torch.compile, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()


def twice(model, x, wrap):
    return (wrap(lambda x: model(model(x)), x) * wrap(model, x)).sum()


@pytest.mark.parametrize("backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
class TestCompiled:
    @pytest.mark.parametrize("reentrant", [None, *MODES])
    def test_regions_inside_a_graph(self, compiler, backend_name, reentrant):
        wrap = plain if reentrant is None else region(reentrant)
        compiled = compiler(lambda model, x: twice(model, x, wrap), backend=backend_name)
        assert_trains_like_eager(
            lambda model, x: compiled(model, x) * compiled(model, x),
            lambda model, x: twice(model, x, plain) * twice(model, x, plain),
        )

    @pytest.mark.parametrize("reentrant", MODES)
    def test_a_graph_inside_regions(self, compiler, backend_name, reentrant):
        compiled = compiler(lambda model, x: model(region(False)(model, x)), backend=backend_name)
        assert_trains_like_eager(
            lambda model, x: twice(partial(compiled, model), x, region(reentrant)),
            lambda model, x: twice(lambda x: model(model(x)), x, plain),
        )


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
