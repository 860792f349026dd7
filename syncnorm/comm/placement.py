"""Which cores and which MPI a rank gets. Imports neither torch nor MPI."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any

import psutil


def usable_cores() -> list[int]:
    """The logical cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def threads_per_core() -> int:
    return max(1, (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1))


def core_share(mine: Collection[int], local_ranks: Sequence[Collection[int]]) -> Fraction:
    """How many cores are this rank's, when each is split among the local ranks that may run on it."""
    claims = Counter(core for cores in local_ranks for core in cores)
    return sum((Fraction(1, claims[core]) for core in mine), Fraction())


def thread_count(share: Fraction) -> int | None:
    """One thread for each physical core in a share of logical ones, or None if the user has set a number."""
    chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    return None if chosen else max(1, share // threads_per_core())


def mpi_vendor(mpi: Any) -> str:
    """`mpi4py.MPI.get_vendor` calls Cray's library MPICH."""
    return "Cray MPICH" if "CRAY MPICH" in mpi.Get_library_version() else mpi.get_vendor()[0]
