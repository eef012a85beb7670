"""The command line."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from detectors.errors import InputError, RunError
from ray_jobs.commands import data, prediction, sweeps, training
from ray_jobs.commands.doctor import doctor
from ray_jobs.commands.options import Command, Verbose
from ray_jobs.commands.submit import submit
from ray_jobs.gc import raise_gc_threshold

app = typer.Typer(
    help="Train and run object detectors for satellite imagery.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    *(
        training.demo,
        training.models,
        data.patches,
        data.prepare,
        training.train,
        training.runs,
        sweeps.sweep,
        sweeps.report,
    ),
    *(prediction.predict, prediction.evaluate, prediction.score, prediction.heatmap, prediction.export, training.ui),
    doctor,
):
    app.command(cls=Command)(command)
app.command(context_settings={"allow_interspersed_args": False})(submit)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"satdet {version('satdet')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
    verbose: Verbose = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for class names that the terminal cannot show
    raise_gc_threshold()
    try:
        app(prog_name="satdet")
    except (InputError, RunError) as error:
        from ray_jobs.terminal import say

        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
