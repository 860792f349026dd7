"""From a `process_group=` value to the ranks that it means, and the exchanges that layers hold."""

import itertools
import os
import sys
import weakref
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

_WARM_UP = " on its first use. Run a warm-up step before the capture."
_USE_NCCL = (
    ': MPI and Gloo add on the host, between two kernels. Use syncnorm.init(transport="torch") with one GPU '
    "for each rank, which adds with NCCL, or capture in eval mode."
)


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
        self._messages: dict[object, Message] = {}  # by device, or by stream if staged through the host

    def open(self, device: torch.device) -> Message:
        """The message for the current stream. For the CPU it is always the same one."""
        if message := self._messages.get(device):
            return message.open() if isinstance(message, DeviceMessage) else message
        job, members, stop = self._group.job, self._group.members, self._stop
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise JobError(
                f"A CUDA graph cannot capture {stop.place}{_WARM_UP if job.on_device else _USE_NCCL}"
            )
        if job.adds_on(device):
            self._messages[device] = DeviceMessage(job.channel(members, stop.place, device), stop, device)
            return self._messages[device]
        key = device if device.type == "cpu" else (device, _compat.current_raw_stream(device.index))
        if key not in self._messages:
            stream = None if device.type == "cpu" else torch.cuda.current_stream(device)
            self._messages[key] = HostMessage(job.channel(members, stop.place), stop, stream)
        return self._messages[key]

    def sum(self, values: Tensor) -> Tensor:
        """All ranks' float64 `values` added, as a new tensor on the same device."""
        width = self._stop.length - HEADER
        if values.dtype != torch.float64 or values.numel() != width:
            raise ValueError(
                f"{self._stop.place} adds {width} float64 values, not {values.numel()} of {values.dtype}"
            )
        message = self.open(values.device)
        message.values.copy_(values.detach().reshape(-1))
        message.allreduce()
        return message.sums.clone().view(values.shape)


def is_communicator(spec: object) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(spec, getattr(mpi, "Comm", ()))


def check_group(spec: Any) -> None:
    """Refuses a `process_group=` value that can name no group. Starts nothing and does not communicate."""
    if is_communicator(spec):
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


# By the identity of the value, which the entry keeps alive, and of torch's default group and this process.
_resolved: dict[tuple[int, int, int], tuple[Group | None, object, object]] = {}
forget = _resolved.clear


def resolve(spec: Any) -> Group | None:
    """The group that `spec` means here, or None if that is this rank alone.

    Where the other ranks cannot be reached, it is a group of one with the transport "none", which serves a
    few forwards and refuses to train.
    """
    world = _compat.process_groups.default_pg
    if entry := _resolved.get(key := (id(spec), id(world), os.getpid())):
        return entry[0]
    if len(_resolved) >= 256 or next(iter(_resolved), key)[1:] != key[1:]:
        forget()
    check_group(spec)
    try:
        group = _find(spec)
    except discovery.Unreachable as error:
        group = Group(UnreachableJob(str(error)), (0,))
    _resolved[key] = group, spec, world and weakref.ref(world, lambda _: forget())
    return group


def group_of(job: Job, members: tuple[int, ...]) -> Group:
    ordered = tuple(sorted(members))
    return job.groups.setdefault(ordered, Group(job, ordered))


def _find(spec: Any) -> Group | None:
    job: Job | None
    if not discovery.forced and (spec.size if is_communicator(spec) else spec) == 1:
        return None
    if is_communicator(spec):
        job, members = discovery.mpi_job(spec), world_ranks(spec)
    elif isinstance(spec, dist.ProcessGroup):
        if spec not in _compat.process_groups.pg_map:
            raise discovery.Unreachable("Its process_group has been destroyed.")
        job, members = discovery.torch_job(), tuple(dist.get_process_group_ranks(spec))
    elif not (job := discovery.current_job()):
        return None  # ordinary batch norm, so that a script written for a cluster also runs on a laptop
    elif spec in (None, "node") or len(job.ranks) == 1:
        members = job.node if spec == "node" else job.ranks
    elif len(job.ranks) % spec:
        raise ValueError(f"process_group={spec} does not divide the job's {len(job.ranks)} ranks evenly")
    else:
        members = job.ranks[job.rank // spec * spec :][:spec]
    return group_of(job, members) if len(members) > 1 or discovery.forced else None
