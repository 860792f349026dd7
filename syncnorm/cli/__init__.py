"""The command line. Every rank's start passes through this package, so importing it loads nothing."""


class LaunchError(Exception):
    """A job cannot start. The message names the cause and the fix."""


def main() -> None:
    from syncnorm.cli.app import app

    app(prog_name="syncnorm")
