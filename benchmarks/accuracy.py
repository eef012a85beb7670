"""Trains YOLOv8n from scratch with a tuned ultralytics and then with satdet,
and prints the time to the peer's AP.

Times are whole commands', and satdet's include preparing the data. pycocotools scores both on the
validation split.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from benchmarks.commands import SATDET, measure, precisions, train_peer
from benchmarks.referee import coco_files, pycocotools_figures
from data_io import pictures
from data_io.dataset import Dataset
from data_io.loader import ChipReader
from data_io.preparation.prepare import prepare
from detectors import boxes as box_ops
from detectors.inference.detect import SCORING_CONFIDENCE
from detectors.structures import Detections
from ray_jobs.prediction.predictor import Predictor

TUNED = {"nbs": 16, "optimizer": "AdamW", "lr0": 0.004, "warmup_bias_lr": 0.0, "flipud": 0.5}
ONE_SMALL_MODEL = "--in-process", "model.scale=n"


class Reached(NamedTuple):
    seconds: float
    map50: float
    map50_95: float


def write_for_peer(dataset: Dataset, folder: Path) -> str:
    """The stretched chips as PNGs with YOLO labels, since the peer reads nothing else."""
    preprocessing = dataset.preprocessing()
    for split in ("train", "val"):
        reader = ChipReader(dataset, split, preprocessing)
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for chip in range(len(reader.index)):
            pixels, truth = reader[chip]
            image = pictures.as_image(pixels, preprocessing.stretch)
            image.convert("RGB").save(folder / "images" / split / f"{chip:08}.png")
            places = np.hstack([box_ops.centres(truth.boxes), box_ops.sides(truth.boxes)]) / np.tile(image.size, 2)
            np.savetxt(folder / "labels" / split / f"{chip:08}.txt", np.column_stack([truth.labels, places]), "%.6g")
    layout = {"path": str(folder), "train": "images/train", "val": "images/val", "names": dataset.manifest.classes}
    (folder / "data.yaml").write_text(yaml.safe_dump(layout))
    return str(folder / "data.yaml")


def score(dataset: Dataset, found: Sequence[Detections]) -> tuple[float, float]:
    """mAP50 and mAP50:95."""
    truths = list(map(dataset.index("val").truth, range(len(found))))
    with contextlib.redirect_stdout(None):
        map50, _, map50_95 = pycocotools_figures(*coco_files(truths, found, dataset.manifest.classes))
    return map50, map50_95


def run_peer(python: str, dataset: Dataset, epochs: int, scratch: str) -> Reached:
    """It keeps the epoch that is best on validation, which favours it."""
    side, data = dataset.preprocessing().side, write_for_peer(dataset, Path(scratch, "pictures"))
    seconds = train_peer(python, "yolov8n", data, {"imgsz": side, "epochs": epochs, **TUNED}, scratch).seconds
    script, weights = Path(__file__).with_name("peer_detection.py"), f"{scratch}/peer/train/weights/best.pt"
    output = measure(python, script, weights, f"{scratch}/pictures/images/val", side, scratch=scratch).output
    tables = (np.array(rows, np.float32).reshape(-1, 6) for rows in json.loads(output.splitlines()[-1]))
    found = [Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int)) for rows in tables]
    return Reached(seconds, *score(dataset, found))


def run_satdet(source: str, dataset: Dataset, model: str, *settings: str) -> Reached:
    with tempfile.TemporaryDirectory() as scratch:
        command = "train", model, "--data", source, "--home", f"{scratch}/home", "--json", *ONE_SMALL_MODEL
        done = measure(*SATDET, *command, *settings, scratch=scratch)
        predictor = Predictor.load(json.loads(done.output)["weights"])
    reader = ChipReader(dataset, "val", dataset.preprocessing())
    chips = (reader[chip].pixels for chip in range(len(reader.index)))
    found = [predictor.detect_windows([chip], SCORING_CONFIDENCE)[0] for chip in chips]
    return Reached(done.seconds, *score(dataset, found))


def compare(source: str, dataset: Dataset, peer: Reached, precision: str, model: str, epochs: int, seeds: int) -> float:
    """Prints satdet's figures beside the peer's, and returns its lead in mAP50:95."""
    settings = f"precision={precision}", f"recipe.epochs={epochs}"
    runs = [run_satdet(source, dataset, model, *settings, f"seed={seed}") for seed in range(seeds)]
    seconds, map50s, reached = np.array(runs).T
    ratios, lead = peer.seconds / seconds, float(reached.mean() - peer.map50_95)
    print(
        f"satdet, {model}, {precision}, {epochs} epochs: {seconds.mean():.0f} s, {ratios.mean():.1f}x "
        f"({ratios.min():.1f} to {ratios.max():.1f}), mAP50 {map50s.mean():.3f}, "
        f"mAP50:95 {reached.mean():.3f} ({reached.min():.3f} to {reached.max():.3f}), {lead:+.3f}",
        flush=True,
    )
    return lead


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="any source that `satdet train` takes")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has ultralytics")
    parser.add_argument("--peer-epochs", type=int, default=50)
    parser.add_argument("--epochs", type=int, nargs="+", default=[3, 4, 6, 8, 12], help="tried until one is enough")
    parser.add_argument("--seeds", type=int, default=3, help="of satdet; the peer runs once")
    parser.add_argument("--long-epochs", type=int, help="of one more run, which shows the lead given more time")
    parser.add_argument("--long-model", default="yolov8s_p2", help="of that run, at scale n like the others")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        dataset = prepare(arguments.data, f"{scratch}/data")
        peer = run_peer(arguments.peer_python, dataset, arguments.peer_epochs, scratch)
        print("ultralytics: {:.0f} s, mAP50 {:.3f}, mAP50:95 {:.3f}".format(*peer), flush=True)
        lead = partial(compare, arguments.data, dataset, peer)
        own, *others = precisions()
        enough = next((each for each in arguments.epochs if lead(own, "yolov8s", each, arguments.seeds) >= 0), None)
        for precision in others:
            lead(precision, "yolov8s", enough or arguments.epochs[-1], 1)
        if arguments.long_epochs:
            lead(own, arguments.long_model, arguments.long_epochs, 1)
    if not enough:
        sys.exit("satdet did not reach the peer's mAP50:95. Give it more --epochs.")


if __name__ == "__main__":
    main()
