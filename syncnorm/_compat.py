"""The private torch names that the package uses. tests/test_compat.py pins what each one does."""

import json
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.nn.modules import _functions, batchnorm, instancenorm
from torch.utils import _python_dispatch

_C: Any = torch._C

# Devices

# `torch.cuda`'s own functions take microseconds, at every launch. Builds without CUDA lack these.
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
# The library through which torch's OpenMP can be reached.
TORCH_LIBRARY: str = _C.__file__

# Processes

# `.default_pg` is `dist.group.WORLD` in half the time, and `.pg_map` holds the groups that are alive.
process_groups: Any = torch.distributed.distributed_c10d._world
default_store: Any = torch.distributed.distributed_c10d._get_default_store
# torch's flight recorders, which log the latest collectives. Builds without NCCL lack the second.
_RECORDERS = {"gloo": _C._distributed_c10d._dump_fr_trace_json}
if hasattr(_C._distributed_c10d, "_dump_nccl_trace_json"):
    _RECORDERS["nccl"] = _C._distributed_c10d._dump_nccl_trace_json


def collective_progress() -> tuple[bytes, ...]:
    """Changes whenever a collective starts or ends. Takes microseconds and makes no CUDA call."""
    return tuple(dump(includeCollectives=False) for dump in _RECORDERS.values())


def default_group_collectives() -> dict[str, list[tuple[int, str]]]:
    """For each backend, the default group's latest collectives: the number, and the name of a pending one."""
    return {
        backend: [
            (entry["collective_seq_id"], "" if entry["retired"] else entry["profiling_name"].split(":")[-1])
            for entry in json.loads(dump(includeCollectives=True)).get("entries", ())
            if entry["process_group"][1] == "default_pg" and not entry["is_p2p"]
        ]
        for backend, dump in _RECORDERS.items()
    }


# Layers. They also override `_check_input_dim`, `_load_from_state_dict` and `_replicate_for_data_parallel`.

NormBase = batchnorm._NormBase
BatchNormBase = batchnorm._BatchNorm
InstanceNormBase = instancenorm._InstanceNorm
TorchSyncFunction = _functions.SyncBatchNorm  # what `nn.SyncBatchNorm` applies, among several ranks only
# The attributes that hold a module's own tensors by name. Reading five through `__getattr__` takes 3 µs.
PARAMETERS, BUFFERS = "_parameters", "_buffers"
# The names under which wrappers hold the user's module.
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = "module", COMPILED_CHILD, "_fsdp_wrapped_module", "_checkpoint_wrapped_module"
convolve = torch.nn.Conv2d._conv_forward
running_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module  # whose forward this is
# Gives a module the class that `register_parametrization` would.
parametrize_class = torch.nn.utils.parametrize._inject_new_class


def fuser_methods() -> dict[tuple[type, ...], Any]:
    """The table in which `fuse_modules` looks up a run of modules by their exact classes."""
    mappings = sys.modules.get("torch.ao.quantization.fuser_method_mappings")  # deprecated, so it may go
    return {} if mappings is None else mappings._DEFAULT_OP_LIST_TO_FUSER_METHOD


# Tensors

FakeTensor = torch._subclasses.FakeTensor
version = attrgetter("_version")
has_storage = _C._has_storage  # false for the gradients of a vectorized Jacobian
is_zero_tensor = torch.Tensor._is_zerotensor  # autograd's gradient of a step function, which has no memory

# Autograd

backward_id = _C._current_graph_task_id  # -1 outside a backward
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
next_node_number = _C._autograd._get_sequence_nr  # each thread numbers the nodes that it makes
forward_grad_enabled = _C._is_fwd_grad_enabled  # false inside an `autograd.Function.forward`
innermost_saved_tensor_hooks = partial(_C._autograd._top_saved_tensors_default_hooks, True)


def running_node_number() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


# Tracers and transforms

dispatch_mode_count = _C._len_torch_dispatch_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
profiler_enabled = _C._autograd._profiler_enabled
under_torch_func = _C._are_functorch_transforms_active
dual_level = partial(getattr, torch.autograd.forward_ad, "_current_level")  # -1 outside forward-mode AD


def is_exporting() -> bool:
    """Under torch.compile, torch 2.11's own `is_exporting()` is always true. Torch 2.16 has no such flag."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def add_inductor_pass(graph_pass: Callable[[torch.fx.Graph], None], identity: str) -> None:
    """Runs a pass over each graph that Inductor compiles from now on, after any of the user's own."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    present: Any = config.post_grad_custom_post_pass
    if getattr(present, "identity", None) == identity:
        return
    earlier = list(present) if isinstance(present, list | tuple) else [present] * (present is not None)

    class Chained(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            for each in (*earlier, graph_pass):
                each(graph)

        def uuid(self) -> Any:
            """What Inductor caches graphs under. None turns that off, as a pass without one does."""
            parts = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in earlier]
            return (*parts, identity) if all(parts) else None

    config.post_grad_custom_post_pass = chained = Chained()
    vars(chained)["identity"] = identity


# Fusion

_MODULES: Any = torch.nn.modules.module
_CALL, _CALL_IMPL = torch.nn.Module._wrapped_call_impl, torch.nn.Module._call_impl


def only_runs_forward(module: torch.nn.Module) -> bool:
    """Whether calling the module does nothing but run its class's forward."""
    return (
        not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and module._compiled_call_impl is None
        and type(module).__call__ is _CALL
        and type(module)._call_impl is _CALL_IMPL
        and "forward" not in module.__dict__
    )


def all_modules_are_watched() -> bool:
    """By global hooks, or by torch.fx, which replaces `Module.__call__` while it traces."""
    return bool(
        (_MODULES._global_forward_hooks or _MODULES._global_forward_pre_hooks)
        or (_MODULES._global_backward_hooks or _MODULES._global_backward_pre_hooks)
        or torch.nn.Module.__call__ is not _CALL
    )


def is_bare(module: torch.nn.Module) -> bool:
    """Whether it has no parameters of its own. Asking `parameters()` takes microseconds."""
    return not module._parameters


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second it takes to import the compiler."""
    function._dynamo_marked_constant = True
    return function


def never_compile_alone(function: Any) -> None:
    """torch.compile still inlines it. After a graph break it runs as it is, and its callees are compiled."""
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
