"""Jobs, groups and the allreduce behind every synchronized layer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from syncnorm.comm.errors import DivergenceError, JobError

if TYPE_CHECKING:
    from syncnorm.comm.groups import Exchange, Group, Message, check_group, resolve
    from syncnorm.comm.world import World, connect, force, init

# Names load on first use, so that the launcher can import this package's light modules without torch.
_WORLD = ["World", "connect", "force", "init"]
__all__ = ["DivergenceError", "Exchange", "Group", "JobError", "Message", "check_group", "resolve"]
__all__ += ["World", "connect", "force", "init"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'syncnorm.comm' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"syncnorm.comm.{'world' if name in _WORLD else 'groups'}"), name)
    return globals()[name]
