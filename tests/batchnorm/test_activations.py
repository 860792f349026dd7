"""The fused activations against torch's in float64, on every backend."""

import itertools
import math
import sys

import pytest
import torch
import torch.nn.functional as F

import syncnorm
from syncnorm.batchnorm.activations import FUNCTIONS
from syncnorm.kernels.batchnorm import CURVED, GATED
from tests.support.jobs import run
from tests.support.marks import slow_except
from tests.support.reference import (
    FLOATS,
    TOLERANCE,
    activate,
    assert_matches,
    channels_last,
    check,
    contiguous,
    draw,
    make_layer,
)

ACTIVATIONS = ["relu6", *CURVED]  # test_kernels.py has ReLU and leaky ReLU
SHAPES = [(37, 19), (9, 5, 3), (3, 19, 7, 7), (2, 8, 4, 8), (2, 8, 7, 7), (2, 3, 1100)]


def values_and_slopes(function, s):
    s = s.detach().requires_grad_()
    y = function(s)
    return torch.stack([y.detach(), *torch.autograd.grad(y, s, torch.ones_like(y))]).cpu().double()


def compare(activation, s, device):
    """Our values and slopes, and torch's. The layer's normalization changes no bit."""
    layer = syncnorm.SyncBatchNorm(1, eps=0, affine=False, activation=activation, dtype=s.dtype).eval()
    s = torch.cat([s, s.new_zeros(-len(s) % 8)]).view(1, 1, -1)
    expected = values_and_slopes(lambda s: activate(layer, s), s.double())
    return values_and_slopes(layer.to(device), s.to(device)).view(2, -1), expected.view(2, -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_value_and_slope_from_the_kinks_to_the_far_tails(device, activation, dtype):
    kinks = torch.tensor([-3, 3, 6, 1e-30], dtype=dtype)
    far = torch.cat([torch.linspace(80, 110, 61), torch.linspace(700, 760, 61), torch.logspace(-30, 38, 69)])
    parts = torch.linspace(-25, 25, 20001), kinks, kinks.nextafter(0 * kinks), kinks.nextafter(2 * kinks)
    s = torch.cat([*parts, far, -far, torch.zeros(1)]).to(dtype)
    actual, expected = compare(activation, s, device)
    torch.testing.assert_close(actual, expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype] / 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_and_infinities_give_what_torch_gives(device, activation, dtype):
    actual, expected = compare(activation, torch.tensor([math.nan, -math.inf, math.inf], dtype=dtype), device)
    if activation in (
        "relu6",
        "hardswish",
    ):  # torch's vector and scalar loops disagree; this is the scalar one
        expected[1, 0] = 1
    torch.testing.assert_close(actual[:, :3], expected[:, :3], rtol=0, atol=0, equal_nan=True)


def check_layer(device, activation, dtype, residual, masked, shapes):
    for shape, arrange, training in itertools.product(shapes, [contiguous, channels_last], [True, False]):
        layer = make_layer(shape[1], torch.promote_types(dtype, torch.float32), activation=activation)
        layer.weight.data *= 3  # to reach ReLU6's cap
        shards = draw([shape], dtype, residual=residual, masked=masked)
        check(layer.train(training), shards, device, arrange=arrange)


@pytest.mark.parametrize("fused", [False, True], ids=["alone", "residual and mask"])
@pytest.mark.parametrize("activation", ["relu6", "silu"])
def test_a_gate_and_a_curve_in_training_and_evaluation(device, activation, fused):
    check_layer(
        device, activation, torch.float32, fused, fused, SHAPES[2:4] if activation in GATED else SHAPES
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_dtype_and_fusion(device, activation, dtype):
    for residual, masked in itertools.product([False, True], repeat=2):
        check_layer(device, activation, dtype, residual, masked, SHAPES)


@pytest.mark.parametrize("activation", slow_except(ACTIVATIONS, "hardswish"))
def test_int8_is_activated_before_it_is_rounded(device, activation):
    x = torch.arange(-128, 128, dtype=torch.int8).view(1, 1, -1)
    layer = syncnorm.SyncBatchNorm(1, eps=0, activation=activation).eval()
    layer.weight.data[0], layer.bias.data[0] = 1.25, 0.375
    expected = activate(layer, x.double() * 1.25 + 0.375).clamp(-128, 127).round().to(torch.int8)
    assert torch.equal(layer.to(device)(x.to(device)).cpu(), expected)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_second_derivatives_by_every_input(activation, training):
    layer = make_layer(4, torch.float64, activation=activation).train(training)
    x, residual, dy = (3 * torch.randn(5, 4, 3, dtype=torch.float64, requires_grad=True) for _ in range(3))
    inputs = [x, residual, layer.weight, layer.bias]

    def derivatives(y):
        first = torch.autograd.grad(y, inputs, dy, create_graph=True)
        loss = sum(gradient.sin().sum() for gradient in first)
        return *first, *torch.autograd.grad(loss, [dy, *inputs], materialize_grads=True)

    buffers = layer.running_mean.clone(), layer.running_var.clone()
    s = F.batch_norm(x, *buffers, layer.weight, layer.bias, training) + residual
    for actual, expected in zip(
        derivatives(layer(x, residual)), derivatives(activate(layer, s)), strict=True
    ):
        assert_matches(actual, expected, tolerance=1e-11)


def test_batched_gradients_of_a_curve():
    layer, x, dys = (
        make_layer(4, activation="silu"),
        torch.randn(5, 4, requires_grad=True),
        torch.randn(3, 5, 4),
    )
    y = layer(x)
    looped = torch.stack([torch.autograd.grad(y, x, dy, retain_graph=True)[0] for dy in dys])
    torch.testing.assert_close(torch.autograd.grad(y, x, dys, is_grads_batched=True)[0], looped)


@pytest.mark.parametrize("activation", ["relu6", "silu"])
def test_a_residual_in_another_layout_under_torch_compile(activation):
    layer = make_layer(4, activation=activation)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for training in True, False:
        shards = draw([(3, 4, 5, 5)], residual=True, masked=True)
        check(layer.train(training), shards, "cpu", arrange_others=channels_last, run=run)


def test_a_curves_residual_may_not_change_before_backward():
    x, residual = torch.randn(2, 5, 4, requires_grad=True).clone().unbind()
    residual = residual.clone()
    y = make_layer(4, activation="silu")(x, residual, torch.ones(5, dtype=torch.bool))
    residual += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_every_activation_of_the_layer_has_a_kernel():
    assert set(FUNCTIONS) == {*GATED, *CURVED}


@pytest.mark.slow
def test_processors_without_avx512():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "--backends=cpu",
        "-k",
        "float32 and not every",
    ]
    done = run(command, env={"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"})
    assert done.returncode == 0, done.stdout
