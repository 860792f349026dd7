"""`low_memory()`: saves a recipe for a layer's output in place of the output.

The layer keeps its input and statistics for its own backward anyway, so the recipe costs no memory.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from syncnorm import _compat
from syncnorm.batchnorm.checks import Settings
from syncnorm.batchnorm.plan import plan_for
from syncnorm.inputs import is_wrapper


class _Kept:
    """A tensor that is saved as it is. Autograd leaves it to hooks to notice changes in place."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()  # or its node would hold itself
        self._version = _compat.version(tensor)

    def unpack(self) -> Tensor:
        if (version := _compat.version(self._tensor)) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {tuple(self._tensor.shape)} is at version {version}; "
                f"expected version {self._version} instead"
            )
        return self._tensor


class _Recipe:
    def __init__(self, y: Tensor, x: Tensor, mask: Tensor | None, saved: Tensor, settings: Settings) -> None:
        self._x, self._mask = _Kept(x), None if mask is None else _Kept(mask)
        self._saved, self._settings = saved, settings
        # Counts the writes to y and its views, without keeping their memory.
        self._witness = y.detach()
        self._witness.data = y.new_empty(0)

    def still_gives(self, view: Tensor) -> bool:
        unchanged = _compat.version(self._witness) == 0 == _compat.version(view)
        return unchanged and view.dtype == self._witness.dtype and not view.is_neg()

    def recompute(self) -> Tensor:
        """With a variance of 1, evaluation applies the saved gain and offset as they are, bit for bit."""
        x, mask = self._x.unpack(), self._mask and self._mask.unpack()
        mean, _, gain, offset = self._saved[:-1].view(4, -1).to(torch.promote_types(x.dtype, torch.float32))
        tensors = x, gain, offset, None, mask, mean, torch.ones_like(mean), None
        plan, addresses = plan_for(tensors, self._settings._replace(batch_statistics=False, eps=0.0))
        assert plan is not None
        return plan.forward(None, tensors, addresses, False, False)[0]


class _Recomputed(NamedTuple):
    recipe: _Recipe
    view: tuple[torch.Size, tuple[int, ...], int]

    def unpack(self) -> Tensor:
        return self.recipe.recompute().as_strided(*self.view)


def _unpack(packed: _Kept | _Recomputed) -> Tensor:
    return packed.unpack()


class _Block:
    def __init__(self) -> None:
        self.recipes: WeakKeyDictionary[torch.UntypedStorage, _Recipe] = WeakKeyDictionary()

    def pack(self, tensor: Tensor) -> _Kept | _Recomputed:
        if self.recipes and _compat.has_storage(tensor) and not (tensor.is_nested or is_wrapper(tensor)):
            recipe = self.recipes.get(tensor.untyped_storage())
            if recipe is not None and recipe.still_gives(tensor):
                return _Recomputed(recipe, (tensor.shape, tensor.stride(), int(tensor.storage_offset())))
        return _Kept(tensor)

    def note_output(
        self, y: Tensor, x: Tensor, mask: Tensor | None, saved: Tensor, settings: Settings
    ) -> None:
        # Under other hooks, such as a checkpoint's, x is not ours to keep.
        if y.requires_grad and _compat.innermost_saved_tensor_hooks() == (self.pack, _unpack):
            self.recipes[y.untyped_storage()] = _Recipe(y, x, mask, saved, settings)


class _Current(threading.local):
    block: _Block | None = None


current = _Current()


@contextmanager
def low_memory() -> Iterator[None]:
    """Around a forward: backward recomputes each layer's output instead of keeping it.

    That takes one more pass over the layer's input and no allreduce, and changes no bit of any gradient. An
    output that has a residual added, or that is changed in place, is kept as usual. So is everything in
    compiled code, and where other saved-tensor hooks are active.

    Writes that autograd cannot see, through `.data` or NumPy, are missing from a recomputed output.
    """
    if torch.compiler.is_compiling() or _compat.innermost_saved_tensor_hooks() is not None:
        yield
        return
    block = current.block = _Block()
    try:
        with torch.autograd.graph.saved_tensors_hooks(block.pack, _unpack):
            yield
    finally:
        current.block = None
        block.recipes.clear()
