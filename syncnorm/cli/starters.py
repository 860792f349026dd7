"""How MPICH's mpiexec, Open MPI's mpiexec and Slurm's srun are each told to start a job."""

import os
import re
import shutil
import signal
from typing import NamedTuple

from syncnorm.cli.machine import Library, ask

# Options and variables by which the user binds ranks to cores.
_BINDING = re.compile(
    r"--?(bind|map-by|cpu-|cpus-per|rankfile|rf$)|.*_binding_policy|HYDRA_BINDING|I_MPI_PIN_DOMAIN"
)
# These describe one host or one launch, or Open MPI passes them on by itself.
_STAYS_HERE = re.compile(r"(OMPI|OPAL|PRTE|PMIX?|SLURM|SSH|XDG|BASH)_.*|HOSTNAME|DISPLAY|TMPDIR|(OLD)?PWD|_")


class Starter(NamedTuple):
    """A command, up to the program that it starts."""

    command: list[str]
    carriers: dict[int, int]  # a signal that the starter would act on travels as one that it forwards
    leaves_unbound: bool

    @property
    def signal_meanings(self) -> list[tuple[int, int]]:
        """How the shim reads the carriers back. SIGINT has a meaning of its own, and stays."""
        return [(carrier, meant) for meant, carrier in self.carriers.items() if carrier != signal.SIGINT]


def mpiexec(program: str, library: Library, ranks: int, hosts: dict[str, int], extra: list[str]) -> Starter:
    host_list = ",".join(f"{name}:{count}" for name, count in hosts.items())
    unbound = not any(map(_BINDING.match, [*extra, *filter(os.environ.get, os.environ)]))
    carriers: dict[int, int]
    if not library.is_open_mpi:
        options = ["-hosts", host_list] if hosts else []
        carriers = {signal.SIGUSR2: signal.SIGQUIT}
    else:
        # It counts physical cores as slots, pins small jobs to one core a rank, and refuses containers' root.
        options = ["--oversubscribe"]
        options += ["--bind-to", "none"] if unbound else []
        options += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        options += ["--host", host_list] if hosts else []
        if hosts or any(map(os.environ.get, ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"))):
            for name in sorted(os.environ):
                options += ["-x", name] if name.isidentifier() and not _STAYS_HERE.fullmatch(name) else []
        # Given SIGINT or SIGTERM, it kills the ranks within a second: too soon to save a checkpoint.
        carriers = {signal.SIGINT: signal.SIGALRM, signal.SIGTERM: signal.SIGABRT}
    return Starter([program, *options, *extra, "-n", str(ranks)], carriers, unbound)


def srun(library: Library, ranks: int, extra: list[str]) -> Starter | None:
    """None where this Slurm cannot wire up this MPI. mpiexec can, inside any allocation."""
    if not (program := shutil.which("srun")):
        return None
    options = [
        f"--ntasks={ranks}",
        "--export=ALL",
        "--overlap",  # an interactive shell may be a step that holds the whole allocation
        "--disable-status",  # forward SIGINT
        "--kill-on-bad-exit=1",
    ]
    if not os.environ.get("SLURM_MPI_TYPE"):
        wanted = "pmix" if library.is_open_mpi else "cray_shasta" if "Cray" in library.vendor else "pmi2"
        # `srun --mpi=list` also names plugins that fail to load, so try this one.
        trial = f"--mpi={wanted} --overlap --nodes=1 --ntasks=1 /bin/echo syncnorm-ok"
        if "syncnorm-ok" not in ask([program, *trial.split()]):
            return None
        options.append(f"--mpi={wanted}")
    if str(ranks) != os.environ.get("SLURM_NTASKS"):  # the allocation's shape was meant for another number
        options.append("--overcommit")
    elif cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        options.append(f"--cpus-per-task={cpus}")  # since 22.05, srun does not inherit it
    return Starter([program, *options, *extra], {signal.SIGTERM: signal.SIGINT}, leaves_unbound=False)
