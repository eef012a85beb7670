"""Detects in a 3,000 px scene with satdet and with SAHI + ultralytics in turn,
with the same YOLOv8 weights.

The scene is a mosaic of a data set's validation chips. A time runs from the file to merged boxes,
with the model loaded.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.commands import measure, precisions
from data_io.loader import ChipReader
from data_io.preparation.prepare import prepare
from data_io.scenes.opening import open_scene
from detectors import boxes as box_ops
from detectors.evaluation.metrics import Metrics, compute_metrics
from detectors.hardware import Hardware
from detectors.structures import Detections, Truth, Window
from detectors.threads import local_cores
from detectors.weights import Weights
from ray_jobs.prediction.predictor import Predictor, load_weights, weights_file

SIDE, CONFIDENCE = 3000, 0.05


def write_mosaic(source: str, scratch: str) -> tuple[str, Truth]:
    dataset = prepare(source, f"{scratch}/data")
    reader, step = ChipReader(dataset, "val", dataset.preprocessing()), dataset.preprocessing().window
    image, truths, numbers = Image.new("RGB", (SIDE, SIDE)), [], cycle(range(len(reader.index)))
    for top in range(0, SIDE, step):
        for left in range(0, SIDE, step):
            pixels, truth = reader[next(numbers)]
            image.paste(Image.fromarray(pixels.transpose(1, 2, 0)), (left, top))
            truths.append(Truth(truth.boxes + np.array([left, top] * 2, np.float32), truth.labels))
    image.save(path := f"{scratch}/scene.bmp")  # uncompressed, and read with no rasterio
    return path, box_ops.visible_in(Truth.join(truths), Window(0, 0, SIDE, SIDE))


class Timed(NamedTuple):
    seconds: list[float]
    metrics: Metrics


def compare(location: str, source: str, peer_python: str, tile: int, rounds: int) -> dict[str, Timed]:
    """By system. The first is satdet in its own precision."""
    file = weights_file(location)
    weights, kind = load_weights(file), Hardware.detect().kind
    # This network pools over no whole window, so any tile suits it.
    tiled = weights.header.model_copy(update={"preprocessing": weights.header.preprocessing | {"window": tile}})
    ours = {f"satdet, {each}": Predictor(Weights(weights.model, tiled), Hardware(kind, each)) for each in precisions()}
    times, found = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as scratch:
        path, truth = write_mosaic(source, scratch)
        peer = peer_python, Path(__file__).with_name("peer_scene.py"), file, path
        for _ in range(rounds):
            for name, predictor in ours.items():
                for _warm_up_then_timed in range(2):
                    started = time.perf_counter()
                    with open_scene(path) as scene:
                        found[name] = predictor.predict(scene, CONFIDENCE)
                times[name].append(time.perf_counter() - started)
            output = measure(*peer, tile, predictor.overlap, CONFIDENCE, local_cores(), scratch=scratch).output
            for name, (seconds, listed) in json.loads(output.splitlines()[-1]).items():
                rows = np.array(listed, np.float32).reshape(-1, 6)
                times[name].append(seconds)
                found[name] = Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64))
    return {name: Timed(own, compute_metrics([truth], [found[name]], tiled.classes)) for name, own in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="of `yolov8s` at any scale, trained on 8-bit colour")
    parser.add_argument("data", help="the source that they were trained on")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has sahi and ultralytics")
    parser.add_argument("--tile", type=int, default=800)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    results = compare(arguments.weights, arguments.data, arguments.peer_python, arguments.tile, arguments.rounds)
    for name, (seconds, metrics) in results.items():
        ratios = np.divide(seconds, next(iter(results.values())).seconds)
        print(
            f"{name:17} {statistics.median(seconds):5.2f} s  {np.median(ratios):.1f}x "
            f"({ratios.min():.1f} to {ratios.max():.1f})  "
            f"mAP50 {metrics.map50:.3f}  mAP50:95 {metrics.map50_95:.3f}"
        )


if __name__ == "__main__":
    main()
