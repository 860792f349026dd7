"""What the launcher's environment variables say about this process. Imports neither torch nor MPI."""

import multiprocessing
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from syncnorm.comm.errors import JobError

Launcher = Literal["torchrun", "openmpi", "hydra", "env", "srun", "pmi", "none"]

_CLAIM = "SYNCNORM_RANK_OWNER"


@dataclass(frozen=True)
class Launch:
    """This process's place in the job, as its launcher announced it."""

    launcher: Launcher = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def uses_mpi(self) -> bool:
        return self.launcher in ("openmpi", "hydra", "srun", "pmi") and self.size > 1


# The innermost launcher comes first: mpirun may start torchrun, and srun may start either.
# Each row: the variable that gives it away, then those for rank, size, local rank and local size.
_TORCH = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE"
_OPEN_MPI = " ".join(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_VARIABLES: dict[Launcher, str] = {
    "torchrun": f"TORCHELASTIC_RUN_ID {_TORCH}",
    "openmpi": f"OMPI_COMM_WORLD_SIZE {_OPEN_MPI}",
    "hydra": "MPI_LOCALNRANKS PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "env": f"WORLD_SIZE {_TORCH}",
    # Not SLURM_NTASKS: a lone process in a batch script inherits that from the allocation.
    "srun": "SLURM_STEP_NUM_TASKS SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID -",
    "pmi": "PMI_SIZE PMI_RANK PMI_SIZE PMI_LOCAL_RANK PMI_LOCAL_SIZE",
}


def detect_launch(environ: Mapping[str, str] = os.environ) -> Launch:
    for launcher, names in _VARIABLES.items():
        sign, *fields = names.split()
        if not environ.get(sign):
            continue
        rank, size, local_rank, local_size = (_number(environ, name) for name in fields)
        # Images and schedulers export WORLD_SIZE=1, which must not hide the launcher behind it.
        if launcher == "env" and size <= 1:
            continue
        return Launch(launcher, rank, max(size, 1), local_rank, max(local_size, local_rank + 1))
    return Launch()


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "").strip() or "0"
    if not text.isdecimal():
        raise JobError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text)


def launched_with_others() -> bool:
    """Unlike `detect_launch`, this never raises, so it is safe during an import."""
    sizes = (os.environ.get(names.split()[2], "") for names in _VARIABLES.values())
    return any(size not in ("", "0", "1") for size in sizes)


def claim_rank() -> None:
    """Marks this process as the rank, so that those it starts know they only inherit its variables."""
    os.environ[_CLAIM] = f"{os.getpid()} {detect_launch()}"


def is_worker() -> bool:
    """Whether this is a rank's helper, such as a DataLoader worker, and not a rank itself."""
    launch = detect_launch()
    owner, _, claimed = os.environ.get(_CLAIM, "").partition(" ")
    if claimed == str(launch) and owner != str(os.getpid()):
        return True
    # Set while a spawned process imports the script, before it knows its parent.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return True
    return launch.uses_mpi and multiprocessing.parent_process() is not None
