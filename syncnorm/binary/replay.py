"""Makes a forward that activation checkpointing recomputes draw what it drew the first time.

Dropout gets this from torch's generator, which checkpointing rewinds. Our draws cannot use it, since
ranks seed it differently. Instead each draw is logged on the checkpointed regions around it, and a
recomputation reads its region's log back in order. A log is freed with its region's graph.

| region        | while it first runs                     | while it is recomputed                  |
|---------------|-----------------------------------------|-----------------------------------------|
| non-reentrant | `frame` of an active saved-tensor hook  | `target_frame_ref` of such a hook       |
| reentrant     | `ctx` of a running `Function.forward`   | that `ctx` is the running autograd node |
| compiled      | the same                                | the same, in an order of its choosing   |

PyTorch has no public functions for any of this, so this file rests on private ones.
"""

import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.autograd.function import BackwardCFunction

from syncnorm.tracing import constant_when_compiled, frames

Draw = TypeVar("Draw")

_autograd: Any = torch._C._autograd
_sites = itertools.count(1)


class _Recomputation(NamedTuple):
    region: Any
    run: object  # differs each time the region is recomputed


class _Log(Generic[Draw]):
    """The draws made inside one region."""

    def __init__(self, opened_in: object) -> None:
        self.opened_in = opened_in
        self.by_layer: defaultdict[int, list[Draw]] = defaultdict(list)
        self.by_site: dict[tuple[int, int], Draw] = {}
        self.run: object = None
        self.replayed: Counter[int] = Counter()

    def add(self, draw: Draw, layer: int, site: int) -> None:
        self.by_layer[layer].append(draw)
        self.by_site[layer, site] = draw

    def replay(self, recomputation: _Recomputation, layer: int, site: int) -> Draw | None:
        if type(recomputation.region).__name__ == "CompiledFunctionBackward":
            return self.by_site.get((layer, site))
        if self.run != recomputation.run:
            self.run, self.replayed = recomputation.run, Counter()
        draws, position = self.by_layer[layer], self.replayed[layer]
        self.replayed[layer] += 1
        return draws[position] if position < len(draws) else None


@constant_when_compiled
def new_site() -> int:
    """Numbers a call in a compiled graph, which also keeps two calls of one layer from being merged."""
    return next(_sites)


def settle(draw: Draw, layer: int, site: int, needs_log: bool = False) -> Draw:
    """The first forward's draw if this is a recomputation, else `draw`. Logs it for later ones."""
    regions = list(_running_functions())
    recomputation = None
    for hook in _checkpoint_hooks():
        code = inspect.unwrap(hook)
        cells = dict(zip(code.__code__.co_freevars, code.__closure__ or (), strict=True))
        if "target_frame_ref" in cells:
            recomputation = _Recomputation(cells["target_frame_ref"].cell_contents(), hook)
            break
        if "frame" in cells:
            regions.append(cells["frame"].cell_contents)
    if recomputation is None and (node := torch._C._current_autograd_node()) is not None:
        recomputation = _Recomputation(node, torch._C._current_graph_task_id())

    run = recomputation and recomputation.run
    log = recomputation and getattr(recomputation.region, "_syncnorm_draws", None)
    if log and (logged := log.replay(recomputation, layer, site)):
        draw = logged
    elif needs_log:
        raise RuntimeError(
            "a binary layer is being recomputed in backward, and cannot tell which of its several forwards "
            "this repeats. Use torch.utils.checkpoint without compiled autograd, or one forward per backward"
        )
    for region in regions:
        if not hasattr(region, "_syncnorm_draws"):
            region._syncnorm_draws = _Log(run)
        # A region that takes a gradient inside itself must not log the recomputations that causes.
        if region._syncnorm_draws.opened_in == run:
            region._syncnorm_draws.add(draw, layer, site)
    return draw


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
    """The `ctx` of each `autograd.Function.forward` that we are inside."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return  # `Function.apply` turns forward gradients off, so this is the usual way out
    for frame in frames():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, BackwardCFunction):
                yield first
