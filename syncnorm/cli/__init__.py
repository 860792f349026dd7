"""The command line. Every rank's start passes through this package, so importing it loads little."""

import sys
from collections.abc import Callable

from syncnorm.comm.errors import JobError

# A user's script runs once Typer has finished, which would take the script's exceptions for its own.
afterwards: list[Callable[[], None]] = []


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
    except SystemExit:
        if not afterwards:
            raise
    afterwards.pop()()
