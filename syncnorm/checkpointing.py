"""Finds the activation checkpoints around a call, so that its first run can leave notes for its second.

Notes are kept on torch's own object for a checkpointed region, and are freed with that region's graph.

| region        | while it first runs                     | while it is recomputed                  |
|---------------|-----------------------------------------|-----------------------------------------|
| non-reentrant | `frame` of an active saved-tensor hook  | `target_frame_ref` of such a hook       |
| reentrant     | `ctx` of a running `Function.forward`   | that `ctx` is the running autograd node |
| compiled      | the same                                | the same, in an order of its choosing   |

PyTorch has no public functions for any of this, so this file rests on private ones.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction, Function
from torch.autograd.graph import _engine_run_backward

from syncnorm.tracing import frames

Notes = dict[str, Any]

_autograd: Any = torch._C._autograd


class Position(NamedTuple):
    """Where a call stands among checkpoints."""

    run: object  # None in a first forward, and another value for each recomputation
    repeated: Any  # the region being recomputed, if there is one and torch shows it
    recording: list[Notes]  # of the regions that this run has begun, and not yet left

    def recall(self, topic: str) -> Any:
        """What the first run of the repeated region noted, or None."""
        return getattr(self.repeated, "_syncnorm_notes", {}).get(topic)

    def is_compiled(self) -> bool:
        return type(self.repeated).__name__ == "CompiledFunctionBackward"

    def is_opaque(self) -> bool:
        """Whether this recomputes something whose first run could leave no notes."""
        function = getattr(self.repeated, "_forward_cls", Function)
        without_context = function.setup_context is not Function.setup_context
        return self.run is not None and (self.repeated is None or without_context)


def locate() -> Position:
    if torch.compiler.is_dynamo_compiling():  # as a decorator, this would import the compiler for everyone
        return torch.compiler.disable(locate)()
    task, node = torch._C._current_graph_task_id(), torch._C._current_autograd_node()
    run: object = None if task == -1 else task
    regions, repeated = list(_running_functions()), node
    for hook in _checkpoint_hooks():
        code = inspect.unwrap(hook)
        cells = dict(zip(code.__code__.co_freevars, code.__closure__ or (), strict=True))
        if "target_frame_ref" in cells:
            # A backward begun inside a recomputation inherits its hook, but repeats regions of its own.
            owner = cells["gid"].cell_contents
            if node is None or owner == task or not isinstance(owner, int):
                run, repeated = hook, cells["target_frame_ref"].cell_contents()
            break
        if "frame" in cells:
            regions.append(cells["frame"].cell_contents)
    recording = [vars(region).setdefault("_syncnorm_notes", {"run": run}) for region in regions]
    # A region that takes a gradient inside itself must not record the recomputations that causes.
    return Position(run, repeated, [notes for notes in recording if notes["run"] == run])


def in_function() -> bool:
    """Whether this may be inside an `autograd.Function.forward`, where forward gradients are off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _checkpoint_hooks() -> list[Callable[..., Any]]:
    """The active pack hooks of `torch.utils.checkpoint`, innermost first."""
    stack = []
    while hooks := _autograd._top_saved_tensors_default_hooks(True):  # only the top can be seen
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    return [pack for pack, _ in stack if getattr(pack, "__module__", None) == "torch.utils.checkpoint"]


def _running_functions() -> Iterator[Any]:
    """The `ctx` of each `autograd.Function.forward` that we have entered since the latest backward began."""
    if not in_function():
        return
    for frame in frames():
        code = frame.f_code
        if code is _engine_run_backward.__code__:
            return
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, BackwardCFunction):
                yield first
