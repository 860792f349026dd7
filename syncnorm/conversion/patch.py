"""`patch()`: converts the models of a script that knows nothing of syncnorm."""

import atexit
import contextlib
import copyreg
import functools
import inspect
import math
import multiprocessing
import sys
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from syncnorm import comm
from syncnorm._compat import BatchNormBase
from syncnorm.batchnorm.member import Member
from syncnorm.batchnorm.modules import Synchronized
from syncnorm.comm.environment import detect_launch
from syncnorm.conversion import bypass, fusion, pickles
from syncnorm.conversion.convert import convert
from syncnorm.conversion.counterparts import is_stock
from syncnorm.conversion.description import describe

_active: "Patch | None" = None


def patch(process_group: Any = None, *, fuse: bool = False) -> "Patch":
    """From here on, a model that is handed to DDP, FSDP or a sync batch norm converter is converted.

    So is a layer that is built as `nn.SyncBatchNorm`. Converted models are pickled as plain PyTorch. Takes
    the arguments of `convert`. Returns a handle with `remove()`, which is also a context manager. A second
    call returns the same handle, with the new arguments.
    """
    global _active
    comm.check_group(process_group)
    _active = _active or Patch()
    _active.process_group, _active.fuse = process_group, fuse
    return _active


class Patch:
    process_group: Any = None
    fuse = False

    def __init__(self) -> None:
        from torch.distributed import fsdp  # slow to import

        self._undo = contextlib.ExitStack()
        self._unreported: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()  # fused?
        self._converted = self._synchronized = False
        self._wrapper_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        for wrapper in DistributedDataParallel, fsdp.FullyShardedDataParallel:
            self._set(wrapper, "__init__", self._converting(wrapper.__init__))
        self._set(nn.SyncBatchNorm, "convert_sync_batchnorm", staticmethod(self._adopt))
        self._set(Member, "meet", self._reporting(Member.meet))
        self.replace(fsdp.fully_shard, self._converting(fsdp.fully_shard))
        self._undo.callback(register_module_module_registration_hook(self._on_new_child).remove)
        self._undo.callback(bypass.watched.clear)
        self._undo.callback(atexit.unregister, atexit.register(self._at_exit))

    def remove(self) -> None:
        """Restores torch. Models stay converted, until `syncnorm.revert`."""
        global _active
        self._undo.close()
        _active = None if _active is self else _active

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _set(self, cls: type, name: str, value: Any) -> None:
        self._undo.callback(setattr, cls, name, vars(cls)[name])
        setattr(cls, name, value)

    def replace(self, function: Any, substitute: Any) -> None:
        """Until `remove`, also in the modules that have imported the function by name."""
        _rebind(function, substitute)
        self._undo.callback(_rebind, substitute, function)

    def _adopt(self, module: nn.Module, process_group: Any = None, *, default: Any = None) -> nn.Module:
        """Converts `module`. New layers with no group get `default`, or else that of `patch`."""
        new = {each for each in module.modules() if not isinstance(each, Synchronized)}
        convert(module, process_group, fuse=self.fuse)
        if not self._converted:  # no sooner, since the redirect breaks torch.compile's graph
            self.replace(nn.functional.batch_norm, bypass.redirected(nn.functional.batch_norm))
            self._converted = True
        fused = {row.name for row in describe(module) if row.status == "fused"}
        for name, each in module.named_modules():
            if is_layer := isinstance(each, Synchronized):
                group = default if default is not None and each in new else self.process_group
                if each.process_group is None and group is not None:
                    each.process_group = group
                bypass.watched.add(each)
                self._unreported[each] = self._unreported.get(each) or (name or "(model)") in fused
            if (is_layer or fusion.is_fused(each)) and type(each) not in copyreg.dispatch_table:
                self._pickle_plainly(type(each))
        return module

    def _pickle_plainly(self, cls: type) -> None:
        copyreg.pickle(cls, self._reduce)
        self._undo.callback(copyreg.dispatch_table.pop, cls, None)
        for method in {"__copy__", "__deepcopy__"} - {*dir(cls)}:
            setattr(cls, method, pickles.copy_converted)
            self._undo.callback(delattr, cls, method)

    def _reduce(self, module: Any) -> Any:
        """A group that the script chose stays in the pickle, so that it cannot become the whole job."""
        group = module.process_group if isinstance(module, Synchronized) else None
        # Wrapping the loaded model brings these back.
        is_chosen = group not in (None, self.process_group, dist.group.WORLD, *self._wrapper_groups)
        return module.__reduce_ex__(2) if is_chosen else pickles.reduce_to_plain(module)

    def _converting(self, wrap: Callable[..., Any]) -> Callable[..., Any]:
        """DDP's or FSDP's constructor, or `fully_shard`, converting its module first."""

        @functools.wraps(wrap)
        def converting(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(wrap).bind(*args, **kwargs)
            given = call.arguments["module"]
            for model in given if isinstance(given, list) else [given]:
                if isinstance(model, nn.Module) and any(hasattr(m, "running_mean") for m in model.modules()):
                    group = _subgroup(call.arguments) if self.process_group is None else None
                    self._wrapper_groups.update([] if group is None else [group])
                    self._adopt(model, default=group)
            # Frameworks name a device even where there is only the CPU, and DDP refuses that.
            if "device_ids" in call.arguments and not torch.accelerator.is_available():
                call.arguments.update(device_ids=None, output_device=None)
            return wrap(*call.args, **call.kwargs)

        return converting

    def _on_new_child(self, parent: nn.Module, name: str, child: Any) -> Any:
        """Takes each `nn.SyncBatchNorm`. If a converter made it from a layer, that layer stays instead."""
        if not isinstance(child, nn.SyncBatchNorm) or isinstance(child, Synchronized):
            return None
        group, old = child.process_group, getattr(parent, name, None)
        layer: Any = old if is_stock(type(child)) and _is_made_from(child, old) else child
        try:
            return self._adopt(layer, group)
        except TypeError as error:
            raise TypeError(f"{name!r} in {type(parent).__name__}: {error}") from None

    def _reporting(self, meet: Callable[..., Any]) -> Callable[..., Any]:
        """Only a layer's first exchange shows that it is synchronized, and with whom."""

        def reporting(member: Member, group: comm.Group, device: torch.device) -> Any:
            exchanges = meet(member, group, device)
            if group.size > 1:
                if self._unreported and group.job.rank == 0:
                    fused = list(self._unreported.values())
                    _say(
                        f"{len(fused)} batch norm layer{'s' * (len(fused) > 1)} synchronized "
                        f"({sum(fused)} fused) over {group.size} ranks, transport {group.transport}"
                    )
                self._synchronized = True
                self._unreported.clear()
            return exchanges

        return reporting

    def _at_exit(self) -> None:
        failed = hasattr(sys, "last_value")
        if self._synchronized or failed or detect_launch().rank or multiprocessing.parent_process():
            return
        reason = (
            "no converted layer was trained together with another rank"
            if self._converted
            else "no model with a batch norm was given to DDP, FSDP or a sync converter in this process"
        )
        _say(f"nothing was synchronized: {reason}")


def _say(line: str) -> None:
    sys.stderr.write(f"syncnorm: {line}\n")


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        if inspect.getattr_static(module, old.__name__, None) is old:
            setattr(module, old.__name__, new)


def _is_made_from(new: nn.Module, old: Any) -> bool:
    return (
        isinstance(old, BatchNormBase | Synchronized)
        and all(getattr(new, name) is getattr(old, name) for name in ("weight", "running_mean"))
        and all(getattr(new, name) == getattr(old, name) for name in ("num_features", "eps", "momentum"))
    )


def _subgroup(arguments: dict[str, Any]) -> Any:
    """The ranks that a wrapper's arguments share the batch among, or None for the whole job."""
    mesh, group = arguments.get("mesh", arguments.get("device_mesh")), arguments.get("process_group")
    if mesh is not None:
        groups = mesh.get_all_groups()
    else:
        groups = [] if group is None else list(group) if isinstance(group, tuple) else [group]
    groups = [each for each in groups if dist.get_world_size(each) > 1] or groups[:1]
    if not groups or math.prod(map(dist.get_world_size, groups)) == dist.get_world_size():
        return None
    if len(groups) > 1:
        raise ValueError(
            "The model is replicated and sharded over part of the job, and no one process group holds those "
            "ranks. Pass one to syncnorm.patch(process_group)."
        )
    return groups[0]
