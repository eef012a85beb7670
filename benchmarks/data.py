"""Times `prepare` at two sizes on synthetic scenes in xView's format,
and the host's part of a step.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import tempfile
import time
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.commands import SATDET, measure
from data_io.dataset import Dataset
from data_io.loader import Loader
from data_io.preparation.prepare import prepare
from data_io.sampling import Amounts
from data_io.synthetic.ground import write_ground_scenes
from data_io.synthetic.texture import smooth_noise
from detectors.build import build_model
from detectors.training.feed import Feed
from detectors.training.ranks import Ranks
from ray_jobs.experiment import load_experiment

SIDE = 800
FEATURES_PER_SCENE = 700
EPOCHS, MOST_STEPS = 8, 640


def write_source(folder: Path, features: int) -> Path:
    """Each feature carries a polygon, as xView's do, so that the file is of a realistic size."""
    random = np.random.default_rng(0)
    (folder / "train_images").mkdir(parents=True)
    grain = random.normal(0, 4, (SIDE, SIDE, 3))
    with (folder / "xView_train.geojson").open("w") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for number in range(features):
            scene, place = divmod(number, FEATURES_PER_SCENE)
            if place == 0:
                pixels = 110 + 30 * smooth_noise(random, SIDE, SIDE, 60)[..., None] + grain
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"train_images/{scene}.tif")
            x, y = random.integers(SIDE - 20, size=2).tolist()
            properties = {"image_id": f"{scene}.tif", "type_id": 18, "bounds_imcoords": f"{x},{y},{x + 12},{y + 9}"}
            geometry = {"type": "Polygon", "coordinates": random.random((1, 5, 2)).tolist()}
            file.write("," * bool(number) + json.dumps({"properties": properties, "geometry": geometry}))
        file.write("]}")
    return folder / "xView_train.geojson"


def host_milliseconds(dataset: Dataset, model: str, settings: list[str], streamed: bool) -> float:
    """The median over some epochs of the time to plan a step of 16 images,
    list its pairs and, if streamed, read it.

    The cache is warm, and there is no thread but the caller's.
    """
    experiment = load_experiment(model, ["model.scale=n", *settings])
    loader = Loader(dataset, dataset.preprocessing(), experiment.recipe, Amounts(10, 16, 16), seed=0, threads=0)
    head = build_model(experiment.model, 3, len(loader.classes)).head
    feed = Feed(loader, head, experiment.recipe.tiny_boxes, Ranks(), torch.device("cpu"))
    if streamed:
        feed.atlas = None
    times = []
    for epoch in range(EPOCHS):
        started = time.perf_counter()
        count = sum(1 for _ in islice(feed.steps(epoch), MOST_STEPS))
        times.append((time.perf_counter() - started) / count)
    return 1000 * statistics.median(times[1:])


def time_host(title: str, dataset: Dataset) -> None:
    for model, crop in product(("dcff", "dcat"), ("96", "none")):
        held, streamed = (host_milliseconds(dataset, model, [f"recipe.crop={crop}"], each) for each in (False, True))
        side = dataset.preprocessing().side if crop == "none" else crop
        print(
            f"{title}, {model}, 16 images of {side} px: {held:.2f} ms a step, or {streamed:.2f} ms streamed", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=600_000, help="of the larger source; the other has a tenth")
    parser.add_argument("--data", help="a source of your own, for the host's time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SATDET_CACHE"] = f"{scratch}/cache"
        for features in (arguments.features // 10, arguments.features):
            source, out = write_source(Path(scratch, str(features)), features), Path(scratch, f"{features}-prepared")
            done = measure(*SATDET, "prepare", source, "--out", out, scratch=scratch)
            print(
                f"prepare, {features:,} features: {done.seconds:.1f} s, {done.megabytes:.0f} MiB at the peak",
                flush=True,
            )
        dataset = Dataset.find(f"{scratch}/{arguments.features // 10}-prepared")
        assert dataset is not None
        os.sync()  # or the kernel would still be writing the data set out
        time_host(f"{FEATURES_PER_SCENE} objects a chip", dataset)
        sparse = write_ground_scenes(f"{scratch}/sparse", train=128, val=1, side=SIDE)
        dataset = prepare(sparse, f"{scratch}/sparse-prepared")
        time_host(f"{dataset.manifest.splits['train'].boxes // 128} objects a chip", dataset)
        if arguments.data:
            time_host(arguments.data, prepare(arguments.data, f"{scratch}/own"))


if __name__ == "__main__":
    main()
