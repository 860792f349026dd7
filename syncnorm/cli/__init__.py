"""The command line. Every rank's start passes through this package, so importing it loads little."""

import sys

from syncnorm.comm.errors import JobError


class LaunchError(Exception):
    """A job cannot start. The message names the cause and the fix."""


def main() -> None:
    if sys.platform == "win32":
        sys.exit("syncnorm: the command line is not supported on Windows. Use WSL.")
    from syncnorm.cli.app import app
    from syncnorm.cli.output import say

    try:
        app(prog_name="syncnorm")
    except (LaunchError, JobError) as error:
        say(str(error))
        sys.exit(2)
