"""Times the commands and the Python interface on a small and a large synthetic input,
and a few awkward ones.
"""

from __future__ import annotations

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.commands import SATDET, measure
from benchmarks.referee import coco_files
from benchmarks.steps import Batch, synthetic_batch
from benchmarks.training import seconds_in_turn, training_step
from data_io.scenes.opening import open_scene
from data_io.synthetic.ground import write_ground_scenes
from detectors import boxes as box_ops
from detectors.evaluation.metrics import compute_metrics
from detectors.hardware import Hardware
from detectors.structures import Detections, Truth
from ray_jobs.experiment import load_experiment
from ray_jobs.prediction.predictor import Predictor
from ray_jobs.store.runs import History, Run

SIZES = {"small": (8, 2, 128), "large": (16, 2, 1024)}
"""Training scenes, validation scenes, and their side."""
CROWD, XVIEW_IMAGES, XVIEW_BOXES = 5000, 900, 90_000


def scattered(random: np.random.Generator, count: int, side: int) -> Truth:
    boxes = box_ops.from_centres(random.uniform(12, side - 12, (count, 2)), random.uniform(6, 24, (count, 2)))
    return Truth(boxes.astype(np.float32), random.integers(3, size=count))


def time_commands(size: str, scratch: str) -> None:
    def timed(title: str, *arguments: str) -> str:
        done = measure(*SATDET, *arguments, "--json", scratch=scratch)
        print(f"{size:6} {title:16} {done.seconds:6.1f} s", flush=True)
        return done.output

    folder = f"{scratch}/{size}"
    source, home = write_ground_scenes(f"{folder}/scenes", *SIZES[size]), ("--home", f"{folder}/home")
    timed("prepare", "prepare", source, "--out", f"{folder}/data")
    train = "train", "dcff", "--data", f"{folder}/data", *home, "model.scale=n", "recipe.epochs=2"
    run = json.loads(timed("train", *train))["run"]
    timed("train, again", *train)
    timed("predict", "predict", run, f"{folder}/scenes/images", "--out", f"{folder}/found.geojson")
    timed("evaluate", "evaluate", run, "--data", source, *home)
    scene = str(next(Path(folder).glob("scenes/images/val/*")))
    timed("heatmap", "heatmap", run, scene, "--out", f"{folder}/heat.png")
    timed("export", "export", run, "--out", f"{folder}/model.onnx")

    predictor = Predictor.load(run)
    with open_scene(scene) as opened:
        [seconds] = seconds_in_turn({"": partial(predictor.predict, opened)}, predictor.hardware).values()
    history = Run(run).read(History)
    assert history is not None
    validating, training = np.sum([(epoch.validation_seconds, epoch.train_seconds) for epoch in history.epochs], axis=0)
    print(
        f"{size:6} Predictor.predict {seconds * 1000:.0f} ms; validation is {validating / (validating + training):.0%}"
    )


def time_crowded_step(random: np.random.Generator) -> None:
    hardware, plain = Hardware.detect(), synthetic_batch(4, 800)
    batches = {"plain": plain, "crowded": Batch(plain.images, [scattered(random, CROWD, 800), *plain.truths[1:]])}
    for name in ("dcat", "dcff"):
        experiment = load_experiment(name, ["model.scale=n"])
        steps = {kind: training_step(experiment, hardware, batch) for kind, batch in batches.items()}
        seconds = seconds_in_turn(steps, hardware)
        print(f"{name}: {CROWD:,} boxes in one tile take a step to {seconds['crowded'] / seconds['plain']:.2f}x")


def time_scoring(random: np.random.Generator, scratch: str) -> None:
    """Three guesses for each object."""
    truths, found = [scattered(random, XVIEW_BOXES // XVIEW_IMAGES, 800) for _ in range(XVIEW_IMAGES)], []
    for truth in truths:
        guesses = Truth.join([truth] * 3)
        boxes = guesses.boxes + random.uniform(-2, 2, guesses.boxes.shape).astype(np.float32)
        found.append(Detections(boxes, random.random(len(boxes), np.float32), guesses.labels))
    [seconds] = seconds_in_turn({"": partial(compute_metrics, truths, found, "abc")}, Hardware.detect("cpu")).values()
    files = Path(scratch, "truth.json"), Path(scratch, "found.json")
    for file, content in zip(files, coco_files(truths, found, "abc"), strict=True):
        file.write_text(json.dumps(content))
    command = measure(*SATDET, "score", *files, scratch=scratch).seconds
    print(f"Scoring {XVIEW_BOXES:,} boxes: {seconds:.1f} s, and {command:.1f} s as `satdet score`")


def main() -> None:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for command in ("--help", "models"):
            print(f"{command}: {min(measure(*SATDET, command, scratch=scratch).seconds for _ in range(2)):.2f} s")
        for size in SIZES:
            time_commands(size, scratch)
        time_crowded_step(random)
        time_scoring(random, scratch)


if __name__ == "__main__":
    main()
