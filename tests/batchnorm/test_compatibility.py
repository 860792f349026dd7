"""The layer where torch's own would stand: samples from torch and ONNX, export and transforms."""

import copy
import functools
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import syncnorm
from syncnorm import kernels
from tests.support import torchscript
from tests.support.jobs import run
from tests.support.onnx_cases import onnx_node_cases
from tests.support.reference import assert_matches, check, draw, make_layer


def results(function, x, *leaves):
    x = x.detach().clone().requires_grad_()
    y = function(x)
    leaves = [x, *(leaf for leaf in leaves if leaf is not None and leaf.requires_grad)]
    dy = torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).sin().view(y.shape)
    return [y, *(torch.autograd.grad(y, leaves, dy) if y.numel() else [])]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"])
def test_torchs_module_samples(device, name, training):
    from torch.testing._internal.common_modules import module_db

    (info,) = (info for info in module_db if info.module_cls is getattr(nn, name))
    samples = info.module_inputs_func(info, device, torch.float64, requires_grad=False, training=training)
    assert len(samples) >= 6
    for sample in samples:
        arguments = sample.constructor_input
        theirs, ours = (
            kind(*arguments.args, **arguments.kwargs).to(device, torch.float64).train(training)
            for kind in (info.module_cls, getattr(syncnorm, f"Sync{name}"))
        )
        assert isinstance(ours, info.module_cls)
        actual, expected = (
            results(layer, *sample.forward_input.args, *layer.parameters()) for layer in (ours, theirs)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-13, atol=1e-13)


def test_torchs_function_samples(device):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (info for info in op_db if info.full_name == "nn.functional.batch_norm")
    samples = list(info.sample_inputs(device, torch.float64, requires_grad=True))
    assert len(samples) >= 9
    for sample in samples:
        outcomes = []
        for function in syncnorm.functional.batch_norm, nn.functional.batch_norm:
            args, kwargs = copy.deepcopy((sample.args, sample.kwargs))

            def call(x, function=function, args=args, kwargs=kwargs):
                return function(x, *args, **kwargs)

            outcomes.append(
                [*results(call, sample.input, kwargs.get("weight"), kwargs.get("bias")), *args[:2]]
            )
        torch.testing.assert_close(*outcomes, rtol=1e-11, atol=1e-11)


def test_onnx_node_cases(device):
    cases = onnx_node_cases("BatchNormalization", "batch_normalization")
    assert len(cases) >= 4
    for attributes, (x, weight, bias, mean, var), outputs in cases:
        mean, var = mean.to(device, copy=True), var.to(device, copy=True)
        y = syncnorm.functional.batch_norm(
            x.to(device),
            mean,
            var,
            weight.to(device),
            bias.to(device),
            training=bool(attributes.get("training_mode")),
            momentum=1 - attributes.get("momentum", 0.9),
            eps=attributes.get("epsilon", 1e-5),
            unbiased_running_var=False,
        )
        for actual, expected in zip((y, mean, var), outputs, strict=False):
            assert_matches(actual, expected.double())


def test_state_dicts_go_both_ways():
    ours, theirs = make_layer(4, activation="relu"), nn.BatchNorm2d(4)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    fresh = syncnorm.SyncBatchNorm2d(4)
    fresh.load_state_dict(theirs.state_dict(), strict=True)
    torch.testing.assert_close(fresh.state_dict(), ours.state_dict(), rtol=0, atol=0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.fused = make_layer(4), make_layer(4, activation="leaky_relu")

    def forward(self, x):
        return self.fused(self.plain(x), x, x[:, 0] > -1)


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.fx.experimental.proxy_tensor.make_fx(model)(x),
        lambda model, x: lambda x: torch.func.vmap(model)(x[None])[0],
        pytest.param(torchscript.trace, marks=pytest.mark.filterwarnings("ignore")),
    ],
    ids=["export", "strict export", "compile", "fx", "make_fx", "vmap", "jit.trace"],
)
def test_capturing_in_evaluation(capture):
    model, x = Block().eval(), torch.randn(2, 4, 3, 3)
    captured = capture(model, torch.randn_like(x))
    torch.testing.assert_close(results(captured, x), results(model, x))


def test_onnx_export_uses_standard_operators():
    import onnxruntime

    model, x = Block().eval(), torch.randn(2, 4, 3, 3)
    exported = torch.onnx.export(model, (torch.randn_like(x),), verbose=False).model_proto
    assert {node.domain for node in exported.graph.node} == {""}
    (y,) = onnxruntime.InferenceSession(exported.SerializeToString()).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(y, model(x).detach(), rtol=1e-5, atol=1e-5)


def test_forward_mode_matches_reverse_mode():
    model, x, tangent = Block().double().eval(), *torch.randn(2, 2, 4, 3).double()
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        pushed = torch.autograd.forward_ad.unpack_dual(
            model(torch.autograd.forward_ad.make_dual(x, tangent))
        ).tangent
    assert_matches(pushed, torch.autograd.functional.jvp(model, x, tangent)[1])


@pytest.mark.parametrize("training", [True, False])
def test_a_vectorized_jacobian(training):
    model, x = Block().double().train(training), torch.randn(2, 4, 3).double()
    looped, vectorized = (
        torch.autograd.functional.jacobian(model, x, vectorize=flag) for flag in (False, True)
    )
    assert_matches(vectorized, looped)


@pytest.mark.parametrize("make", [lambda: make_layer(5), lambda: syncnorm.LocalResponseNorm(3, alpha=1.0)])
def test_selective_checkpointing_that_saves_all_but_relu(make):
    def policy(context, operator, *args, **kwargs):
        recompute = operator is torch.ops.aten.relu.default
        return CheckpointPolicy.PREFER_RECOMPUTE if recompute else CheckpointPolicy.MUST_SAVE

    def selective(x):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    model, x = nn.Sequential(make(), nn.ReLU()), torch.randn(3, 5, 11)
    kernels.plans.clear()  # only a first call allocates while it plans
    torch.testing.assert_close(results(selective, x), results(model, x))


def test_a_gradient_that_autograd_knows_to_be_zero():
    x = torch.randn(3, 4, 5, requires_grad=True)
    make_layer(4)(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_torch_func_in_a_world_of_one_is_ordinary_batch_norm():
    layer, x = syncnorm.SyncBatchNorm(4, track_running_stats=False).double(), torch.randn(5, 4).double()
    expected = torch.func.grad(lambda x: nn.functional.batch_norm(x, None, None, training=True).sin().sum())(
        x
    )
    assert_matches(torch.func.grad(lambda x: layer(x).sin().sum())(x), expected)


def test_building_and_running_on_the_meta_device():
    with torch.device("meta"):
        layer = syncnorm.SyncBatchNorm2d(4)
        assert layer(torch.empty(2, 4, 3, 3)).shape == (2, 4, 3, 3)
    layer.to_empty(device="cpu").reset_parameters()
    check(layer, draw([(2, 4, 3, 3)]), "cpu")


def test_a_saved_input_that_comes_back_in_another_layout():
    def call(x, *rest):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
            return layer(x.contiguous(memory_format=torch.channels_last), *rest)

    layer = make_layer(4, activation="relu")
    check(layer, draw([(2, 4, 3, 3)], residual=True), "cpu", run=call)


def test_strided_parameters():
    layer = make_layer(4)
    layer.weight = nn.Parameter(torch.randn(8)[::2])
    check(layer, draw([(2, 4, 3)]), "cpu")


def test_the_operators_keep_torchs_rules():
    from syncnorm.batchnorm import operators

    x, residual = (torch.randn(2, 4, 8, 4).transpose(1, 3).requires_grad_() for _ in range(2))
    weight, bias = (torch.randn(4, requires_grad=True) for _ in range(2))
    outcome = torch.library.opcheck(
        operators.FORWARD[False], (x, weight, bias, residual, None, None, 1e-5, None, 0.0, False, None)
    )
    assert set(outcome.values()) == {"SUCCESS"}


def test_plain_python_needs_neither_mpi_nor_cuda_nor_a_writable_cache(tmp_path):
    program = """if True:
        import sys, torch, syncnorm
        x = torch.randn(3, 4, 5)
        torch.testing.assert_close(syncnorm.SyncBatchNorm(4).eval()(x), torch.nn.BatchNorm1d(4).eval()(x))
        torch.testing.assert_close(syncnorm.SyncBatchNorm(4)(x), torch.nn.BatchNorm1d(4)(x))
        assert not {"mpi4py.MPI", "cupy", "torch._dynamo"} & set(sys.modules)
    """
    (tmp_path / "file").touch()
    nowhere = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
    }
    process = run([sys.executable, "-c", program], env=nowhere)
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize("tracer", ["vmap", "jvp", "dual", "make_fx", "jit"])
def test_a_tracer_sees_a_call_that_has_just_run_eagerly(tracer):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, (x, other) = make_layer(3).eval(), torch.randn(2, 4, 3)
    expected, slope = layer(other), layer(x + other) - layer(x)
    if tracer == "vmap":
        actual = torch.vmap(layer)(other[None])[0]
    elif tracer == "jvp":
        actual, expected = torch.func.jvp(layer, (x,), (other,))[1], slope
    elif tracer == "dual":
        with forward_ad.dual_level():
            actual, expected = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, other))).tangent, slope
    else:
        actual = (make_fx(layer)(x) if tracer == "make_fx" else torchscript.trace(layer, x))(other)
    torch.testing.assert_close(actual, expected)


def test_compiled_int8_inference_gives_the_eager_result():
    layer = make_layer(5, activation="relu").eval()
    x, residual = torch.randint(-128, 128, (2, 3, 5, 4, 4), dtype=torch.int8)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, residual), layer(x, residual))


def test_a_momentum_that_is_a_tensor_is_read_on_every_call():
    x, ours, theirs = torch.randn(8, 3), syncnorm.SyncBatchNorm(3), torch.nn.BatchNorm1d(3)
    ours.momentum = torch.zeros((), dtype=torch.float64)
    for theirs.momentum in 0.5, 0.125:
        ours.momentum.fill_(theirs.momentum)
        ours(x), theirs(x)
    torch.testing.assert_close(ours.running_mean, theirs.running_mean)


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_compiled_function_runs_the_backward_of_an_eager_forward():
    x, dy = torch.randn(4, 3, 5, requires_grad=True), torch.randn(4, 3, 5)
    y = syncnorm.SyncBatchNorm(3)(x)
    (expected,) = torch.autograd.grad(y, x, dy, retain_graph=True)
    torch.compile(lambda dy: y.backward(dy * 1), backend="eager")(dy)
    assert torch.equal(x.grad, expected)


def test_a_loss_that_is_kept_holds_no_statistics_after_backward():
    y = make_layer(4)(torch.randn(3, 4))
    statistics = weakref.ref(y.grad_fn.state[-1])
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    assert statistics() is None
