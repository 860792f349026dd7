"""The `syncnorm` command. Subcommands import torch inside their functions, if at all."""

from typing import Annotated

import typer

from syncnorm import __version__
from syncnorm.cli.bench import bench, bench_report
from syncnorm.cli.doctor import doctor
from syncnorm.cli.launch import launch, run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"syncnorm {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Synchronized batch normalization for data-parallel PyTorch."""


# Whatever follows the script belongs to the script, however much it looks like our options.
for _command in launch, run:
    app.command(no_args_is_help=True, context_settings={"allow_interspersed_args": False})(_command)
app.command()(doctor)
app.command()(bench)
app.command()(bench_report)
