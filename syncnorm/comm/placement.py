"""Which cores, which device and which MPI a rank gets. Imports neither torch nor MPI."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any

import psutil

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def usable_cores() -> list[int]:
    """The logical cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def threads_per_core() -> int:
    return max(1, (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1))


def user_set_threads(environ: Mapping[str, str] = os.environ) -> bool:
    return any(environ.get(name) for name in THREAD_VARIABLES)


def core_share(mine: Collection[int], local_ranks: Sequence[Collection[int]]) -> Fraction:
    """How many cores are this rank's, when each is split among the local ranks that may run on it."""
    claims = Counter(core for cores in local_ranks for core in cores)
    return sum((Fraction(1, claims[core]) for core in mine), Fraction())


def thread_count(share: Fraction, smt: int = 1) -> int:
    """One thread for each physical core in a share of logical ones, `smt` to a core."""
    return max(1, share // smt)


def choose_device(requested: str | None, local_rank: int, gpus: int) -> str:
    """The device of a rank that sees `gpus` GPUs. Ranks share them in turn when there are too few."""
    kind, _, index = (requested or ("cuda" if gpus else "cpu")).partition(":")
    if kind == "cpu":
        return "cpu"
    if kind != "cuda":
        raise ValueError(f"syncnorm runs on 'cpu' and 'cuda' devices, not {requested!r}")
    if int(index or 0) >= gpus:
        raise ValueError(f"device {requested!r} was asked for, but this process sees {gpus} GPUs")
    return f"cuda:{index or local_rank % gpus}"


def mpi_vendor(mpi: Any) -> str:
    """`mpi4py.MPI.get_vendor` calls Cray's library MPICH."""
    return "Cray MPICH" if "CRAY MPICH" in mpi.Get_library_version() else mpi.get_vendor()[0]
