"""From a `process_group=` value to the ranks that it means."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from syncnorm.comm import discovery
from syncnorm.comm.contract import Group
from syncnorm.comm.job import Job
from syncnorm.comm.mpi_library import world_ranks

_torch_state = dist.distributed_c10d._world

# By the identity of the value, which the entry keeps alive. Valid while torch's default group is the same.
_resolved: dict[int, tuple[object, Group | None]] = {}
_resolved_under = discovery.default_group_token()
_forced: str | None = None
_REMEMBERED = 256


def _is_communicator(spec: object) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(spec, mpi.Comm)


def check_group(spec: Any) -> None:
    """Refuses a `process_group=` value that can name no group. Starts nothing and does not communicate."""
    discovery.guard_early()
    if spec is None or isinstance(spec, dist.ProcessGroup):
        return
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
    else:
        raise TypeError(
            'process_group must be None, "node", a number of ranks, an mpi4py communicator or a torch '
            f"process group, not {type(spec).__name__}"
        )


def resolve(spec: Any) -> Group | None:
    """The group that `spec` means here, or None if that is this rank alone."""
    entry = _resolved.get(id(spec))
    if entry is None or _torch_state._default_pg is not _resolved_under():
        return _resolve_anew(spec)
    return entry[1]


def _resolve_anew(spec: Any) -> Group | None:
    global _resolved_under
    if _torch_state._default_pg is not _resolved_under() or len(_resolved) >= _REMEMBERED:
        _resolved.clear()
    _resolved_under = discovery.default_group_token(_resolved.clear)
    check_group(spec)
    job, members = _find(spec)
    group = job.group(members) if job and (len(members) > 1 or _forced) else None
    _resolved[id(spec)] = spec, group
    return group


def _find(spec: Any) -> tuple[Job | None, tuple[int, ...]]:
    if spec == 1 and not _forced:
        return None, ()
    if isinstance(spec, dist.ProcessGroup):
        if spec not in _torch_state.pg_map:
            raise ValueError("process_group is a torch process group that has been destroyed")
        return discovery.torch_job(), tuple(dist.get_process_group_ranks(spec))
    if _is_communicator(spec):
        return (discovery.mpi_job(spec), world_ranks(spec)) if spec.size > 1 or _forced else (None, ())
    job = discovery.job_on(_forced) if _forced else discovery.current_job()
    # One process is ordinary batch norm, so that a script written for a cluster also runs on a laptop.
    if job is None or spec is None or len(job.ranks) == 1:
        return job, job.ranks if job else ()
    if spec == "node":
        return job, job.node()
    if len(job.ranks) % spec:
        raise ValueError(f"process_group={spec} does not divide the job's {len(job.ranks)} ranks evenly")
    first = job.rank - job.rank % spec
    return job, job.ranks[first : first + spec]


def connect(transport: str) -> Group:
    """All ranks on "mpi" or "torch", whichever the layers use. It really exchanges, even among one rank."""
    job = discovery.job_on(transport)
    return job.group(job.ranks)


@contextlib.contextmanager
def force(transport: str) -> Iterator[None]:
    """Inside, layers exchange on `transport`, even in a world of one. For benchmarks and tests."""
    global _forced
    discovery.job_on(transport)
    before, _forced = _forced, transport
    _resolved.clear()
    try:
        yield
    finally:
        _forced = before
        _resolved.clear()


def forget() -> None:
    _resolved.clear()


os.register_at_fork(after_in_child=forget)
