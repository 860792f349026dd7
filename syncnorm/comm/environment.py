"""What the launcher's environment variables say about this process. Imports neither torch nor MPI."""

import multiprocessing
import os
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

from syncnorm.comm.errors import JobError

_OWNER = "SYNCNORM_RANK_OWNER"  # the process that is the rank
EXPORTED = "SYNCNORMEXPORTED"  # the RANK and WORLD_SIZE that were copied from an MPI launcher's

# The innermost launcher comes first: mpirun may start torchrun, and srun may start either.
# Each row: the variable that gives it away, then those for rank, size, local rank and local size.
_TORCH = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE"
_OPEN_MPI = " ".join(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_VARIABLES = {
    "torchrun": f"TORCHELASTIC_RUN_ID {_TORCH}",
    "openmpi": f"OMPI_COMM_WORLD_SIZE {_OPEN_MPI}",
    "hydra": "MPI_LOCALNRANKS PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "env": f"WORLD_SIZE {_TORCH}",
    # Not SLURM_NTASKS: a lone process in a batch script inherits that from the allocation.
    "srun": "SLURM_STEP_NUM_TASKS SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID -",
    "pmi": "PMI_SIZE PMI_RANK PMI_SIZE PMI_LOCAL_RANK PMI_LOCAL_SIZE",
    "pals": "PALS_RANKID PALS_RANKID - PALS_LOCAL_RANKID PALS_LOCAL_SIZE",
    "pmix": "PMIX_RANK PMIX_RANK - - -",
}


class Launch(NamedTuple):
    """This process's place in the job, as its launcher announced it."""

    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_job(self) -> bool:
        """Whether a launcher started this process. An interactive Slurm shell is only a step of one task."""
        return self.size > 1 or self.launcher not in ("none", "srun")

    @property
    def knows_size(self) -> bool:
        """If not, only MPI does, and `size` is the least that it can be."""
        return self.launcher not in ("pals", "pmix")

    @property
    def uses_mpi(self) -> bool:
        return self.launcher not in ("none", "torchrun", "env") and (self.size > 1 or not self.knows_size)


def detect_launch(environ: Mapping[str, str] = os.environ) -> Launch:
    for launcher, names in _VARIABLES.items():
        sign, *fields = names.split()
        if not environ.get(sign):
            continue
        rank, size, local_rank, local_size = (_number(environ, name) for name in fields)
        # Images and schedulers export WORLD_SIZE=1, which must not hide the launcher behind it.
        if launcher == "env" and (size <= 1 or environ.get(EXPORTED) == f"{rank} {size}"):
            continue
        if launcher == "srun":  # as in "4(x2),3"
            runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
            tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
            local_size = dict(enumerate(tasks)).get(_number(environ, "SLURM_NODEID"), 0)
        rank, local_size = max(rank, local_rank), max(local_size, local_rank + 1)  # Lightning sets no RANK
        return Launch(launcher, rank, size or max(rank + 1, local_size), local_rank, local_size)
    return Launch()


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "").strip() or "0"
    if not text.isdecimal():
        raise JobError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text)


def torchrun_variables(launch: Launch, *master: object) -> dict[str, str]:
    """What torchrun tells a rank. Under an MPI launcher, `master` is the node's number, a host and a port."""
    names = [*_TORCH.split(), "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT", EXPORTED]
    values = [*launch[1:], *master, f"{launch.rank} {launch.size}"] if master else launch[1:]
    return dict(zip(names, map(str, values), strict=False))


def order_nccl_launches() -> None:
    """DDP's communicator and ours share a GPU, which is safe only if their kernels start in one order."""
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def claim_rank() -> None:
    """Marks this process as the rank, so that those it starts know they only inherit its variables."""
    if (launch := detect_launch()).size > 1 or launch.uses_mpi:
        os.environ[_OWNER] = f"{os.getpid()} {launch[:3]}"


def is_worker() -> bool:
    """Whether this is a rank's helper, such as a DataLoader worker, and not a rank itself."""
    launch = detect_launch()
    owner, _, claimed = os.environ.get(_OWNER, "").partition(" ")
    if claimed == str(launch[:3]) and owner != str(os.getpid()):
        return True
    if multiprocessing.parent_process():
        return launch.uses_mpi
    # While a spawned process imports the script, it has its name but not yet its parent.
    return multiprocessing.current_process().name != "MainProcess" and "-c" in sys.orig_argv
