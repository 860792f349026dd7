"""`syncnorm doctor`. On its own it starts a small job, whose ranks run this command again."""

import shutil
import sys

from syncnorm.cli import LaunchError, machine
from syncnorm.cli.launch import launch
from syncnorm.comm import shutdown
from syncnorm.comm.environment import detect_launch
from syncnorm.comm.errors import JobError


def doctor() -> None:
    """Check MPI, devices and cores, and prove that ranks synchronize. Run it alone or under a launcher."""
    try:
        if not detect_launch().is_job:
            return _start_job()
        from syncnorm.cli.examination import examine

        healthy = examine()
    except (LaunchError, JobError) as error:
        print(f"problem: {error}", file=sys.stderr, flush=True)
        healthy = False
    if not healthy:
        shutdown.fail(1)  # with no traceback
        sys.exit(1)


def _start_job() -> None:
    library = machine.find_library()
    on_path = shutil.which("mpirun")
    if on_path and not machine.belongs_to(on_path, library):
        print(
            f"warning: {on_path} does not belong to {library}, so its processes would not find each other.\n"
            "  fix: start jobs with `syncnorm launch`, or point MPI4PY_LIBMPI at that mpirun's library.",
            flush=True,
        )
    launch(["syncnorm", "doctor"], ranks=max(2, machine.count_gpus()), module=True, label=False)
