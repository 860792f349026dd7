"""A fused model is still the user's model, whatever is done to it afterwards."""

import copy
import functools
import inspect
import pickle
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint_sequential

import syncnorm
from tests.conversion.models import Block, assert_same, images, layer_calls, network, scramble, with_twin
from tests.support import torchscript

ALL = ["leaky_relu", "relu", "add, relu", "relu", "", "add, relu"]


@pytest.fixture
def pair():
    return with_twin(network(), fuse=True)


def test_on_each_backend(device):
    model, twin = with_twin(network(), fuse=True)
    assert assert_same(model.to(device), twin.to(device), x=images().to(device)) == ALL


@pytest.mark.parametrize(
    ("path", "calls"),
    [
        ("3.bn1", ["leaky_relu", "", "add, relu", *ALL[3:]]),
        ("3.relu", ["leaky_relu", "", "", *ALL[3:]]),
        ("4.bn2", [*ALL[:5], ""]),
        ("4.downsample", [*ALL[:5], ""]),
        ("4.downsample.0", ALL),
        ("3", ALL),
    ],
)
@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_hook_added_later(pair, path, calls, kind):
    def hook(module, inputs, output=None):
        return inputs[0] - 1 if output is None else output * 2

    handles = [getattr(model.get_submodule(path), f"register_{kind}_hook")(hook) for model in pair]
    assert assert_same(*pair) == calls
    for handle in handles:
        handle.remove()
    assert assert_same(*pair) == ALL


@pytest.mark.parametrize("kind", ["full_backward", "full_backward_pre"])
def test_a_backward_hook(pair, kind):
    for model in pair:
        getattr(model[1], f"register_{kind}_hook")(lambda module, gradients, *_: (gradients[0] * 2,))
    assert assert_same(*pair) == ["", *ALL[1:]]


def test_a_hook_on_all_modules(pair):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        pair[0](images())
    assert set(seen) == set(pair[0].modules())


def test_surgery(pair):
    def both(change):
        for model in pair:
            torch.manual_seed(2)
            change(model)
        return assert_same(*pair)

    assert both(lambda model: setattr(model[2], "negative_slope", 0.7)) == ALL
    assert both(lambda model: setattr(model[4], "conv1", nn.Conv2d(3, 4, 1).double())) == ALL
    assert both(lambda model: model[3].bn2.eval()) == ALL
    assert both(lambda model: model.append(nn.Tanh())) == ALL
    assert both(lambda model: setattr(model[3], "relu", nn.GELU()))[1:3] == ["gelu", "add, gelu"]
    assert both(lambda model: setattr(model[3], "relu", torchscript.script(nn.ReLU())))[1:3] == ["", ""]
    assert both(lambda model: setattr(model[2], "forward", torch.sin))[0] == ""
    assert both(lambda model: setattr(model[4], "bn1", nn.GroupNorm(2, 4).double()))[3:] == ["", "add, relu"]


def test_an_activation_given_later_is_kept(pair):
    model, twin = pair
    model[1].activation = "relu"
    twin[2] = nn.ReLU()
    assert assert_same(model, twin)[0] == "relu"


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: model[:2](x),
        lambda model, x: model[1](x),
        lambda model, x: nn.Sequential(*list(model.children())[:-1])(x),
        lambda model, x: model[4].downsample(x),
        lambda model, x: model(input=x),
        lambda model, x: checkpoint_sequential(model, 2, x, use_reentrant=False),
    ],
)
def test_calls_from_outside(pair, run):
    model, twin = pair
    torch.testing.assert_close(run(model, x := images()), run(twin, x))


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.scale = nn.BatchNorm2d(3), 1

    def forward(self, x, skip=None, *, activate=True, gain=1.0):
        y = self.bn(x)
        if skip is not None:
            y = y + skip
        y = F.relu(y) if activate else y
        return (y * gain * self.scale, x) if self.training else y


def test_arguments_and_modes():
    model, twin = with_twin(scramble(Optional()), fuse=True)
    assert inspect.signature(model.forward) == inspect.signature(twin.forward)
    assert assert_same(model, twin) == ["relu"]
    assert assert_same(model, twin, lambda model, x: model(x, x.sin())) == ["add, relu"]
    assert assert_same(model, twin, lambda model, x: model(x, None, activate=False)) == [""]
    for gain in range(20):
        assert assert_same(model, twin, lambda model, x, g=gain: model(gain=g, skip=x, x=x)) == ["add, relu"]
    assert assert_same(model.eval(), twin.eval()) == ["relu"]
    with pytest.raises(TypeError, match="unexpected keyword argument 'other'"):
        model(images(), other=1)


def test_an_attribute_that_keeps_changing():
    model, twin = with_twin(scramble(Optional()), fuse=True)
    for step in range(12):
        model.scale = twin.scale = step
        assert assert_same(model, twin) == ["relu"]


def test_a_forward_that_is_replaced_on_the_class(pair, monkeypatch):
    monkeypatch.setattr(Block, "forward", lambda self, x: self.bn1(self.conv1(x)))
    assert assert_same(*pair) == ["leaky_relu", "", ""]


def test_a_fused_module_looks_as_it_did(pair):
    model, twin = pair
    syncnorm.convert(twin)
    assert repr(model) == repr(twin)
    for module, original in zip(model.modules(), twin.modules(), strict=True):
        assert isinstance(module, type(original))
        assert vars(module).keys() == vars(original).keys()
        for name in "__name__", "__qualname__", "__module__":
            assert getattr(type(module), name) == getattr(type(original), name)
    assert type(model[3]) is type(model[4])
    assert [type(model[1]), type(model[2])] == [syncnorm.SyncBatchNorm2d, nn.LeakyReLU]


def test_a_shallow_copy_runs_its_own_children():
    model, twin = with_twin(scramble(Block()), fuse=True)
    duplicate = copy.copy(model)
    duplicate._modules = copy.deepcopy(model._modules)
    nn.init.zeros_(model.conv1.weight)
    assert assert_same(duplicate, twin) == ["relu", "add, relu"]


@pytest.fixture
def accelerator():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    yield Accelerator(cpu=True, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


def test_an_average_that_is_copied_after_accelerates_prepare(accelerator):
    model = accelerator.prepare(syncnorm.convert(network().float(), fuse=True))
    average, x = copy.deepcopy(model), images().float()
    expected = model(x)
    nn.init.zeros_(model[0].weight)
    before = copy.deepcopy(model.state_dict())
    with layer_calls() as calls:
        actual = average(x)
    actual.sum().backward()
    assert calls == ALL
    torch.testing.assert_close((actual, model.state_dict()), (expected, before), rtol=0, atol=0)
    assert [each[0].weight.grad is None for each in (model, average)] == [True, False]


def test_revert_after_accelerates_prepare(accelerator):
    model, twin = map(accelerator.prepare, with_twin(network().float(), fuse=True))
    assert assert_same(syncnorm.revert(model), twin, x=images().float(), tolerance=0) == []
    assert b"syncnorm" not in pickle.dumps(accelerator.unwrap_model(model, keep_fp32_wrapper=False))


def test_an_inner_loop_of_higher(pair):
    import higher

    x, before, results = images(), copy.deepcopy(pair[0].state_dict()), []
    for model in pair:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with higher.innerloop_ctx(model, optimizer, copy_initial_weights=False) as (learner, inner):
            inner.step(learner(x).sin().mean())
            (y := learner(x)).sin().mean().backward()
        results.append((y, [parameter.grad for parameter in model.parameters()]))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(pair[0].state_dict(), before, rtol=0, atol=0)


def wrap_in_function(module):
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda x: forward(x))


def parametrize(module):
    module.gain = nn.Parameter(torch.ones(1))
    nn.utils.parametrize.register_parametrization(module, "gain", nn.Identity())


@pytest.mark.parametrize(
    "wrap", [wrap_in_function, parametrize, lambda each: setattr(each, "forward", each.forward)]
)
def test_revert_after_a_tool_has_wrapped_a_block(pair, wrap):
    model, twin = pair
    wrap(model[3]), wrap(twin[3])
    assert assert_same(model, twin) == ALL
    syncnorm.revert(model)
    assert type(model[3]).__mro__[-3:] == (Block, nn.Module, object)
    assert len(type(model[3]).__mro__) == len(type(twin[3]).__mro__)
    assert assert_same(model, twin) == []
    assert assert_same(syncnorm.convert(model), twin) == [""] * 6


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_independent(pair, copier):
    model, twin = pair
    duplicate, before = copier(model), copy.deepcopy(model.state_dict())
    assert assert_same(duplicate, twin) == ALL
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert assert_same(syncnorm.revert(duplicate), twin) == []


def test_a_graph_module_is_synchronized_and_still_pickles():
    model, twin = with_twin(torch.fx.symbolic_trace(network()), fuse=True)
    assert assert_same(pickle.loads(pickle.dumps(model)), twin) == [""] * 6


def test_a_traceback_shows_the_users_code(pair):
    with pytest.raises(RuntimeError, match="channels") as caught:
        pair[0][3](images(2, 5, 4, 4))
    assert "out = self.relu(self.bn1(self.conv1(x)))" in "".join(traceback.format_exception(caught.value))


def test_a_data_parallel_replica_runs_its_own_children():
    model = syncnorm.convert(scramble(Block()), fuse=True).eval()
    replica = model._replicate_for_data_parallel()
    replica.conv1 = nn.Identity()
    with layer_calls() as calls:
        actual = replica(x := images())
    assert calls == ["relu", "add, relu"]
    torch.testing.assert_close(actual, Block.forward(replica, x))


def test_autocast():
    model, twin = with_twin(network().float(), fuse=True)
    x = images().float()
    with torch.autocast("cpu", torch.bfloat16), layer_calls() as calls:
        actual, expected = model(x), twin(x)
    assert calls == ALL
    exact = twin.double()(x.double())
    assert actual.dtype == expected.dtype
    assert (actual - exact).norm() < 1.5 * (expected - exact).norm()


def test_a_float32_shortcut_promotes_the_sum_under_autocast():
    model = syncnorm.convert(Optional(), fuse=True).eval()
    x = images().float()
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x.bfloat16(), x).dtype == torch.float32


def test_inference_mode_and_channels_last(pair):
    x = images().contiguous(memory_format=torch.channels_last)
    with torch.inference_mode(), layer_calls() as calls:
        actual, expected = (model.eval()(x) for model in pair)
    assert calls == ALL
    torch.testing.assert_close(actual, expected, check_stride=True)


def test_update_bn_and_recompute_stats(pair):
    batches = [images(), images()]
    averaged = [swa_utils.AveragedModel(model) for model in pair]
    for model in averaged:
        swa_utils.update_bn(batches, model)
    torch.testing.assert_close(*(model.state_dict() for model in averaged))
    fused, unfused = pair[0], syncnorm.convert(pair[1])
    for model in fused, unfused:
        syncnorm.recompute_stats(model, batches)
    torch.testing.assert_close(fused.state_dict(), unfused.state_dict())


def test_compile_keeps_the_fusion(pair):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model, twin = pair
    compiled, x = torch.compile(model, fullgraph=True, backend=backend), images()
    for training in True, True, False:
        for each in pair:
            each.train(training).zero_grad()
        actual, expected = compiled(x), twin(x)
        for y in actual, expected:
            y.square().sum().backward()
        torch.testing.assert_close(
            (actual, model[0].weight.grad, model.state_dict()),
            (expected, twin[0].weight.grad, twin.state_dict()),
        )
    assert len(graphs) == 2
    assert not [node for node in graphs[0].graph.nodes if "relu" in str(node.target)]


class Breaks(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x.sin()


def test_compile_with_graph_breaks(pair):
    torch.compiler.reset()
    for model in pair:
        model[3].conv2 = nn.Sequential(model[3].conv2, Breaks())
        model[4].downsample.insert(0, Breaks())
        model.extend(type(f"Breaks{index}", (Breaks,), {})() for index in range(10))
    model, twin = pair
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        actual = torch.compile(model, backend="eager")(x := images())
    torch.testing.assert_close((actual, model.state_dict()), (twin(x), twin.state_dict()))


def test_like_blocks_share_one_compiled_graph():
    graphs = []
    model, twin = with_twin(scramble(nn.Sequential(*(Block() for _ in range(3)))), fuse=True)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for block in model:
        block.compile(fullgraph=True, backend=backend)
    torch.testing.assert_close(model(x := images().requires_grad_().clone()), twin(x))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "record",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: torchscript.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: lambda x: torch.func.vmap(model)(x.unsqueeze(1)).squeeze(1),
        lambda model, x: lambda x: torch.func.functional_call(model, copy.deepcopy(model.state_dict()), x),
    ],
    ids=["export", "strict export", "jit.trace", "fx", "vmap", "functional_call"],
)
def test_recording_in_eval_mode(pair, record):
    model, twin = (each.eval() for each in pair)
    torch.testing.assert_close(record(model, images())(x := images()), twin(x))
