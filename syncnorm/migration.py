"""Opens models that release 0.1 pickled. They name inner modules that have since moved."""

import sys
from functools import partial
from pkgutil import resolve_name
from types import MethodType, ModuleType
from typing import Any

# Replaces a communicator in a pickle, so that a subgroup never becomes the whole job.
LOST_GROUP = "a group that was lost in pickling"

_MOVED = {
    "syncnorm.batchnorm.counterparts": {"blank_layer": "syncnorm:unpickle_layer"},
    "syncnorm.batchnorm.fusion": {
        "FusedForward": f"{__name__}:_fused_forward",
        "_replica": f"{__name__}:_replica",
    },
    "syncnorm.batchnorm.site": {"Site": f"{__name__}:_site", "LostGroup": f"{__name__}:_LostGroup"},
}


def restore_old_modules() -> None:
    """Unpickling imports a module's package first, so that package can call this just in time."""
    for name, names in _MOVED.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = partial(_find, names)


def _find(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return resolve_name(names[name])


class _LostGroup:
    pass


def _site(process_group: Any, origin: str, path: str | None) -> Any:
    lost = isinstance(process_group, _LostGroup)
    return resolve_name("syncnorm:unpickle_member")(LOST_GROUP if lost else process_group, path or "")


def _fused_forward(module: Any) -> MethodType:
    """Makes the `forward` attribute of a module that is still blank. Once whole, it is fused anew."""

    def restore(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        state.pop("_replicate_for_data_parallel", None)
        module.__setstate__({name: value for name, value in state.items() if value is not forward})
        resolve_name("syncnorm.conversion.fusion:fuse")(module)

    forward = MethodType(type(module).forward, module)
    vars(module)["__setstate__"] = restore
    return forward


def _replica(module: Any) -> Any:
    return type(module)._replicate_for_data_parallel(module)


def upgrade_layer(attributes: dict[str, Any]) -> dict[str, Any]:
    """A pickled layer's attributes, in today's form."""
    if "_site" not in attributes:
        return attributes
    attributes = dict(attributes)
    extras = "activation", "negative_slope", "use_global_stats", "unbiased_running_var"
    ours = {"_member": attributes.pop("_site"), "_extras": tuple(map(attributes.pop, extras))}
    return attributes | ours
