"""What every layer's operators owe to the tracers that record them."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import syncnorm


def gradients(function, x, layer):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sin().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize(
    "build",
    [
        lambda: syncnorm.LocalResponseNorm(3, alpha=1.0),
        lambda: syncnorm.BinaryLinear(5, 2),
    ],
    ids=["lrn", "binary"],
)
def test_a_recorded_graph_trains_as_the_layer_does(build):
    layer, x = build(), torch.randn(3, 4, 5)
    graph = make_fx(layer)(torch.randn_like(x))
    assert "ops.syncnorm" in graph.code
    torch.testing.assert_close(gradients(graph, x, layer), gradients(layer, x, layer))


def test_a_second_derivative_of_compiled_batch_norm_is_refused_and_not_dropped():
    x = torch.randn(3, 4, requires_grad=True)
    y = torch.compile(syncnorm.SyncBatchNorm(4), backend="eager", fullgraph=True)(x)
    (dx,) = torch.autograd.grad((y**3 + x**3).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="has no derivative"):
        dx.square().sum().backward()


def test_inductor_keeps_the_layers_in_program_order():
    """For CUDA graphs it would start with the layer whose input is ready, which may differ between ranks."""
    layers = syncnorm.convert(torch.nn.ModuleDict({name: torch.nn.BatchNorm1d(4) for name in "ab"}))
    run = torch.compile(
        lambda x: (layers.a(x @ x.T @ x), layers.b(x)), fullgraph=True, mode="reduce-overhead"
    )
    with syncnorm.profile() as report:
        run(torch.randn(8, 4))
    assert [row.name for row in report.rows if row.calls] == ["a", "b"]
