"""Loads and starts MPI, and explains an MPI that does not fit its launcher."""

import ctypes
import os
import sys
from typing import Any

import mpi4py

from syncnorm.comm import shutdown
from syncnorm.comm.environment import Launch, detect_launch
from syncnorm.comm.errors import JobError

FINALIZED = "MPI has been finalized, so the ranks can no longer synchronize."


def load() -> Any:
    """`mpi4py.MPI`, started, and known to hold all the processes that the launcher announced."""
    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc(initialize=False, finalize=True)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise JobError(
            "mpi4py found no MPI library. Load your cluster's MPI module, or run "
            '`pip install "syncnorm[mpich]"`, or start the job with torchrun.'
        ) from error
    if MPI.Is_finalized():
        raise JobError(FINALIZED)
    launch, vendor = detect_launch(), MPI.get_vendor()[0]
    if not MPI.Is_initialized():
        # MPICH aborts at once when it meets a PMIx that it was not built for.
        deaf = vendor == "MPICH" and "pmix" not in MPI.Get_library_version().lower()
        if deaf and "PMIX_RANK" in os.environ and launch.launcher in ("openmpi", "srun"):
            raise JobError(explain_isolation(launch, vendor))
        # So does Open MPI under an srun that offers it no PMI at all.
        if launch.uses_mpi and launch.launcher == "srun" and not _offers_pmi() and vendor == "Open MPI":
            raise JobError(explain_isolation(launch, vendor))
        _start(MPI)
    if launch.uses_mpi and MPI.COMM_WORLD.size != launch.size:
        raise JobError(explain_isolation(launch, vendor))
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise JobError(
            "MPI was started below MPI_THREAD_SERIALIZED, but a CUDA backward runs on a thread of its own. "
            "Leave mpi4py.rc.thread_level and MPI4PY_RC_THREAD_LEVEL at their defaults."
        )
    return MPI


def _offers_pmi() -> bool:
    return any(name.startswith(("PMI_", "PMIX_")) for name in os.environ)


def _start(mpi: Any) -> None:
    # MPICH keeps its shared-memory allreduce for processes below THREAD_MULTIPLE.
    multiple = os.environ.get("MPI4PY_RC_THREAD_LEVEL") == "multiple"
    level = mpi.THREAD_MULTIPLE if multiple else mpi.THREAD_SERIALIZED
    # Through ctypes, because mpi4py holds the GIL while MPI waits for all ranks, which stops the watchdog.
    if code := ctypes.CDLL(mpi.__file__).MPI_Init_thread(None, None, level, ctypes.byref(ctypes.c_int())):
        raise JobError(f"MPI_Init_thread failed with code {code}.")
    for comm in (mpi.COMM_SELF, mpi.COMM_WORLD):
        comm.Set_errhandler(mpi.ERRORS_RETURN)


def started_size() -> int:
    """The size of COMM_WORLD, or 0 if nobody has started MPI."""
    mpi = shutdown.running_mpi()
    return mpi.COMM_WORLD.size if mpi else 0


def explain_isolation(launch: Launch, vendor: str) -> str:
    seen = f"{launch.size} processes were started, but under {vendor}, which mpi4py loaded, each is alone."
    if launch.launcher == "srun":
        return (
            f"{seen} srun gave it no PMI to find the others with. Use `srun --mpi=pmi2` for MPICH or "
            "`srun --mpi=pmix` for Open MPI (`srun --mpi=list` shows what there is), or `syncnorm launch`."
        )
    return (
        f"{seen} The mpirun belongs to another MPI. Use `syncnorm launch` or {vendor}'s own mpiexec, or "
        "point MPI4PY_LIBMPI at the library of the mpirun that you want."
    )


def world_ranks(comm: Any) -> tuple[int, ...]:
    mpi = sys.modules["mpi4py.MPI"]
    group, world = comm.Get_group(), mpi.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    group.Free()
    world.Free()
    if mpi.UNDEFINED in ranks:
        raise ValueError("process_group holds processes from outside COMM_WORLD")
    return tuple(ranks)
