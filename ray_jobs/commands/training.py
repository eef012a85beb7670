"""Commands for one training."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ray_jobs.commands.options import AsJson, DataOption, HomeOption, InProcess, Settings


def demo(
    settings: Settings = None,
    waves: Annotated[bool, typer.Option("--waves", help="Train YOLO-DCAT on VIIRS granules instead.")] = False,
    home: HomeOption = None,
    in_process: InProcess = False,
    as_json: AsJson = False,
) -> None:
    """Generate scenes, train DCFF-YOLO on them with two workers, and draw the detections."""
    from ray_jobs.demo import set_up_demo

    model, source, defaults = set_up_demo(home, waves, in_process)
    _train(model, source, [*defaults, *(settings or ())], home, as_json, in_process=in_process)


def models(as_json: AsJson = False) -> None:
    """List the bundled models, counted for 3 bands, 3 classes and 640 px."""
    from detectors.build import measure_size
    from ray_jobs.experiment import bundled, load_experiment
    from ray_jobs.terminal import show_table

    sizes = {name: measure_size(load_experiment(name).model) for name in bundled("models")}
    if as_json:
        print(json.dumps([{"name": name, **size._asdict()} for name, size in sizes.items()]))
    else:
        rows = [(name, f"{size.parameters:,}", f"{size.gflops:.1f}") for name, size in sizes.items()]
        show_table(("model", "parameters", "GFLOPs"), rows)


def train(
    model: Annotated[str, typer.Argument(help="A name from `satdet models`, or a YAML file.")],
    data: DataOption,
    settings: Settings = None,
    home: HomeOption = None,
    in_process: InProcess = False,
    resume: Annotated[
        str | None, typer.Option(metavar="RUN", help="Go on with this run of the home, which other code started.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="First say where a step's time goes, with a trace.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model. The same command resumes it, or returns at once if it is done."""
    _train(model, data, settings or (), home, as_json, in_process=in_process, resume=resume, profile=profile)


def _train(model: str, data: str, settings: Sequence[str], home: str | None, as_json: bool, **options: Any) -> None:
    from ray_jobs.experiment import load_experiment

    experiment = load_experiment(model, settings)
    from ray_jobs.terminal import results, say, show_metrics
    from ray_jobs.tracking import where_to_compare
    from ray_jobs.train import train

    outcome = train(experiment, data, home, **options)
    if as_json:
        print(json.dumps(outcome.model_dump()))
    else:
        less = f", less {outcome.seen_scenes:,} scene(s) that they were trained on" if outcome.seen_scenes else ""
        say(f"The weights of epoch {outcome.epoch}, on the {outcome.split} split{less}:", results)
        show_metrics(outcome.metrics)
        say(f"Weights: {outcome.weights}\nPicture: {outcome.picture}\n{where_to_compare()}", results)


def ui(home: HomeOption = None, port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Open MLflow's UI on the runs in the home, on this machine only."""
    from ray_jobs.ui import open_ui

    open_ui(home, port)
