"""Jobs, groups and the allreduce behind every synchronized layer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from syncnorm.comm import exit_hook
from syncnorm.comm.environment import launched_with_others

if TYPE_CHECKING:
    from syncnorm.comm.contract import Exchange, Group, Message
    from syncnorm.comm.errors import DivergenceError, JobError
    from syncnorm.comm.groups import check_group, connect, force, resolve
    from syncnorm.comm.world import World, init

# Names load on first use, so the launcher can import `environment` and `placement` without torch.
_HOMES = {
    "DivergenceError": "errors",
    "Exchange": "contract",
    "Group": "contract",
    "JobError": "errors",
    "Message": "contract",
    "World": "world",
    "check_group": "groups",
    "connect": "groups",
    "force": "groups",
    "init": "world",
    "resolve": "groups",
}

__all__ = [
    "DivergenceError",
    "Exchange",
    "Group",
    "JobError",
    "Message",
    "World",
    "check_group",
    "connect",
    "force",
    "init",
    "resolve",
]


if launched_with_others():
    exit_hook.prepare()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'syncnorm.comm' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"syncnorm.comm.{_HOMES[name]}"), name)
    return globals()[name]
