"""What several commands take."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from detectors.errors import InputError

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
HomeOption = Annotated[
    str | None,
    typer.Option("--home", metavar="URI", help="Holds data sets and runs. [default: SATDET_HOME or ./satdet-runs]"),
]
InProcess = Annotated[bool, typer.Option("--in-process", help="Train in this process, with one worker and no Ray.")]
Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="See docs/settings.md.")]
DataOption = Annotated[str, typer.Option("--data", metavar="SOURCE", help="Labelled imagery, or a prepared data set.")]
WeightsArgument = Annotated[str, typer.Argument(help="A weights.safetensors, or its run's folder.")]


def output(metavar: str, help: str) -> Any:
    def checked(location: str | None) -> str | None:
        from ray_jobs.home import lasting

        return location and lasting(location, "--out")

    return typer.Option(metavar=metavar, help=help, callback=checked)


class Command(TyperCommand):
    """Answers `--epochs 3` with the setting that was meant."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {name for parameter in self.get_params(ctx) for name in parameter.opts}
        for option in (argument.partition("=")[0] for argument in args):
            if option.startswith("--") and option not in own and "settings" in own:
                from ray_jobs.experiment import KEYS, keys_named

                if meant := keys_named(option[2:].replace("-", "_"), KEYS):
                    raise InputError(f"There is no option {option}. Write {meant[0]}=VALUE.")
        return super().parse_args(ctx, args)
