"""Small models, and the comparison of a converted model with the one it came from."""

import contextlib
import copy
from unittest import mock

import torch
from torch import nn

import syncnorm
from syncnorm.batchnorm.modules import Synchronized


class Block(nn.Module):
    """A ResNet block, written as torchvision writes it."""

    def __init__(self, inputs=3, outputs=3):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if inputs != outputs:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        identity = x
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


def network():
    """Six batch norms, of which five can be fused."""
    stem = nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3), nn.LeakyReLU(0.2)
    return scramble(nn.Sequential(*stem, Block(3, 3), Block(3, 4)))


@torch.no_grad()
def scramble(model):
    """In float64, with no batch norm left at its initial values, some of which are zero."""
    for layer in model.double().modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in layer.weight, layer.bias, layer.running_mean, layer.running_var:
                if tensor is not None:
                    tensor.uniform_(0.5, 1.5) if tensor is layer.running_var else tensor.normal_(0.3, 0.5)
    return model


def with_twin(model, **options):
    """The converted model and an untouched copy."""
    twin = copy.deepcopy(model)
    assert syncnorm.convert(model, **options) is model
    return model, twin


def images(*shape):
    return torch.randn(shape or (4, 3, 5, 5), dtype=torch.float64)


@contextlib.contextmanager
def layer_calls():
    """Lists what each call of a synchronized layer does in its kernels: "", "relu" or "add, relu"."""
    calls, normalize = [], Synchronized._normalize

    def record(layer, x, residual, mask, activation, slope):
        calls.append(activation or "" if residual is None else f"add, {activation}")
        return normalize(layer, x, residual, mask, activation, slope)

    with mock.patch.object(Synchronized, "_normalize", record):
        yield calls


def tensors_in(value):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def everything(model, run, x):
    """Outputs, what became of the input, gradients and state after one step."""
    torch.manual_seed(1)
    model.zero_grad()
    leaf = x.clone().requires_grad_()
    given = leaf.clone()
    outputs = tensors_in(run(model, given))
    sum((y * torch.randn(y.shape, dtype=y.dtype)).sum() for y in outputs).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"outputs": outputs, "input": given, "dx": leaf.grad, "gradients": gradients, **model.state_dict()}


def assert_same(model, twin, run=lambda model, x: model(x), x=None, tolerance=1e-9):
    """Runs a step on both, and returns the calls that the converted model's layers got."""
    x = images() if x is None else x
    with layer_calls() as calls:
        actual = everything(model, run, x)
    expected = everything(twin, run, x)
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return calls


def assert_in_step(world, model, twin, parallel=None, draw=None, loss=None, steps=2, rate=0.05):
    """Trains `model` on each rank's two samples and `twin` on all of them, comparing after every step."""
    parallel = nn.parallel.DistributedDataParallel(model) if parallel is None else parallel
    loss = loss or (lambda y: y.sin().mean())
    optimizers = [torch.optim.SGD(each.parameters(), rate, momentum=0.9) for each in (parallel, twin)]
    mine = slice(2 * world.rank, 2 * world.rank + 2)
    for _ in range(steps):
        x = draw(2 * world.size) if draw else images(2 * world.size, 3, 4, 4)
        actual, expected = tensors_in(parallel(x[mine]))[0], tensors_in(twin(x))[0]
        torch.testing.assert_close(actual, expected[mine], rtol=1e-7, atol=1e-7)
        for y, optimizer in zip((actual, expected), optimizers, strict=True):
            optimizer.zero_grad()
            loss(y).backward()
            optimizer.step()
        state = {
            key: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            for key, tensor in model.state_dict().items()
        }
        torch.testing.assert_close(state, dict(twin.state_dict()), rtol=1e-7, atol=1e-7)
