"""What this machine offers a job: an MPI library, its mpiexec and GPUs. Starts neither MPI nor torch."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import mpi4py
import psutil

from syncnorm.cli import LaunchError
from syncnorm.comm.placement import mpi_vendor

_INSTALL = "Load your cluster's MPI module, install openmpi-bin, or run: pip install mpich"


class Library(NamedTuple):
    vendor: str
    version: tuple[int, ...]
    path: Path | None

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"

    def __str__(self) -> str:
        return f"{self.vendor} {'.'.join(map(str, self.version))}" + (f" ({self.path})" if self.path else "")


def find_library() -> Library:
    """The MPI library that mpi4py loads, which is the one the ranks will load."""
    mpi4py.rc.initialize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        chosen = os.environ.get("MPI4PY_LIBMPI")
        cause = f"MPI4PY_LIBMPI is {chosen!r}" if chosen else str(error).splitlines()[0]
        raise LaunchError(f"mpi4py finds no MPI library ({cause}). {_INSTALL}") from None
    mapped = (Path(region.path) for region in psutil.Process().memory_maps()) if psutil.LINUX else ()
    path = next((path for path in mapped if re.match(r"libmpi(ch)?\.", path.name)), None)
    return Library(mpi_vendor(MPI), MPI.get_vendor()[1], path)


def find_mpiexec(library: Library, chosen: str | None = None) -> str:
    """The library's own mpiexec. Under another MPI's, every process would be rank 0 of 1."""
    if chosen and (found := shutil.which(chosen)) and belongs_to(found, library):
        return os.path.abspath(found)
    if chosen:
        raise LaunchError(
            f"{chosen} is no program, or does not belong to {library}, which mpi4py loads. "
            "Leave out --mpiexec, or set MPI4PY_LIBMPI to the library that it does belong to"
        )
    # Beside the library first: its environment need not be activated.
    folders = [str(prefix / "bin") for prefix in library.path.parents[:3]] if library.path else []
    for folder in [*folders, *os.get_exec_path()]:
        for name in "mpiexec", "mpiexec.openmpi" if library.is_open_mpi else "mpiexec.hydra":
            if (found := shutil.which(name, path=folder)) and belongs_to(found, library):
                return os.path.abspath(found)
    raise LaunchError(
        f"mpi4py loads {library}, but its mpiexec is neither beside it nor on PATH. "
        f"Name it with --mpiexec. {_INSTALL}"
    )


def belongs_to(mpiexec: str, library: Library) -> bool:
    banner = ask([mpiexec, "--version"])
    if library.is_open_mpi:
        return bool(re.search(rf"\((Open MPI|OpenRTE)\) {library.version[0]}\.", banner))
    return "HYDRA" in banner or "Intel(R) MPI" in banner


def ask(command: list[str]) -> str:
    """What a quick query prints, or nothing if it cannot run."""
    try:
        return subprocess.run(command, input="", capture_output=True, errors="replace", timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def count_gpus() -> int:
    """Asks the driver, which honours CUDA_VISIBLE_DEVICES and opens no context for this."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
