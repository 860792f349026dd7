"""From a `process_group=` value to the ranks that it means, and the exchanges that layers hold."""

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm import _compat
from syncnorm.comm import discovery
from syncnorm.comm.channel import HEADER, HostMessage, Stop
from syncnorm.comm.device import DeviceMessage
from syncnorm.comm.errors import JobError
from syncnorm.comm.job import Job, UnreachableJob
from syncnorm.comm.mpi import world_ranks

# A kernel on the current stream writes this rank's doubles at the address `local`. `allreduce()` returns
# the first sum, or None where the host does not wait; `first()` always does. The sums are then at `total`.
Message = HostMessage | DeviceMessage

_CPU = torch.device("cpu")


class Group:
    """Some of a job's ranks. It connects them when the first message is opened."""

    def __init__(self, job: Job, members: tuple[int, ...]) -> None:
        self.job, self.members, self.transport = job, members, job.transport
        self.rank, self.size = members.index(job.rank), len(members)
        self._serials = itertools.count(1)

    def exchange(self, name: str, phase: str, width: int, shown: str | None = None) -> "Exchange":
        """A new exchange of `width` doubles, made just before its first use. Does not communicate.

        The ranks compare `name`. Messages use `shown` in its place, which may differ between ranks.
        Dropping the exchange frees its memory, except for what a CUDA graph has captured.
        """
        if width < 1:
            raise ValueError(f"an exchange needs at least one double, not {width}")
        place = f"the {phase} of {shown or name}"
        return Exchange(self, Stop(place, HEADER + width, next(self._serials), (phase, name)))


class Exchange:
    """One phase of one layer. Ranks that meet in different exchanges fail; their doubles never mix."""

    def __init__(self, group: Group, stop: Stop) -> None:
        self._group, self._stop = group, stop
        self._host: HostMessage | None = None
        self._staged: dict[tuple[int, int], HostMessage] = {}  # by device and stream
        self._device: dict[torch.device, DeviceMessage] = {}

    def open(self, device: torch.device) -> Message:
        """The message for the current stream. For the CPU it is always the same one."""
        if self._host is not None and device == _CPU:
            return self._host
        if message := self._device.get(device):
            return message.open()
        job, members, stop = self._group.job, self._group.members, self._stop
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise JobError(_refuse_capture(stop.place, job.adds_on(device)))
        if job.adds_on(device):
            self._device[device] = DeviceMessage(job.channel(members, stop.place, device), stop, device)
            return self._device[device]
        if device.type == "cpu":
            self._host = self._host or HostMessage(job.channel(members, stop.place), stop)
            return self._host
        index = torch.cuda.current_device() if device.index is None else device.index
        if (key := (index, _compat.current_raw_stream(index))) not in self._staged:
            channel = job.channel(members, stop.place)
            self._staged[key] = HostMessage(channel, stop, torch.cuda.current_stream(index))
        return self._staged[key]

    def sum(self, values: Tensor) -> Tensor:
        """All ranks' float64 `values` added, as a new tensor on the same device."""
        width = self._stop.length - HEADER
        if values.dtype != torch.float64 or values.numel() != width:
            raise ValueError(
                f"{self._stop.place} adds {width} float64 values, not {values.numel()} of {values.dtype}"
            )
        return self.open(values.device).sum(values.detach().reshape(-1)).view(values.shape)


def _refuse_capture(place: str, on_device: bool) -> str:
    if on_device:
        return f"A CUDA graph is capturing {place} on its first use. Run a warm-up step before the capture."
    return (
        f"A CUDA graph cannot capture {place}: MPI and Gloo add on the host, between two kernels. Use "
        'syncnorm.init(transport="torch") with one GPU for each rank, which adds with NCCL, or capture in '
        "eval mode."
    )


def _is_communicator(spec: object) -> bool:
    return isinstance(spec, getattr(sys.modules.get("mpi4py.MPI"), "Comm", ()))


def check_group(spec: Any) -> None:
    """Refuses a `process_group=` value that can name no group. Starts nothing and does not communicate."""
    if _is_communicator(spec):
        if not spec or spec.Is_inter():
            raise ValueError("process_group is a null, freed or inter-communicator; it must hold this rank")
    elif isinstance(spec, str):
        if spec != "node":
            raise ValueError(f'the only named process_group is "node", not {spec!r}')
    elif type(spec) is int:
        if spec == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("process_group is a torch process group that this rank is not a member of")
        if spec < 1:
            raise ValueError(f"process_group must count at least one rank, not {spec}")
    elif not isinstance(spec, dist.ProcessGroup | None):
        raise TypeError(
            'process_group must be None, "node", a number of ranks, an mpi4py communicator or a torch '
            f"process group, not {type(spec).__name__}"
        )


# By the identity of the value, which the entry keeps alive. Valid while torch's default group is the same.
_resolved: dict[int, tuple[object, Group | None]] = {}
_resolved_under: Callable[[], object] = type(None)
forget = _resolved.clear


def resolve(spec: Any) -> Group | None:
    """The group that `spec` means here, or None if that is this rank alone.

    Where the other ranks cannot be reached, it is a group of one with the transport "none", which serves a
    few forwards and refuses to train.
    """
    global _resolved_under
    entry, world = _resolved.get(id(spec)), _compat.process_groups.default_pg
    if entry is not None and world is _resolved_under():
        return entry[1]
    if world is not _resolved_under() or len(_resolved) >= 256:
        forget()
    _resolved_under = weakref.ref(world, lambda _: forget()) if world else type(None)
    check_group(spec)
    try:
        job, members = _find(spec)
        group = group_of(job, members) if job and (len(members) > 1 or discovery.forced) else None
    except discovery.Unreachable as error:
        group = Group(UnreachableJob(str(error)), (0,))
    if group:
        _forget_in_forks()
    _resolved[id(spec)] = spec, group
    return group


def group_of(job: Job, members: tuple[int, ...]) -> Group:
    ordered = tuple(sorted(members))
    return job.groups.setdefault(ordered, Group(job, ordered))


def _find(spec: Any) -> tuple[Job | None, tuple[int, ...]]:
    if spec == 1 and not discovery.forced:
        return None, ()
    if isinstance(spec, dist.ProcessGroup):
        if spec not in _compat.process_groups.pg_map:
            raise discovery.Unreachable("Its process_group has been destroyed.")
        return discovery.torch_job(), tuple(dist.get_process_group_ranks(spec))
    if _is_communicator(spec):
        return (
            (discovery.mpi_job(spec), world_ranks(spec)) if spec.size > 1 or discovery.forced else (None, ())
        )
    job = discovery.current_job()
    # One process is ordinary batch norm, so that a script written for a cluster also runs on a laptop.
    if job is None or spec is None or len(job.ranks) == 1:
        return job, job.ranks if job else ()
    if spec == "node":
        return job, job.node()
    if len(job.ranks) % spec:
        raise ValueError(f"process_group={spec} does not divide the job's {len(job.ranks)} ranks evenly")
    first = job.rank - job.rank % spec
    return job, job.ranks[first : first + spec]


@functools.cache
def _forget_in_forks() -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=forget)
