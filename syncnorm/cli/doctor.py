"""`syncnorm doctor`. On its own it starts a small job, whose ranks run this command again."""

import shutil
import sys

from syncnorm.cli import LaunchError, machine
from syncnorm.cli.launch import Request, start
from syncnorm.comm.environment import detect_launch
from syncnorm.comm.errors import JobError


def doctor() -> None:
    """Check MPI, devices and cores, and prove that ranks synchronize. Run it alone or under a launcher."""
    try:
        launch = detect_launch()
        # An interactive Slurm shell is a step of one task, and no launcher of ours.
        code = _start_job() if launch.size == 1 and launch.launcher in ("none", "srun") else _examine_rank()
    except (LaunchError, JobError) as error:
        print(f"problem: {error}", file=sys.stderr, flush=True)
        code = 1
    raise SystemExit(code)  # sys.exit would count as a crash of this rank, and print a traceback


def _start_job() -> int:
    library = machine.find_library()
    on_path = shutil.which("mpirun")
    if on_path and not machine.belongs_to(on_path, library):
        print(
            f"warning: {on_path} does not belong to {library}, so its processes would not find each other.\n"
            "  fix: start jobs with `syncnorm launch`, or point MPI4PY_LIBMPI at that mpirun's library.",
            flush=True,
        )
    ranks = max(2, machine.count_gpus())
    return start(Request(["syncnorm", "doctor"], is_module=True, ranks=ranks, label=False))


def _examine_rank() -> int:
    from syncnorm.cli import diagnosis, examination

    world, records = examination.examine()
    findings = diagnosis.diagnose(records)
    if world.rank == 0:
        diagnosis.show(records, findings)
    examination.wait_for_all()  # the first rank to fail ends the job, and the report with it
    return int(any(finding.is_problem for finding in findings))
