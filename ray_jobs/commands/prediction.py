"""Commands that use trained weights."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Annotated

import typer

from detectors.errors import InputError, RunError
from ray_jobs.commands.options import AsJson, DataOption, HomeOption, WeightsArgument, output


def _leave_the_head(read: list[str], out: list[str], needs_gpu: bool = True) -> None:
    """In a job, ends the command once a worker node has run it. `out` are what it writes."""
    from data_io import storage
    from ray_jobs.cluster.resources import cluster_address
    from ray_jobs.store.home import inside_job

    if inside_job() and cluster_address():
        from ray_jobs.cluster.delegation import delegate

        folders = [storage.parent(storage.locate(each)) for each in out]
        if (code := delegate([storage.locate(each) for each in read], folders, needs_gpu)) is not None:
            raise typer.Exit(code)


def predict(
    weights: WeightsArgument,
    scenes: Annotated[list[str], typer.Argument(metavar="SCENE...", help="Imagery files, folders or quoted patterns.")],
    out: Annotated[str, output("FILE", ".geojson, .csv or COCO .json. A picture goes beside it.")],
    confidence: Annotated[
        float | None, typer.Option(min=0, max=1, help="[default: the one with the best F1 on validation]")
    ] = None,
    waves: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Measure this class. [default: gw, and any with 'wave']")
    ] = None,
    height: Annotated[
        float | None, typer.Option(min=0, max=500, metavar="KM", help="Of the airglow. [default: 87]")
    ] = None,
    dark: Annotated[bool, typer.Option("--dark", help="Only VIIRS granules of dark, moonless nights.")] = False,
    ids: Annotated[
        str | None, typer.Option(metavar="TRUTH.json", help="Use this COCO file's image and class ids.")
    ] = None,
    pixel_size: Annotated[
        float | None,
        typer.Option(min=1e-3, max=1e6, metavar="METRES", help="Of the scenes. [default: as their files say]"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Detect objects in whole scenes. The same command resumes."""
    from ray_jobs.prediction.archive import predict_files
    from ray_jobs.terminal import results, say

    summary = predict_files(
        weights,
        scenes,
        out,
        confidence=confidence,
        waves=waves,
        height_km=height,
        dark=dark,
        ids=ids,
        pixel_size=pixel_size,
    )
    for reason, count in Counter(summary.skipped.values()).items():
        first = next(uri for uri, why in summary.skipped.items() if why == reason)
        say(f"Skipped {count:,} scene(s): {reason}. First: {first}")
    for problem in summary.failed.values():
        say(f"Failed: {problem}")
    if as_json:
        print(json.dumps(summary.model_dump()))
    else:
        say(f"{summary.detections:,} detections in {summary.scenes:,} scene(s): {summary.out}", results)
        say(f"Picture: {summary.picture or 'none'}", results)
    if summary.failed:
        raise RunError(f"{len(summary.failed):,} scene(s) failed and are left out. The same command tries only those.")


def evaluate(
    arguments: Annotated[
        list[str], typer.Argument(metavar="WEIGHTS... [data.KEY=VALUE]...", help="Several are shown side by side.")
    ],
    data: DataOption,
    split: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="train, val, test or all. [default: test if there is one, or val]"),
    ] = None,
    out: Annotated[str | None, output("URI", "For the pictures. [default: in the home]")] = None,
    home: HomeOption = None,
    as_json: AsJson = False,
) -> None:
    """Score weights on whole scenes, and draw curves, a confusion matrix,
    and true, false and missed boxes.
    """
    from ray_jobs.experiment import load_data_settings

    given = [argument for argument in arguments if re.match(r"[\w.]+=", argument)]
    settings = load_data_settings(given) if given else None
    if not (weights := [argument for argument in arguments if argument not in given]):
        raise InputError("Pass a weights.safetensors, or its run's folder.")
    from ray_jobs.store.home import home_location

    _leave_the_head([*weights, data], [f"{home_location(home)}/datasets", *([out] if out else [])])
    from ray_jobs.prediction.evaluation import evaluate
    from ray_jobs.prediction.pictures import FILES
    from ray_jobs.terminal import results, say, show_metrics

    evaluation = evaluate(weights, data, split, settings=settings, home=home, out=out)
    if as_json:
        print(evaluation.model_dump_json())
        return
    for entry in evaluation.compared:
        say(f"{entry.name}, on {evaluation.scenes:,} whole scene(s) of the {evaluation.split} split:", results)
        show_metrics(entry.metrics)
    say(f"{', '.join(FILES)} are in {evaluation.out}", results)


def heatmap(
    weights: Annotated[list[str], typer.Argument(metavar="WEIGHTS...", help="Several are shown side by side.")],
    scene: Annotated[str, typer.Argument(help="One imagery file.")],
    out: Annotated[str, output("FILE", "A .png file.")],
    as_json: AsJson = False,
) -> None:
    """Draw where in a scene a network finds its evidence."""
    _leave_the_head([*weights, scene], [out])
    from ray_jobs.prediction.heatmap import draw_heatmap
    from ray_jobs.terminal import results, say

    out = draw_heatmap(weights, scene, out)
    print(json.dumps({"out": out})) if as_json else say(f"Picture: {out}", results)


def export(
    weights: WeightsArgument,
    out: Annotated[str, output("FILE", "An .onnx file.")],
    scene: Annotated[str | None, typer.Argument(help="To check it on. [default: one of the training data]")] = None,
    as_json: AsJson = False,
) -> None:
    """Export weights to ONNX, if ONNX Runtime gives the same output on real input."""
    _leave_the_head([weights, *([scene] if scene else [])], [out], needs_gpu=False)
    from ray_jobs.prediction.export import export_onnx
    from ray_jobs.terminal import results, say

    summary = export_onnx(weights, scene, out)
    text = "Wrote {out}. On {scene} it is within {box_error:.1g} px, and {score_error:.1g} in score, of torch."
    print(json.dumps(summary)) if as_json else say(text.format(**summary), results)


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
    metrics = compute_metrics(pair.truths, pair.found, pair.classes)
    if as_json:
        print(json.dumps({"metrics": metrics.model_dump()}))
    else:
        show_metrics(metrics)
