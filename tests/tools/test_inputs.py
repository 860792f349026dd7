"""Whatever torch's layer accepts, ours accepts, with the same results."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import syncnorm
from tests.conversion.models import assert_same, images, scramble, with_twin


def pair(**options):
    return with_twin(scramble(nn.BatchNorm2d(3, **options)))


def step(layer, x, dy):
    x = x.detach().requires_grad_()
    y = layer(x)
    return y, torch.autograd.grad(y, [x, *layer.parameters()], dy), layer.state_dict()


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", ["MetaTensor", "Tagged", "Image"])
def test_a_tensor_subclass_before_an_in_place_relu(device, kind, training, fuse):
    from monai.data import MetaTensor
    from torchvision.tv_tensors import Image

    wrap = {"MetaTensor": lambda x: MetaTensor(x, meta={"patient": 7}), "Tagged": Tagged, "Image": Image}[
        kind
    ]
    layers = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.BatchNorm2d(3)
    x, results = images().to(device), []
    for model in with_twin(scramble(nn.Sequential(*layers)).to(device).train(training), fuse=fuse):
        y = model(wrap(x))
        gradients = torch.autograd.grad(y.sin().sum(), list(model.parameters()))
        results.append((type(y), getattr(y, "meta", {}).get("patient"), y, gradients, model.state_dict()))
    assert results[0][:2] == results[1][:2]
    torch.testing.assert_close(results[0][2:], results[1][2:], rtol=1e-10, atol=1e-10)


def test_a_tensor_subclass_in_the_other_layers():
    x = images()
    for layer in syncnorm.LocalResponseNorm(3, alpha=1.0), syncnorm.BinaryConv2d(3, 3, 1).double():
        y, dx, _ = step(nn.Sequential(layer, nn.ReLU(inplace=True)), Tagged(x), x)
        assert type(y) is Tagged
        torch.testing.assert_close((y, dx), step(nn.Sequential(layer, nn.ReLU()), x, x)[:2])


def test_a_subclass_that_implements_its_own_operators():
    (ours, twin), x, other = pair(track_running_stats=False), images(), images()
    y = ours(TwoTensor(x, other))
    torch.testing.assert_close((y.a, y.b), (twin(x), twin(other)))


def negated(x):
    return torch._neg_view(-x)


def strided(x):
    return torch.stack([x, x + 1], -1)[..., 0]


ODD = st.sampled_from([torch.clone, negated, strided])
ROLES = "x", "dy", "weight", "bias", "running_mean", "running_var", "num_batches_tracked"


@given(st.fixed_dictionaries(dict.fromkeys(ROLES, ODD)), st.booleans(), st.sampled_from([0.1, None]))
def test_negative_bits_and_strides_in_any_role(device, forms, training, momentum):
    torch.manual_seed(0)
    ours, twin = (layer.to(device).train(training) for layer in pair(momentum=momentum))
    x, dy = images().to(device), images().to(device)
    torch.testing.assert_close(step(ours, x, dy), step(twin, x, dy))  # must not vouch for the next call
    for name, tensor in ours.state_dict().items():
        odd = forms[name](tensor)
        setattr(ours, name, nn.Parameter(odd) if name in ("weight", "bias") else odd)
    actual = step(ours, forms["x"](x), forms["dy"](dy))
    torch.testing.assert_close(actual, step(twin, x, dy), rtol=1e-11, atol=1e-11)


def test_a_negative_bit_in_a_residual_and_in_the_other_layers():
    x, layer = images(), syncnorm.SyncBatchNorm(3).double()
    torch.testing.assert_close(layer(x, negated(x)), layer(x, x))
    lrn, binary = syncnorm.LocalResponseNorm(3, alpha=1.0), syncnorm.BinaryConv2d(3, 3, 1).double()
    torch.testing.assert_close(step(lrn, negated(x), negated(x)), step(lrn, x, x))
    expected = binary(x)
    binary.weight = nn.Parameter(negated(binary.weight.detach()))
    torch.testing.assert_close(binary(x), expected)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    "counter", [torch.tensor(2.5), torch.tensor([3]), torch.tensor(4, dtype=torch.int32)]
)
def test_a_batch_counter_of_any_kind(device, counter, momentum):
    layers = pair(momentum=momentum)
    for layer in layers:
        layer.to(device).num_batches_tracked = counter.clone()
    for _ in range(2):
        assert_same(*layers, x=images().to(device))


def test_a_buffer_that_wants_a_gradient_where_none_is_taken():
    ours, twin = pair()
    ours.running_var.requires_grad_()
    with torch.no_grad():
        torch.testing.assert_close((ours(x := images()), ours.running_var), (twin(x), twin.running_var))


def test_a_layer_without_tensors_takes_any_width():
    assert_same(*pair(affine=False, track_running_stats=False), x=images(2, 5, 3, 3))


def test_an_mkldnn_tensor():
    (ours, twin), x = (layer.float().eval() for layer in pair()), images().float().to_mkldnn()
    with torch.no_grad():
        torch.testing.assert_close(ours(x).to_dense(), twin(x).to_dense())


def test_a_device_without_kernels_gets_torchs_operators(monkeypatch):
    monkeypatch.delitem(syncnorm.kernels.BACKENDS, "cpu")
    monkeypatch.setattr(syncnorm.kernels, "plans", {})
    assert_same(*pair())


def test_fake_tensors_and_a_default_device():
    with FakeTensorMode():
        assert syncnorm.SyncBatchNorm2d(3)(torch.ones(2, 3, 4, 4)).shape == (2, 3, 4, 4)
    layers = pair()
    with torch.device("cpu"):
        assert_same(*layers)


def test_a_shallow_copy_shares_its_tensors_and_has_settings_of_its_own():
    layer = syncnorm.SyncBatchNorm2d(3, process_group="node")
    duplicate = copy.copy(layer)
    duplicate.activation = "relu"
    assert (duplicate.weight is layer.weight, duplicate.process_group, layer.activation) == (
        True,
        "node",
        None,
    )


def test_recompute_stats_on_a_subclass_that_implements_its_own_operators():
    (layer, _), x = pair(), images()
    syncnorm.recompute_stats(layer, [TwoTensor(x, x)])
    torch.testing.assert_close(layer.running_mean, x.mean((0, 2, 3)))
