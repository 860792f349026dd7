"""What every layer's operators owe to the tracers that record them."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import syncnorm
from tests.support.reference import check, draw, make_layer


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


@pytest.fixture
def graphs(monkeypatch):
    """A backend, and the graphs that it is given, with the CPU standing for the device that has graphs."""
    from torch._dynamo.backends.common import aot_autograd

    def record(graph, _):
        seen.append([node for node in graph.graph.nodes if str(node.target).startswith("syncnorm")])
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    seen = []
    torch.compiler.reset()
    monkeypatch.setattr("syncnorm.batchnorm.traced.GRAPHED_DEVICE", "cpu")
    return aot_autograd(fw_compiler=record), seen


def cuts(nodes):
    return [torch.Tag.cudagraph_unsafe in node.target.tags for node in nodes]


def test_a_cuda_graph_is_cut_only_where_the_host_has_a_say(graphs):
    (backend, seen), layer, x = graphs, make_layer(4, activation="relu"), torch.randn(3, 4)
    run = torch.compile(layer, backend=backend, fullgraph=True)
    check(layer, draw([(3, 4)], residual=True), "cpu", run=run)
    assert [cuts(nodes) for nodes in seen] == [[False], [False]]
    run(x)
    with syncnorm.local():
        run(x)
    assert [cuts(nodes) for nodes in seen[2:]] == [[False], [False], [True], [True]]


def test_a_replayable_graph_is_not_reused_once_torch_distributed_has_started(graphs):
    (backend, seen), x = graphs, torch.randn(3, 4)
    run = torch.compile(make_layer(4), backend=backend, fullgraph=True)
    run(x), run(x)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        run(x)
    finally:
        torch.distributed.destroy_process_group()
    assert len(seen) == 4  # two directions, twice


def test_instances_share_a_graph_and_pass_it_the_integer_that_keys_their_cuda_graphs(graphs):
    backend, seen = graphs
    for layer in make_layer(4), make_layer(4):
        torch.compile(layer, backend=backend, fullgraph=True)(torch.randn(3, 4))
    (node,), _ = seen
    assert isinstance(node.args[5].meta["val"], torch.SymInt)


@pytest.mark.parametrize(
    ("activation", "slope"), [(None, 0), ("relu", 0), ("relu6", 0), ("leaky_relu", 0.2), ("leaky_relu", -0.5)]
)
def test_compiled_gates_are_read_off_the_output(activation, slope):
    layer = make_layer(4, activation=activation, negative_slope=slope)
    layer.weight.data *= 4
    torch.compiler.reset()
    run = torch.compile(layer, backend="aot_eager", fullgraph=True)
    check(layer, draw([(3, 4, 7)], residual=True, masked=True), "cpu", run=run)


def test_inductor_hands_over_a_convolutions_output_in_its_own_layout(monkeypatch):
    from syncnorm.batchnorm import operators

    def plan_for(tensors, options, original=operators.plan_for):
        layouts.append(tensors[0].is_contiguous(memory_format=torch.channels_last))
        return original(tensors, options)

    convolutions = torch.nn.ModuleList(torch.nn.Conv2d(128, 128, 1) for _ in range(2))
    layer, x, layouts = make_layer(128, activation="relu"), torch.randn(2, 128, 5, 5), []

    def block(x):
        return convolutions[1](layer(convolutions[0](x), x))

    expected = gradients(block, x, layer)
    monkeypatch.setattr(operators, "plan_for", plan_for)
    torch.testing.assert_close(gradients(torch.compile(block), x, layer), expected, rtol=1e-4, atol=1e-4)
    assert layouts == [True, True]


def test_walking_the_layers_inside_a_compiled_call_compiles_nothing():
    """As the forward of a compiled DDP wrapper does."""
    model = torch.nn.Sequential(*(make_layer(4) for _ in range(12)))
    walk = torch.compiler.disable(lambda: len(list(model.buffers())), recursive=False)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert torch.compile(lambda: walk(), backend="eager")() == 36
