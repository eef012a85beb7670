"""Small values and files for the tests."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import rasterio
import torch
from PIL import Image

from data_io.loader import ChipReader, Loader
from detectors.build import build_model
from detectors.hardware import Hardware
from detectors.structures import Batch, Detections, Truth
from detectors.training.learner import Learner
from detectors.training.ranks import Ranks
from detectors.training.trainer import Trainer
from ray_jobs.experiment import load_experiment

EXACT = Hardware("cpu", "float32")
QUICK = ("model.scale=n", "recipe.epochs=2", "recipe.batch=4", "device=cpu")
COMMAND = (sys.executable, "-m", "ray_jobs")


def truth(*boxes, labels=None):
    labels = [0] * len(boxes) if labels is None else labels
    return Truth(np.array(boxes, np.float32).reshape(-1, 4), np.array(labels, np.int64))


def found(objects, scores=0.9):
    return Detections(objects.boxes, np.broadcast_to(np.float32(scores), len(objects)), objects.labels)


def scattered(random, count, side, smallest=4, largest=24, classes=1):
    sizes = random.uniform(smallest, largest, (count, 2))
    corners = random.uniform(0, side - sizes)
    return truth(*np.hstack([corners, corners + sizes]), labels=random.integers(classes, size=count))


def batch(truths, side=64, bands=3):
    return Batch(np.random.default_rng(0).integers(256, size=(len(truths), bands, side, side), dtype=np.uint8), truths)


def learner(model="yolov8s", *settings, bands=3, classes=3, hardware=EXACT):
    experiment = load_experiment(model, [*QUICK, *settings])
    torch.manual_seed(0)
    return Learner(build_model(experiment.model, bands, classes), experiment.recipe, hardware, Ranks())


def loader(dataset, *settings, model="yolov8s", resize=None, seed=0, **options):
    recipe = load_experiment(model, [*QUICK, *settings]).recipe
    preprocessing = dataset.preprocessing(resize)
    return Loader(dataset, preprocessing, recipe, epochs=recipe.epochs, batch=recipe.batch, seed=seed, **options)


def trainer(dataset, model="yolov8s", *settings, hardware=EXACT, choose_best=False):
    ranks = Ranks()
    data = loader(dataset, *settings, model=model, rank=ranks.rank, ranks=ranks.size)
    return Trainer(learner(model, *settings, hardware=hardware), data, choose_best)


def chips(dataset, split="train"):
    reader = ChipReader(dataset, split, dataset.preprocessing())
    return [reader[number] for number in range(len(reader.index))]


def objects_in(dataset):
    """{scene: sorted (class, box in the scene's pixels)} over all splits."""
    result = {}
    for split in dataset.manifest.splits:
        index = dataset.index(split)
        for chip in range(len(index)):
            objects = index.truth(chip)
            boxes = (objects.boxes + np.tile(index.window[chip, :2], 2)).round(1).tolist()
            named = [(dataset.manifest.classes[label], *box) for label, box in zip(objects.labels, boxes, strict=True)]
            result[index.scene[chip].decode()] = sorted([*result.get(index.scene[chip].decode(), []), *named])
    return result


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def picture(path, width=100, height=80):
    """Noise that depends on the file's name and folder."""
    random = np.random.default_rng(list(f"{path.parent.name}/{path.name}".encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8)).save(path)
    return path


def raster(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = dict(zip(("count", "height", "width"), pixels.shape, strict=True))
    with rasterio.open(path, "w", dtype=pixels.dtype, **shape, **options) as file:
        file.write(pixels)
    return path


def satdet(*arguments, expect=0, **options):
    """Runs the command as a user does."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def satdet_json(*arguments, **options):
    return json.loads(satdet(*arguments, "--json", **options).stdout)


def same_bytes(first, second):
    return Path(first).read_bytes() == Path(second).read_bytes()
