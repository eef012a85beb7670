"""Small values and files for the tests."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from benchmarks.steps import Batch
from data_io.loader import ChipReader, Loader
from data_io.sampling import Amounts
from detectors.build import build_model
from detectors.hardware import Hardware
from detectors.heads.base import Rows
from detectors.inference.detect import Proposals
from detectors.structures import Detections, Truth, Window
from detectors.training.drawing import draw
from detectors.training.feed import Feed
from detectors.training.learner import Learner
from detectors.training.ranks import Ranks
from detectors.training.trainer import Trainer
from ray_jobs.experiment import load_experiment

EXACT = Hardware("cpu", "float32")
HALF = "bfloat16" if Hardware.detect("cpu").precision == "bfloat16" else "float16"
"""A processor without bfloat16 takes minutes to emulate it."""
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


def crowded_guesses():
    """With tied scores, boxes past the extents, and a last image in which nothing scores."""
    random = np.random.default_rng(0)
    truths = [scattered(random, 1000, 120, 15, 30, classes=5) for _ in range(4)]
    boxes, labels = (torch.tensor(np.stack([getattr(each, name) for each in truths])) for name in ("boxes", "labels"))
    scores = torch.tensor(random.random((4, 1000)).round(2) * [[1], [1], [1], [0]]).float()
    return Proposals(boxes, scores, labels), [Window(0, 0, 120 - 15 * image, 100) for image in range(4)]


def learner(model="yolov8s", *settings, bands=3, classes=3, hardware=EXACT, **options):
    experiment = load_experiment(model, [*QUICK, *settings])
    torch.manual_seed(0)
    return Learner(build_model(experiment.model, bands, classes), experiment.recipe, hardware, Ranks(), **options)


def step(learner, batch, start=0.0, end=1.0):
    return learner.step(batch.step(learner), learner.schedule([start, end])[0])


def gradients(learner):
    weights = learner.optimiser.weights
    return weights.views(learner.optimiser.gradient.clone(), list(weights.tensors))


def loader(dataset, *settings, model="yolov8s", resize=None, seed=0, **options):
    recipe = load_experiment(model, [*QUICK, *settings]).recipe
    amounts = Amounts(recipe.epochs, recipe.batch, recipe.full_size_batch or recipe.batch)
    return Loader(dataset, dataset.preprocessing(resize), recipe, amounts, seed=seed, **options)


def trainer(dataset, model="yolov8s", *settings, hardware=EXACT, choose_best=False, **options):
    ranks = Ranks()
    data = loader(dataset, *settings, model=model, rank=ranks.rank, ranks=ranks.size, held_out_pixels=2 * 128**2)
    return Trainer(learner(model, *settings, hardware=hardware, **options), data, choose_best)


class Listing:
    """A head whose candidates are the objects themselves."""

    levels = 3

    def candidates(self, objects, tiny_boxes):
        return [Rows(objects.batch, {"boxes": objects.boxes, "labels": objects.labels, "images": objects.image + 1})]


def drawn(source, epoch=0, rank=0, ranks=1, streamed=False, hardware=EXACT):
    """A rank's batches, as the network and the loss get them."""
    device = torch.empty(0, device=hardware.kind).device
    feed = Feed(source, Listing(), True, SimpleNamespace(rank=rank, size=ranks), device)
    if streamed:
        feed.atlas = None
    for each in feed.steps(epoch):
        images = draw(each, hardware).float().cpu().numpy()
        boxes, labels, owners = (each.tensors[name].cpu().numpy() for name in ("boxes", "labels", "images"))
        yield Batch(images, [Truth(boxes, labels)[owners == 1 + image] for image in range(len(images))])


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


def cut_off(path):
    os.truncate(path, os.path.getsize(path) // 2)


def zero_the_tail(path):
    """As a power cut can."""
    size = os.path.getsize(path)
    cut_off(path), os.truncate(path, size)


def utm(east=0, north=0, metres=1):
    """The options of `raster` for a grid whose top left corner is this far
    from 15 E, 45 N or so.
    """
    from rasterio import Affine

    return {"crs": "EPSG:32633", "transform": Affine(metres, 0, 500_000 + east, 0, -metres, 5_000_000 + north)}


def picture(path, width=100, height=80):
    """Noise that depends on the file's name and folder."""
    random = np.random.default_rng(list(f"{path.parent.name}/{path.name}".encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8)).save(path)
    return path


def raster(path, pixels, properties=(), **options):
    """`properties` are set on the open file, such as its `descriptions` or `scales`."""
    import rasterio  # the CUDA tests use this module, on hosts that lack it

    path.parent.mkdir(parents=True, exist_ok=True)
    shape = dict(zip(("count", "height", "width"), pixels.shape, strict=True))
    with rasterio.open(path, "w", dtype=pixels.dtype, **shape, **options) as file:
        file.write(pixels)
        for name, value in dict(properties).items():
            setattr(file, name, value)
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
