"""Chooses the batch and the rate that a recipe leaves open."""

from __future__ import annotations

import math

from data_io.dataset import ChipIndex
from data_io.preprocessing import Preprocessing
from data_io.sampling import Amounts, Sampler
from detectors.hardware import DeviceKind
from detectors.training.settings import STANDARD_RATE
from ray_jobs.experiment import Recipe

STANDARD_BATCH = 16
LARGEST_BATCH = 128
FEWEST_STEPS = {"cpu": 700, "cuda": 4000}
"""A larger batch means fewer steps, and with too few a training loses accuracy.

On a GPU they cost seconds.
"""
BUSY_PIXELS = {"cpu": 16 * 96**2, "cuda": 8 * 640**2}
"""About the pixels in a step that keep one worker busy. More would gain it no speed."""


def settled(recipe: Recipe, index: ChipIndex, preprocessing: Preprocessing, workers: int, kind: DeviceKind) -> Recipe:
    """The batch doubles from the standard one,
    while the workers would be idle and enough steps are left.
    """

    def suits(batch: int) -> bool:
        sampler = Sampler(index, preprocessing, recipe, Amounts(recipe.epochs, batch, batch), 0)
        busy = batch * sampler.side(0) ** 2 > workers * BUSY_PIXELS[kind]
        return batch <= LARGEST_BATCH and not busy and sampler.steps(0) * recipe.epochs >= FEWEST_STEPS[kind]

    smallest = max(STANDARD_BATCH, workers)
    batch = recipe.batch or smallest
    while recipe.batch is None and suits(2 * batch):
        batch *= 2
    # SGD's steps grow with the batch by themselves, since the loss is summed over it.
    growth = 1 if recipe.optimiser == "sgd" else math.sqrt(max(batch / STANDARD_BATCH, 1))
    return recipe.model_copy(
        update={
            "batch": batch,
            "full_size_batch": recipe.full_size_batch or recipe.batch or smallest,
            "lr": recipe.lr or float(f"{STANDARD_RATE * growth:.2g}"),
        }
    )
