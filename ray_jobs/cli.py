"""The command line. Each command imports what it needs, so that `--help` and mistakes answer at once."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from detectors.errors import InputError, RunError

app = typer.Typer(
    help="Train and run object detectors for satellite imagery.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
HomeOption = Annotated[
    str | None,
    typer.Option("--home", metavar="URI", help="Holds data sets and runs. [default: SATDET_HOME or ./satdet-runs]"),
]
InProcess = Annotated[bool, typer.Option("--in-process", help="Train in this process, with one worker and no Ray.")]
Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="See docs/settings.md.")]


@app.command()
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
    _train(model, source, [*defaults, *(settings or ())], home, in_process, as_json)


@app.command()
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


@app.command()
def patches(
    granules: Annotated[list[str], typer.Argument(metavar="GRANULE...", help="VIIRS files, or folders of them.")],
    out: Annotated[str, typer.Option(metavar="URI", help="The folder to open in LabelImg.")],
    as_json: AsJson = False,
) -> None:
    """Export VIIRS granules as stretched PNG patches, for labelling."""
    from data_io import storage
    from data_io.patches import export_patches
    from data_io.scenes import hdf5
    from data_io.scenes.opening import find_imagery
    from ray_jobs.terminal import results, say, show_tally

    found = find_imagery(granules)
    out = storage.locate(out)
    count, dropped = export_patches([uri for uri in found if storage.suffix(uri) in hdf5.SUFFIXES] or found, out)
    if as_json:
        print(json.dumps({"out": out, "patches": count, "dropped": dropped.counts}))
    else:
        show_tally("Dropped", dropped)
        say(f"Wrote {count:,} patches to {out}. Label them there, then pass that folder as --data.", results)


@app.command()
def prepare(
    source: Annotated[str, typer.Argument(help="A folder, a data.yaml, or a COCO or xView file.")],
    out: Annotated[str, typer.Option(metavar="URI", help="Where the data set goes.")],
    settings: Settings = None,
    home: HomeOption = None,
    as_json: AsJson = False,
) -> None:
    """Build a data set from imagery and labels, and print its statistics."""
    from data_io import storage
    from data_io.preparation.prepare import CONTACT_SHEET
    from ray_jobs.datasets import prepare_dataset
    from ray_jobs.experiment import load_data_settings
    from ray_jobs.home import home_location
    from ray_jobs.machines import cluster_address
    from ray_jobs.terminal import messages, results, say, show_dataset

    data_settings = load_data_settings(settings or ())
    dataset = prepare_dataset(source, out, data_settings, storage.locate(home_location(home)), bool(cluster_address()))
    manifest, console = dataset.manifest, messages if as_json else results
    show_dataset(manifest, console)
    say(f"Data set: {dataset.uri}\nPicture:  {storage.join(dataset.uri, CONTACT_SHEET)}", console)
    if as_json:
        summary = {
            "dataset": dataset.uri,
            **manifest.model_dump(include={"classes", "statistics"}),
            "splits": {name: split.model_dump(exclude={"index", "shards"}) for name, split in manifest.splits.items()},
            "dropped": manifest.dropped.counts,
            "notes": manifest.notes.counts,
        }
        print(json.dumps(summary))


@app.command()
def train(
    model: Annotated[str, typer.Argument(help="A name from `satdet models`, or a YAML file.")],
    data: Annotated[str, typer.Option(metavar="SOURCE", help="Labelled imagery, or a prepared data set.")],
    settings: Settings = None,
    home: HomeOption = None,
    in_process: InProcess = False,
    as_json: AsJson = False,
) -> None:
    """Train a model. The same command resumes it, or returns at once if it is done."""
    _train(model, data, settings or (), home, in_process, as_json)


def _train(model: str, data: str, settings: Sequence[str], home: str | None, in_process: bool, as_json: bool) -> None:
    from ray_jobs.experiment import load_experiment

    experiment = load_experiment(model, settings)
    from ray_jobs.terminal import results, say, show_metrics
    from ray_jobs.train import train

    outcome = train(experiment, data, home, in_process=in_process)
    if as_json:
        print(json.dumps(outcome.model_dump()))
    else:
        say(f"The weights of epoch {outcome.epoch}, on the {outcome.split} split:", results)
        show_metrics(outcome.metrics)
        say(f"Weights: {outcome.weights}\nPicture: {outcome.picture}\nCompare runs with `satdet ui`.", results)


@app.command()
def predict(
    weights: Annotated[str, typer.Argument(help="A weights.safetensors, or its run's folder.")],
    scenes: Annotated[list[str], typer.Argument(metavar="SCENE...", help="Imagery files or folders.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="A .csv file. A picture is written beside it.")],
    confidence: Annotated[
        float | None, typer.Option(min=0, max=1, help="[default: the one with the best F1 on validation]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Detect objects in imagery."""
    from ray_jobs.predict import predict
    from ray_jobs.terminal import results, say

    summary = predict(weights, scenes, out, confidence)
    if as_json:
        print(json.dumps(summary))
    else:
        say(
            "{detections:,} detections in {scenes:,} scene(s).\nTable:   {out}\nPicture: {picture}".format(**summary),
            results,
        )


@app.command()
def score(
    truth: Annotated[str, typer.Argument(metavar="TRUTH.json", help="COCO annotations.")],
    found: Annotated[str, typer.Argument(metavar="FOUND.json", help="COCO results.")],
    as_json: AsJson = False,
) -> None:
    """Score COCO results, with no cap on the detections in an image."""
    from data_io import storage
    from data_io.coco_results import read_pair
    from detectors.evaluation.metrics import compute_metrics
    from ray_jobs.terminal import show_metrics

    pair = read_pair(storage.locate(truth), storage.locate(found))
    metrics = compute_metrics(pair.truths, pair.found, pair.classes, crowds=pair.crowds)
    if as_json:
        print(json.dumps({"metrics": metrics.model_dump()}))
    else:
        show_metrics(metrics)


@app.command()
def ui(home: HomeOption = None, port: Annotated[int, typer.Option(min=1, max=65535)] = 5000) -> None:
    """Open MLflow's UI on the runs in the home, on this machine only."""
    from ray_jobs.ui import open_ui

    open_ui(home, port)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for class names that the terminal cannot show
    try:
        app(prog_name="satdet")
    except (InputError, RunError) as error:
        from ray_jobs.terminal import say

        say(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
