"""`local()`, and what becomes of its calls when activation checkpointing runs them again.

A recomputation enters again the blocks inside its function, but not one that was around the checkpoint, and
torch does not say which first run it repeats. So such a recomputation is recognized and refused.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from syncnorm import _compat, tracing

_MOST_SPANS = 64


@dataclass
class Span:
    """The numbers of the autograd nodes that were made inside a block."""

    start: float
    stop: float = math.inf


class _Block:
    def __init__(self) -> None:
        self.backward, self.context = _compat.backward_id(), tracing.checkpoint_context()
        self.span = Span(_compat.next_node_number())
        open_blocks.append(self)

    def close(self) -> None:
        self.span.stop = _compat.next_node_number()
        open_blocks.remove(self)


class _Current(threading.local):
    block: _Block | None = None


current = _Current()
open_blocks: list[_Block] = []  # of all threads; torch.compile does not notice a change to `current`


@contextmanager
def local() -> Iterator[None]:
    """Inside this block, this thread's training-mode layers use this rank's batch alone.

    Nothing is communicated, in the block or in its backward, so one rank may run it by itself. Running
    statistics are updated from this rank's batch, and then differ between ranks.
    """
    enclosing = current.block
    block = current.block = tracing.uncompiled(_Block)()
    try:
        yield
    finally:
        tracing.uncompiled(_Block.close)(block)
        current.block = enclosing


def is_local(spans: list[Span]) -> bool:
    """Whether this call is inside a block. If a checkpoint began within it, the layer's `spans` gain it."""
    block = current.block
    if block is None or block.backward != _compat.backward_id():  # one around a backward has no say
        return False
    if block.context != tracing.checkpoint_context() and not (spans and spans[-1] is block.span):
        spans.append(block.span)
        if len(spans) > _MOST_SPANS:  # a wider span can only refuse more
            first, second = spans[:2]
            spans[:2] = [Span(min(first.start, second.start), max(first.stop, second.stop))]
    return True


def check_recomputation(spans: list[Span]) -> None:
    """Refuses a recomputation whose first run may have been in one of a layer's `spans`."""
    node = _compat.running_node_number()
    if any(node is None or span.start <= node < span.stop for span in spans):
        raise RuntimeError(
            "Activation checkpointing is recomputing a batch norm whose first run may have been inside "
            "syncnorm.local(). Enter local() inside the checkpointed function, or turn checkpointing off "
            "for that forward."
        )
