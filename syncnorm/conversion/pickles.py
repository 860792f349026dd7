"""What `patch` gives converted classes, so that they are pickled as plain PyTorch but copied as they are."""

import copy
from typing import Any

from torch import nn

from syncnorm.batchnorm.modules import Synchronized
from syncnorm.conversion import bypass, fusion
from syncnorm.conversion.convert import STATE, class_before
from syncnorm.conversion.counterparts import Unconvertible, is_stock


def reduce_to_plain(module: nn.Module) -> Any:
    """What `__reduce_ex__` would give for this one module after `revert`, if that loses no setting."""
    try:
        cls = class_before(module) or fusion.unfused_class(type(module))
    except Unconvertible:
        return module.__reduce_ex__(2)
    plain: Any = object.__new__(cls)
    ours = STATE if isinstance(module, Synchronized) else ()
    vars(plain).update(item for item in vars(module).items() if item[0] not in ours)
    if isinstance(plain, nn.SyncBatchNorm):
        plain.process_group = None
    make, arguments, *state = plain.__reduce_ex__(2)
    if is_stock(cls):  # `torch.load(weights_only=True)` can allow a class, but not `object.__new__`
        return cls, (plain.num_features,), *state
    # Pickle accepts `__newobj__` only with the class that the object really has.
    return object.__new__ if make.__name__ == "__newobj__" else make, arguments, *state


def copy_converted(module: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """`__copy__` and `__deepcopy__`. Without them, `copy` would go by `copyreg` and undo the conversion."""
    twin, state = object.__new__(type(module)), module.__getstate__()
    if memo is not None:
        memo[id(module)] = twin
        state = copy.deepcopy(state, memo)
    twin.__setstate__(state)
    if module in bypass.watched:
        bypass.watched.add(twin)
    return twin
