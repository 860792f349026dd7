"""The layer as torch's stand-in: its arguments, autograd, and bad input."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from syncnorm import LocalResponseNorm
from syncnorm.functional import local_response_norm
from tests.lrn.reference import STRONG, check, reference, results
from tests.support.reference import assert_matches, channels_last, contiguous


def test_torchs_module_samples(device):
    from torch.testing._internal.common_modules import module_db

    (info,) = (info for info in module_db if info.module_cls is nn.LocalResponseNorm)
    samples = info.module_inputs_func(info, device, torch.float64, requires_grad=False, training=True)
    assert len(samples) >= 3
    for sample in samples:
        (x,), made = sample.forward_input.args, sample.constructor_input
        dy = torch.randn_like(x)
        ours, theirs = (
            results(kind(*made.args, **made.kwargs), x, dy) for kind in (LocalResponseNorm, info.module_cls)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-13, atol=1e-13)


def test_copies_keep_every_argument():
    layer, x = (
        LocalResponseNorm(np.int64(4), 0.5, 0.6, 2, mode="within", window="caffe"),
        torch.randn(2, 3, 6, 6),
    )
    assert isinstance(layer, nn.LocalResponseNorm) and not layer.state_dict()
    assert repr(layer) == "LocalResponseNorm(4, alpha=0.5, beta=0.6, k=2, mode='within', window='caffe')"
    for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_matches(twin(x), reference(x.double(), 4, 0.5, 0.6, 2, mode="within", window="caffe"))


def test_changed_attributes_take_effect_and_are_checked():
    layer, x = LocalResponseNorm(5), torch.randn(2, 6, 4)
    layer(x)
    layer.size, layer.alpha = 3, 2.0
    assert_matches(layer(x), reference(x.double(), 3, 2.0))
    layer.k = 0
    with pytest.raises(ValueError, match="k must be positive"):
        layer(x)


@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("mode", ["across", "within"])
def test_only_the_input_is_saved_and_nothing_is_copied(device, layout, mode):
    x, saved = layout(torch.randn(2, 8, 7, 7, device=device)).requires_grad_(), []
    dy = torch.randn_like(x)
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        torch.autograd.grad(local_response_norm(x, 5, mode=mode), x, dy)
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr()]
    assert not {"aten::copy_", "aten::mul", "aten::pow"} & {event.name for event in profile.events()}


def test_the_output_may_be_changed_in_place_but_not_the_input():
    x = torch.randn(2, 6, 5, dtype=torch.float64)
    check(
        x, 5, function=lambda x, *arguments, **options: local_response_norm(x, *arguments, **options).add_(0)
    )
    hidden = x.requires_grad_() * 2
    y = local_response_norm(hidden, 5)
    hidden.relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(("mode", "window", "size"), [("across", "torch", 4), ("within", "caffe", 2)])
def test_first_second_forward_and_batched_derivatives(mode, window, size):
    layer = LocalResponseNorm(size, **STRONG, mode=mode, window=window)
    x = torch.randn(2, 5, 2, 3, dtype=torch.float64, requires_grad=True)
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(layer, x, check_fwd_over_rev=True, **options)


def test_a_gradient_penalty(device):
    def penalty(function, x):
        x = x.detach().requires_grad_()
        (dx,) = torch.autograd.grad(function(x, 5, **STRONG).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)[0]

    x = torch.randn(2, 7, 3, 3, device=device)
    assert_matches(penalty(local_response_norm, x), penalty(reference, x.cpu().double()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_repeated_calls(device, reentrant):
    layer, gradients = LocalResponseNorm(5, **STRONG), []
    x = torch.randn(2, 7, 3, 3, device=device, requires_grad=True)
    for run in layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant):
        x.grad = None
        run(run(x) * 3).square().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_keeps_the_dtype(device, dtype):
    x = torch.randn(2, 7, 3, 3, device=device, dtype=dtype)
    with torch.autocast(device.type, torch.bfloat16):
        check(x, 5)


def test_inference_mode_and_another_default_device():
    x = torch.randn(2, 7, 3)
    with torch.inference_mode(), torch.device("meta"):
        y = local_response_norm(x, 3, **STRONG)
    assert torch.equal(y, check(x, 3)[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size must be at least 1, not 0"),
        ({"size": -3}, ValueError, "size must be at least 1"),
        ({"size": 5.0}, TypeError, "size must be an integer"),
        ({"size": (5, 5)}, TypeError, "size must be an integer"),
        ({"k": 0, "alpha": 0}, ValueError, "k must be positive"),
        ({"k": 0}, ValueError, "k=0"),
        ({"k": -1}, ValueError, "k=-1"),
        ({"k": math.nan}, ValueError, "k=nan"),
        ({"alpha": -1e-4}, ValueError, "alpha=-0.0001"),
        ({"alpha": math.inf}, ValueError, "alpha=inf"),
        ({"alpha": "1e-4"}, TypeError, "alpha must be a number"),
        ({"k": torch.ones((), requires_grad=True)}, TypeError, "k must be a number"),
        ({"beta": math.nan}, ValueError, "beta must lie within"),
        ({"mode": "ACROSS_CHANNELS"}, ValueError, "mode must be 'across' or 'within'"),
        ({"window": "onnx"}, ValueError, "window must be 'torch' or 'caffe'"),
    ],
    ids=str,
)
def test_bad_arguments(options, error, message):
    options = {"size": 5} | options
    with pytest.raises(error, match=message):
        LocalResponseNorm(**options)
    with pytest.raises(error, match=message):
        local_response_norm(torch.ones(1, 2, 3), **options)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.ones(4, 3), {}, ValueError, r"3 or more dimensions, not \(4, 3\)"),
        (torch.ones(4, 3), {"beta": 0}, ValueError, "3 or more dimensions"),
        (torch.ones(1, 2, 2, 2, 2, 2), {"mode": "within"}, ValueError, "at most 3 spatial axes"),
        (torch.ones(1, 2, 3, dtype=torch.uint8), {}, TypeError, "not torch.uint8"),
        (torch.ones(1, 2, 3, dtype=torch.complex64), {}, TypeError, "not torch.complex64"),
        (torch.ones(1, 2, 3).to_sparse(), {}, TypeError, "dense"),
        (np.ones((1, 2, 3)), {}, TypeError, "must be a tensor, not ndarray"),
        (torch.ones(1, 2, 3), {"k": 1e-50}, ValueError, "outside the range of float32"),
        (torch.ones(1, 2, 3), {"k": 1e-30, "beta": 2}, ValueError, "outside the range of float32"),
        (torch.ones(1, 2, 3), {"alpha": 1e40}, ValueError, "outside the range of float32"),
    ],
)
def test_bad_input(x, options, error, message):
    with pytest.raises(error, match=message):
        local_response_norm(x, 5, **options)


def test_a_saved_input_that_comes_back_changed_is_refused():
    x = torch.randn(2, 6, 5, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor[:1], lambda tensor: tensor):
        y = local_response_norm(x, 5)
    with pytest.raises(RuntimeError, match="another shape"):
        y.sum().backward()
