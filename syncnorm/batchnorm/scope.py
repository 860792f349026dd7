"""`local()`, and how a checkpointed forward remembers having been inside it."""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from syncnorm import tracing


@dataclass
class Span:
    """One `local()` block, as the numbers of the autograd nodes made in it."""

    in_backward: bool
    hook: object  # the saved-tensor hook at its start
    start: int
    stop: int = sys.maxsize


class _Current(threading.local):
    span: Span | None = None


current = _Current()


@contextmanager
def local() -> Iterator[None]:
    """Inside this block, this thread's training-mode layers use this rank's batch alone.

    Nothing is communicated, in the block or in its backward, so one rank may run it by itself. Running
    statistics are updated from this rank's batch, and then differ between ranks.
    """
    enclosing = current.span
    span = current.span = Span(tracing.in_backward(), tracing.saved_tensor_hook(), tracing.next_node_number())
    try:
        yield
    finally:
        span.stop, span.hook = tracing.next_node_number(), None
        current.span = enclosing


def is_local(visited: deque[Span], recomputing: bool) -> bool:
    """Whether a layer's call is local. `visited` is the layer's record of the blocks it has run in."""
    span = current.span
    if recomputing and not (span is not None and span.in_backward):
        # Backward may run outside the block, or inside another: repeat what the first run did.
        node = tracing.running_node_number() if visited else -1
        return any(earlier.start <= node < earlier.stop for earlier in visited)
    if span is not None and not recomputing and not (visited and visited[-1] is span):
        # Only a checkpoint begun inside the block is replayed without entering the block again.
        maybe_checkpointed = tracing.saved_tensor_hook() is not span.hook or not torch.is_grad_enabled()
        if maybe_checkpointed:
            visited.append(span)
    return span is not None
