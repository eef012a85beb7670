"""Training steps on images that are already drawn,
for timing a step or testing it apart from any data set.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_io.synthetic.ground import ground_scene
from detectors.hardware import upload
from detectors.samples import Canvas, Samples, Views
from detectors.structures import Array, Truth
from detectors.training.drawing import Step
from detectors.training.learner import Learner
from detectors.training.tables import step_tables


class Batch(NamedTuple):
    """Images (n, bands, side, side), and each one's objects."""

    images: Array
    truths: Sequence[Truth]

    def samples(self) -> Samples:
        """One step that shows each image as it is."""
        count, side = len(self.images), self.images.shape[-1]
        corners, ones = np.zeros((1, count, 1, 2), int), np.ones((1, count))
        views = Views(
            chips=np.arange(count)[None, :, None],
            corners=corners,
            shown=np.concatenate([corners, corners + side], axis=3),
            first=np.zeros((1, count, 2)),
            pitch=np.ones((1, count, 2)),
            gain=ones,
            turned=ones == 0,
        )
        owners = np.repeat(np.arange(count), [len(truth) for truth in self.truths])
        truth = Truth.join(self.truths)
        truth.ignored[:, 4] = np.repeat(np.arange(count), [len(each.ignored) for each in self.truths])
        return Samples(Canvas(side, side, 1, False), views, truth, owners)

    def step(self, learner: Learner) -> Step:
        """The learner's rank's share."""
        samples, ranks = self.samples(), learner.ranks
        tables = step_tables(samples, learner.model.head, learner.settings.tiny_boxes, ranks)
        arrays = {name: table[0] for name, table in tables.items()} | {"windows": self.images[ranks.rank :: ranks.size]}
        tensors = {name: upload(array, learner.model.device) for name, array in arrays.items()}
        return Step(samples.canvas, len(self.images), tensors)


def synthetic_batch(count: int, side: int) -> Batch:
    random = np.random.default_rng(0)
    images, truths = zip(*(ground_scene(random, side) for _ in range(count)), strict=True)
    return Batch(np.array(images).transpose(0, 3, 1, 2).copy(), truths)
