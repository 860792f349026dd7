"""`local()`, and how a checkpointed forward remembers having been inside it.

A recomputation enters again the blocks that lie inside its region. Whether the region itself began
inside a block is noted on it. Any block around the backward has no say.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from syncnorm import checkpointing


class _Block(NamedTuple):
    run: object  # the forward or recomputation that entered it


class _Current(threading.local):
    block: _Block | None = None


current = _Current()

# The layers that have made a local call which may be recomputed. No other need look for notes.
_checkpointed: "weakref.WeakSet[object]" = weakref.WeakSet()


@contextmanager
def local() -> Iterator[None]:
    """Inside this block, this thread's training-mode layers use this rank's batch alone.

    Nothing is communicated, in the block or in its backward, so one rank may run it by itself. Running
    statistics are updated from this rank's batch, and then differ between ranks.
    """
    enclosing, position = current.block, checkpointing.locate()
    _note(position)
    current.block = _Block(position.run)
    try:
        yield
    finally:
        current.block = enclosing


def is_local(site: object) -> bool:
    """Whether this call of a layer uses this rank's batch alone."""
    if current.block is None and site not in _checkpointed:
        return False
    position = checkpointing.locate()
    if _note(position):
        if position.recording or checkpointing.in_function():
            _checkpointed.add(site)
        return True
    if position.is_opaque() and site in _checkpointed:
        raise RuntimeError(
            "batch norm is being recomputed in backward, and cannot tell whether its first run was inside "
            "syncnorm.local(). Use torch.utils.checkpoint without compiled autograd, or enter local() "
            "inside the checkpointed function"
        )
    return False


def _note(position: checkpointing.Position) -> bool:
    """Whether calls are local here. Notes that on the regions that have no note yet.

    Every block does this before it starts, so such a region has been in this state since it began.
    """
    block = current.block
    alone = (block is not None and block.run == position.run) or bool(position.recall("local"))
    for notes in position.recording:
        notes.setdefault("local", alone)
    return alone
