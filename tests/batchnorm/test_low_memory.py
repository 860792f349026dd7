"""`low_memory()` changes what is kept for backward, and not one bit of any gradient."""

import copy
import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm.batchnorm.activations import FUNCTIONS
from tests.support.marks import slow_except
from tests.support.reference import FLOATS, channels_last, contiguous, make_layer


class Net(nn.Module):
    """A layer, then `use` of its output. It notes the output's memory, to tell whether that was kept."""

    def __init__(self, use=lambda net, y: net.conv(y), **options):
        super().__init__()
        self.layer, self.conv, self.use = make_layer(4, **options), nn.Conv2d(4, 4, 1), use

    def forward(self, x, mask=None):
        y = self.layer(x, None, mask)
        self.memory = weakref.ref(y.untyped_storage())
        return self.use(self, y)


def compare(net, x=None, run=lambda net, x: net(x), backward=torch.Tensor.backward):
    """Asserts equal bits with and without the block. Returns whether the block freed the layer's output."""
    x, results = torch.randn(3, 4, 5, 5) if x is None else x, []
    for block in nullcontext, syncnorm.low_memory:
        model, leaf = copy.deepcopy(net), x.clone().requires_grad_()
        with block():
            loss = run(model, leaf).sin().sum()
        freed = model.memory() is None
        backward(loss)
        results.append(
            [loss, leaf.grad, [parameter.grad for parameter in model.parameters()], model.state_dict()]
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return freed


@pytest.mark.parametrize("arrange", [contiguous, channels_last])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_dtype_and_layout(device, dtype, arrange):
    x = arrange((torch.randn(3, 4, 5, 5, dtype=torch.float64) + 30).to(device, dtype))
    net = Net(lambda net, y: y.square()).to(device, torch.promote_types(dtype, torch.float32))
    assert compare(net.train(), x)
    assert compare(net.eval(), x)


@pytest.mark.parametrize("activation", slow_except(FUNCTIONS, "relu", "silu"))
def test_each_activation(device, activation):
    assert compare(Net(activation=activation).to(device), torch.randn(3, 4, 5, 5, device=device))


def test_a_mask_and_a_strided_input(device):
    mask, x = torch.rand(3, 5, 3, device=device) < 0.7, torch.randn(3, 4, 5, 5, device=device)
    assert compare(Net(activation="relu").to(device), x, lambda net, x: net(x[..., ::2], mask))


FREED = {
    "views": lambda net, y: y.chunk(2, 1)[1].square().sum() + net.conv(y.transpose(2, 3)[1:]).sum(),
    "twice": lambda net, y: net.conv(y) * y,
    "detached": lambda net, y: net.conv(y.detach()) + y,
}
KEPT = {
    "in place": lambda net, y: net.conv(y.relu_()),
    "a view in place": lambda net, y: (y[0].mul_(2), net.conv(y))[1],
    "its data after a write": lambda net, y: net.conv(y.mul_(2).data) + y,
    "its bits": lambda net, y: y.view(torch.int32) * net.conv.bias[0] * 1e-9 + y,
    "negated": lambda net, y: torch._neg_view(y).square() * y.sum(),
}


@pytest.mark.parametrize("use", FREED | KEPT)
def test_uses_of_the_output(use):
    freed = compare(Net((FREED | KEPT)[use]))
    assert freed or use not in FREED


def test_a_residual_keeps_the_output():
    assert compare(Net(lambda net, y: net.conv(net.layer(y.sin(), y.cos()))))


def test_autocast():
    def run(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            return net(net.conv(x))

    assert compare(Net(activation="relu"), run=run)


def test_retain_graph_and_second_derivatives():
    def twice(loss):
        loss.backward(retain_graph=True)
        loss.backward()

    def penalty(net, x):
        return torch.autograd.grad(net(x).tanh().sum(), x, create_graph=True)[0]

    assert compare(Net(activation="relu"), backward=twice)
    compare(Net(activation="relu"), run=penalty)


@pytest.mark.parametrize("changed", ["conv.weight", "layer.weight", "input"])
def test_a_change_before_backward_is_an_error_as_in_torch(changed):
    net, x = Net(), torch.randn(3, 4, 5, 5)
    with syncnorm.low_memory():
        loss = net(x).sum()
    with torch.no_grad():
        (x if changed == "input" else net.get_parameter(changed)).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward(inputs=[net.conv.weight] if changed == "input" else None)


def test_a_bias_or_buffer_that_changes_before_backward_changes_nothing():
    def run(net, x):
        y = net(x)
        with torch.no_grad():
            net.layer.bias.add_(1), net.layer.running_mean.add_(1)
        return y

    assert compare(Net(activation="relu").eval(), run=run)


def counted(function, x, seen):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: seen.append(1) or one.detach(), lambda one: one
    ):
        return function(x)


def inside(function, x):
    with syncnorm.low_memory():
        return function(x)


WRAPPERS = {
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "hooks": partial(counted, seen=[]),
    "block": inside,
}


@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(WRAPPERS)), max_size=3), st.booleans())
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_any_nesting_with_checkpoints_and_hooks(names, whole):
    def run(net, x, names=names):
        function = net if whole else net.layer
        for name in names:
            function = partial(WRAPPERS[name], function)
        return net(function(x) * 2) if whole else net.conv(function(x)) * net(x)

    torch.manual_seed(0)
    net, x = Net(activation="relu"), torch.randn(3, 4, 5, 5)
    compare(net, x, run)
    gradients = [torch.zeros_like(x).copy_(x).requires_grad_() for _ in range(2)]
    run(net, gradients[0]).sum().backward()
    run(net, gradients[1], []).sum().backward()
    torch.testing.assert_close(gradients[0].grad, gradients[1].grad)


def test_the_users_hooks_see_all_that_they_would():
    net, x, with_block, without = Net(), torch.randn(3, 4, 5, 5), [], []
    counted(partial(inside, net), x, with_block), counted(net, x, without)
    assert len(with_block) == len(without) > 0


def test_tensors_without_plain_memory_are_saved_as_they_are():
    assert compare(Net(lambda net, y: torch.eye(3).to_sparse() @ net.conv(y).flatten(1)))


@pytest.mark.parametrize("where", ["outside", "inside"])
def test_compiled_code_is_unharmed(where):
    torch.compiler.reset()
    model, x = nn.Sequential(make_layer(4, activation="relu"), nn.Conv2d(4, 4, 1)), torch.randn(3, 4, 5, 5)
    compiler = partial(torch.compile, fullgraph=True, backend="aot_eager")
    run = partial(inside, compiler(model)) if where == "outside" else compiler(lambda x: inside(model, x))
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x).sin().sum(), model[1].weight) for f in (run, model))
    )


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_the_graph(backward):
    net, x = Net(lambda net, y: net.conv(y).exp()), torch.randn(3, 4, 5, 5)
    memory = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        with syncnorm.low_memory():  # a block that stays open must hold nothing either
            y = net(x)
            if backward:
                y.sum().backward()
            del x, y
            assert memory() is None
    finally:
        gc.enable()
