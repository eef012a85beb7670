"""What several commands take."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from detectors.errors import InputError

OTHER_NAMES = {"batch_size": "batch", "learning_rate": "lr", "lr0": "lr", "imgsz": "tile", "optimizer": "optimiser"}
"""What other tools call some of the settings."""

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
HomeOption = Annotated[
    str | None,
    typer.Option("--home", metavar="URI", help="Holds data sets and runs. [default: SATDET_HOME or ./satdet-runs]"),
]
InProcess = Annotated[bool, typer.Option("--in-process", help="Train in this process, with one worker and no Ray.")]
Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="See docs/settings.md.")]
DataOption = Annotated[str, typer.Option("--data", metavar="SOURCE", help="Labelled imagery, or a prepared data set.")]
WeightsArgument = Annotated[str, typer.Argument(help="A weights.safetensors, or its run's folder.")]


def _set_verbose(wanted: bool) -> None:
    if wanted:
        from ray_jobs.terminal import be_verbose

        be_verbose()


Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", callback=_set_verbose, expose_value=False, help="Show the log too.")
]


def output(metavar: str, help: str) -> Any:
    def checked(location: str | None) -> str | None:
        from ray_jobs.store.home import require_persistent

        return location and require_persistent(location, "--out")

    return typer.Option(metavar=metavar, help=help, callback=checked)


class Command(TyperCommand):
    """Gives every command `--verbose`, and answers `--epochs 3` with the setting that was meant.

    A command that loads weights and has no settings still takes `imports=[FILE]` among its
    arguments.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        carrier = typer.Typer(add_completion=False)
        carrier.command()(_with_verbose)
        self.params += typer.main.get_command(carrier).params

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {name for parameter in self.get_params(ctx) for name in parameter.opts}
        for option in (argument.partition("=")[0] for argument in args):
            if option.startswith("--") and option not in own:
                _suggest_setting(option, own)
        if own & {"weights", "arguments"} and (given := [each for each in args if each.startswith("imports=")]):
            from ray_jobs.experiment import imported_files
            from ray_jobs.imports import import_files

            import_files(imported_files(given))
            args = [each for each in args if each not in given]
        return super().parse_args(ctx, args)


def _with_verbose(verbose: Verbose = False) -> None:
    pass


def _suggest_setting(option: str, own: set[str]) -> None:
    from ray_jobs.experiment import DATA_KEYS, KEYS, keys_named

    known = (
        KEYS
        if "settings" in own
        else (*DATA_KEYS, "imports")
        if "arguments" in own
        else ("imports",) * ("weights" in own)
    )
    name = option[2:].replace("-", "_")
    if meant := [name] * (name in known) or keys_named(OTHER_NAMES.get(name, name), known):
        raise InputError(f"There is no option {option}. Write {meant[0]}=VALUE.")
