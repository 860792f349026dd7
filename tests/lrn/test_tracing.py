"""torch.compile, export, ONNX and torch.func."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from syncnorm import LocalResponseNorm
from syncnorm.functional import local_response_norm
from tests.lrn.reference import STRONG, check, reference, results
from tests.support import torchscript
from tests.support.reference import assert_matches, channels_last

OPERATOR = "syncnorm.local_response_norm"


def both_modes(function, x):
    return function(function(x, 4, **STRONG, window="caffe"), 3, **STRONG, mode="within")


def model():
    return nn.Sequential(
        LocalResponseNorm(4, **STRONG, window="caffe"), LocalResponseNorm(3, **STRONG, mode="within")
    )


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_keeps_the_kernels_in_one_graph(compiler):
    layers = model()

    def block(x):
        return checkpoint(layers, x, use_reentrant=False)

    compiled = torch.compile(block, fullgraph=True, backend=compiler, dynamic=True)
    for x in torch.randn(2, 6, 5, 7), torch.randn(3, 9, 4, 8), channels_last(torch.randn(2, 6, 5, 7)):
        dy = torch.randn(x.shape)
        torch.testing.assert_close(results(compiled, x, dy), results(layers, x, dy), rtol=0, atol=0)


def test_compile_follows_changing_arguments():
    compiled = torch.compile(local_response_norm, fullgraph=True, backend="aot_eager")
    for size, alpha in (3, 0.5), (4, 0.7), (6, 0.9):
        check(torch.randn(2, 7, 5), size, function=compiled, alpha=alpha)


def test_torch_func_inside_compile():
    x, gradient = (
        torch.randn(2, 6, 5, 7),
        torch.func.grad(lambda x: local_response_norm(x, 3, **STRONG).sum()),
    )
    compiled = torch.compile(gradient, fullgraph=True, backend="aot_eager")
    assert_matches(compiled(x), results(reference, x.double(), torch.ones_like(x), 3, **STRONG)[1])


def test_the_operator_describes_its_results_truly():
    x = channels_last(torch.randn(2, 6, 5, 7))[:, :, ::2].requires_grad_()
    tests = ("test_schema", "test_faketensor", "test_autograd_registration")
    outcome = torch.library.opcheck(
        torch.ops.syncnorm.local_response_norm, (x, None, 2, 1, 0.5, 0.75, 1.0, False), test_utils=tests
    )
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
def test_export_needs_only_torch(strict):
    free = torch.export.Dim.DYNAMIC
    shapes = ({0: free, 2: free, 3: free},)
    program = torch.export.export(model(), (torch.randn(2, 6, 5, 7),), dynamic_shapes=shapes, strict=strict)
    assert OPERATOR not in str(program.graph)
    for x in torch.randn(3, 6, 9, 8), torch.randn(2, 6, 2, 2):
        assert_matches(program.module()(x), both_modes(reference, x.double()))


def test_onnx_runs_without_us():
    program = torch.onnx.export(
        model().eval(), (torch.randn(2, 6, 5, 7),), dynamic_shapes=({0: "batch"},), verbose=False
    )
    assert {node.domain for node in program.model.graph} == {""}
    x = torch.randn(3, 6, 5, 7)
    assert_matches(program(x)[0], both_modes(reference, x.double()))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace", [torch.fx.symbolic_trace, lambda m: torchscript.trace(m, torch.randn(1, 2, 2, 2))]
)
def test_older_tracers(trace):
    x = torch.randn(2, 6, 5, 7)
    assert_matches(trace(model())(x), both_modes(reference, x.double()))


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.hessian(lambda x: f(x).square().sum()),
        lambda f: (
            lambda x: torch.vmap(torch.func.grad(lambda x: f(x).square().sum()))(torch.stack([x, 2 * x]))
        ),
    ],
    ids=["jacrev", "jacfwd", "hessian", "per-sample"],
)
def test_torch_func(transform):
    x = torch.randn(1, 5, 3, 2, dtype=torch.float64)
    assert_matches(transform(model())(x), transform(functools.partial(both_modes, reference))(x))


@pytest.mark.parametrize("size", [1, 2, 7, 12, 13, 40])
def test_torchs_operators_agree_for_every_size(size):
    def mapped(x, *arguments, **options):
        return torch.vmap(lambda x: local_response_norm(x, *arguments, **options))(x[None])[0]

    for mode in "across", "within":
        check((100 * torch.randn(2, 14, 9, 15)).half(), size, function=mapped, mode=mode)


def test_meta_tensors():
    x = channels_last(torch.empty(2, 6, 5, 7, device="meta"))
    assert [result.stride() for result in results(model(), x, x)] == [x.stride()] * 2
