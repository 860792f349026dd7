"""Pins what each private torch name does, so that a release that changes one fails here."""

import inspect
import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from syncnorm import _compat
from tests.support.jobs import run


def test_base_classes():
    assert issubclass(nn.BatchNorm2d, _compat.BatchNormBase)
    assert issubclass(nn.SyncBatchNorm, _compat.BatchNormBase)
    assert issubclass(nn.InstanceNorm2d, _compat.InstanceNormBase)
    assert _compat.BatchNormBase.__bases__ == (_compat.NormBase,)
    assert not issubclass(_compat.InstanceNormBase, _compat.BatchNormBase)


def test_the_function_behind_sync_batch_norm():
    arguments = "input weight bias running_mean running_var eps momentum process_group world_size"
    assert list(inspect.signature(_compat.TorchSyncFunction.forward).parameters)[1:] == arguments.split()


def test_the_methods_that_layers_override():
    for name in "_check_input_dim", "_load_from_state_dict", "_replicate_for_data_parallel":
        assert callable(getattr(nn.BatchNorm2d, name))


def test_a_modules_own_tensors():
    layer = nn.BatchNorm1d(2)
    assert getattr(layer, _compat.PARAMETERS)["bias"] is layer.bias
    assert getattr(layer, _compat.BUFFERS)["running_var"] is layer.running_var


def test_the_names_of_wrapped_modules():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    wrappers = nn.DataParallel, torch.compile, checkpoint_wrapper
    names = [name for wrap in wrappers for name, _ in wrap(nn.Linear(1, 1)).named_children()]
    assert {*names, FSDP_WRAPPED_MODULE} == set(_compat.WRAPPED_CHILDREN)
    assert names[1] == _compat.COMPILED_CHILD


def test_convolving_with_other_weights():
    layer, x = nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect", bias=False), torch.randn(1, 2, 4, 4)
    assert torch.equal(_compat.convolve(layer, x, -layer.weight, None), -layer(x))


def test_the_class_of_a_parametrized_module():
    _compat.parametrize_class(layer := nn.BatchNorm1d(2))
    assert (type(layer).__name__, type(layer).__bases__) == ("ParametrizedBatchNorm1d", (nn.BatchNorm1d,))


def test_fuser_methods():
    assert _compat.fuser_methods()[nn.Conv2d, nn.BatchNorm2d] is torch.ao.quantization.fuse_conv_bn


def test_kinds_of_tensor():
    x, gradients = torch.ones(2, requires_grad=True), []
    assert (_compat.version(x + 1), _compat.version((x + 1).add_(1))) == (0, 1)
    y = x * 2
    y.register_hook(gradients.append)
    torch.autograd.grad(y.sgn().sum(), x, retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert [_compat.is_zero_tensor(one) for one in (x, gradients[0])] == [False, True]
    assert [_compat.has_storage(one) for one in (x, gradients[1])] == [True, False]
    with torch._subclasses.FakeTensorMode():
        assert isinstance(torch.ones(2), _compat.FakeTensor)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_checkpointed_function_sees(reentrant, keep):
    runs = []

    def function(x):
        hidden = _compat.innermost_saved_tensor_hooks() is None and _compat.forward_grad_enabled()
        runs.append((hidden, _compat.backward_id(), _compat.running_node_number()))
        if len(runs) == 2:
            assert _compat.backward_keeps_graph() == keep
        return x.sin()

    assert (_compat.innermost_saved_tensor_hooks(), _compat.forward_grad_enabled()) == (None, True)
    start = _compat.next_node_number()
    y = checkpoint(function, torch.ones((), requires_grad=True), use_reentrant=reentrant)
    stop = _compat.next_node_number()
    (y * 2).backward(retain_graph=keep)
    assert runs[0] == (False, -1, None)
    assert runs[1][1] != -1
    assert start <= runs[1][2] < stop


def test_the_innermost_saved_tensor_hooks():
    with torch.autograd.graph.save_on_cpu(), torch.autograd.graph.saved_tensors_hooks(abs, print):
        assert tuple(_compat.innermost_saved_tensor_hooks()) == (abs, print)


def test_the_profiler_is_noticed():
    assert not _compat.profiler_enabled()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert _compat.profiler_enabled()


def test_modes_and_transforms():
    def seen():
        return _compat.dispatch_mode_count(), _compat.under_torch_func(), _compat.dual_level()

    assert seen() == (0, False, -1)
    with FlopCounterMode(display=False), forward_ad.dual_level():
        assert seen() == (1, False, 0)
        with _compat.without_dispatch_modes():
            assert seen() == (0, False, 0)
    assert torch.vmap(lambda x: x + seen()[1])(torch.zeros(1)) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_exporting_is_told_from_compiling(strict):
    class Model(nn.Module):
        def forward(self, x):
            return x + int(_compat.is_exporting())

    x = torch.zeros(1)
    assert torch.export.export(Model(), (x,), strict=strict).module()(x) == 1
    assert torch.compile(Model(), backend="eager", fullgraph=True)(x) == 0


def test_inductor_runs_our_pass_once_and_after_the_users():
    from torch._inductor import config

    ran = []
    with config.patch(post_grad_custom_post_pass=lambda graph: ran.append("theirs")):
        for _ in range(2):
            _compat.add_inductor_pass(lambda graph: ran.append("ours"), "ours")
        torch.compile(lambda x: x @ x)(torch.ones(2, 2))
    assert ran == ["theirs", "ours"]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_are_seen(kind):
    module = nn.ReLU()
    with getattr(module, f"register_{kind}_hook")(print):
        assert not _compat.only_runs_forward(module)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert _compat.all_modules_are_watched()
    assert _compat.only_runs_forward(module)
    assert not _compat.all_modules_are_watched()


def test_other_ways_to_change_what_calling_a_module_does():
    compiled, replaced, watched = nn.ReLU(), nn.ReLU(), []
    compiled.compile(backend="eager")
    replaced.forward = torch.sin
    assert not any(map(_compat.only_runs_forward, [compiled, replaced]))
    torch.fx.symbolic_trace(lambda x: watched.append(_compat.all_modules_are_watched()))
    assert watched == [True]


def test_a_module_without_parameters_of_its_own():
    assert _compat.is_bare(nn.Sequential(layer := nn.Linear(1, 1)))
    assert not _compat.is_bare(layer)


def test_a_function_that_the_compiler_calls_for_a_constant():
    @_compat.constant_when_compiled
    def constant():
        return int(torch.compiler.is_dynamo_compiling())

    assert torch.compile(lambda x: x + constant(), backend="eager", fullgraph=True)(torch.zeros(1)) == 0


def test_a_function_that_is_compiled_only_inside_others():
    def inner(x):
        return x + int(torch.compiler.is_dynamo_compiling())

    _compat.never_compile_alone(inner)
    assert torch.compile(inner, backend="eager")(torch.zeros(1)) == 0
    assert torch.compile(lambda x: inner(x), backend="eager")(torch.zeros(1)) == 1


PROCESS_GROUPS = """
import os, sys, time
import torch.distributed as dist
from syncnorm import _compat

rank = int(os.fork() == 0)
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
assert _compat.process_groups.default_pg is dist.group.WORLD in _compat.process_groups.pg_map
dist.barrier(dist.new_group())
if rank:
    _compat.default_store().wait(["go"])
    dist.barrier()
    os._exit(0)
before, work = _compat.collective_progress(), dist.barrier(async_op=True)
assert _compat.default_group_collectives()["gloo"] == [(1, "barrier")]
assert before != (before := _compat.collective_progress())
_compat.default_store().set("go", "")
work.wait()
while _compat.default_group_collectives()["gloo"] != [(1, "")] or _compat.collective_progress() == before:
    time.sleep(0.01)
"""


def test_process_groups_and_the_flight_recorder(tmp_path):
    job = run([sys.executable, "-c", PROCESS_GROUPS, tmp_path / "store"], env={"GLOO_SOCKET_IFNAME": "lo"})
    assert job.returncode == 0, job.stdout
