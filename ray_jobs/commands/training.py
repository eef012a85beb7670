"""Commands for one training."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from detectors.errors import InputError
from ray_jobs.commands.options import AsJson, HomeOption, InProcess, Settings


def demo(
    settings: Settings = None,
    waves: Annotated[bool, typer.Option("--waves", help="Train YOLO-DCAT on VIIRS granules instead.")] = False,
    home: HomeOption = None,
    in_process: InProcess = False,
    as_json: AsJson = False,
) -> None:
    """Generate scenes, train DCFF-YOLO on them with two workers, and draw the detections."""
    from ray_jobs.commands.demo import set_up_demo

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
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="A name from `satdet models`, or a YAML file.")] = None,
    settings: Settings = None,
    data: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Labelled imagery, or a prepared data set.")
    ] = None,
    home: HomeOption = None,
    in_process: InProcess = False,
    again: Annotated[bool, typer.Option("--again", help="Train anew, beside a run that is done.")] = False,
    resume: Annotated[
        str | None, typer.Option(metavar="RUN", help="Continue this run of the home. It needs no other argument.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="First say where a step's time goes, with a trace.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a model. The same command resumes it, or returns at once if it is done."""
    if resume and not model:
        recorded = context.command.make_context("train", _recorded_arguments(resume, home)).params
        model, settings, data = recorded["model"], recorded["settings"], data or recorded["data"]
        in_process = in_process or recorded["in_process"]
    if not model or not data:
        raise InputError("Pass a model and its data, such as: satdet train dcff --data airports/data.yaml")
    _train(
        model, data, settings or (), home, as_json, in_process=in_process, again=again, resume=resume, profile=profile
    )


def _recorded_arguments(name: str, home: str | None) -> list[str]:
    from data_io import storage
    from ray_jobs.store.home import Home
    from ray_jobs.store.runs import Description

    run = Home.at(home).run(storage.name(name.rstrip("/")))
    if (description := run.read(Description)) is None:
        raise InputError(f"There is no run {run.uri}. `satdet runs` lists those of a home.")
    if not description.arguments:
        raise InputError(f"Run {run.name} is from before runs recorded their command. Add --resume to that command.")
    return list(description.arguments)


def runs(home: HomeOption = None, as_json: AsJson = False) -> None:
    """List the runs in the home, the oldest first."""
    from ray_jobs.store.home import Home
    from ray_jobs.store.listing import list_runs
    from ray_jobs.terminal import results, say, show_table

    listed = list_runs(place := Home.at(home))
    if as_json:
        print(json.dumps([each.model_dump() for each in listed]))
    elif not listed:
        say(f"{place.uri} has no runs.", results)
    else:
        scores = [
            (f"{each.metrics.map50:.3f}", f"{each.metrics.map50_95:.3f}") if each.metrics else "--" for each in listed
        ]
        rows = [
            (each.name, each.model, each.data, each.state, each.epochs, *own)
            for each, own in zip(listed, scores, strict=True)
        ]
        show_table(("name", "model", "data", "state", "epochs", "mAP50", "mAP50:95"), rows)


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
    from ray_jobs.commands.ui import open_ui

    open_ui(home, port)
