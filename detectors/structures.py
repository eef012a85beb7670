"""The values that pass between data and models.

Boxes are float32 pixel (x_min, y_min, x_max, y_max).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

COARSEST_STRIDE = 32
"""The sides of a network's input are multiples of this."""


ANY_CLASS = -1


def no_regions() -> Array:
    return np.zeros((0, 5), np.float32)


class Window(NamedTuple):
    """A rectangle of whole pixels. It is also a box."""

    left: int
    top: int
    right: int
    bottom: int

    @staticmethod
    def around(pixels: Array) -> Window:
        """The whole of (..., height, width) pixels."""
        return Window(0, 0, pixels.shape[-1], pixels.shape[-2])

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    def of(self, pixels: Array) -> Array:
        """This part of (..., height, width) pixels, as a view."""
        return pixels[..., self.top : self.bottom, self.left : self.right]


@dataclass(frozen=True)
class Truth:
    """The labelled objects of one image: boxes (n, 4) and class numbers (n,).

    `ignored` (m, 5) are regions that are neither an object nor background: a box, and its class or
    ANY_CLASS.
    """

    boxes: Array
    labels: Array
    ignored: Array = field(default_factory=no_regions)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: Array | slice) -> Truth:
        """Some of the objects, with all the ignored regions."""
        return Truth(self.boxes[which], self.labels[which], self.ignored)

    def ignoring(self, which: Array) -> Truth:
        """A copy in which the marked objects are ignored regions."""
        regions = np.column_stack([self.boxes[which], self.labels[which]]).astype(self.boxes.dtype)
        return Truth(self.boxes[~which], self.labels[~which], np.concatenate([self.ignored, regions]))

    def mapped(self, change: Callable[[Array], Array]) -> Truth:
        """A copy with a function applied to every box, those of the ignored regions too."""
        regions = np.hstack([change(self.ignored[:, :4]), self.ignored[:, 4:]])
        return Truth(change(self.boxes), self.labels, regions)

    @staticmethod
    def join(parts: Sequence[Truth]) -> Truth:
        return Truth(
            np.concatenate([np.zeros((0, 4), np.float32), *(part.boxes for part in parts)]),
            np.concatenate([np.zeros(0, np.int64), *(part.labels for part in parts)]),
            np.concatenate([no_regions(), *(part.ignored for part in parts)]),
        )


@dataclass(frozen=True)
class Detections:
    """The objects found in one image: boxes (n, 4), scores (n,) and class numbers (n,).

    May be empty.
    """

    boxes: Array
    scores: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: Array | slice) -> Detections:
        return Detections(self.boxes[which], self.scores[which], self.labels[which])

    @staticmethod
    def join(parts: Sequence[Detections]) -> Detections:
        return Detections(
            np.concatenate([np.zeros((0, 4), np.float32), *(part.boxes for part in parts)]),
            np.concatenate([np.zeros(0, np.float32), *(part.scores for part in parts)]),
            np.concatenate([np.zeros(0, np.int64), *(part.labels for part in parts)]),
        )


@dataclass(frozen=True)
class HeldOutBatch:
    """Images (n, bands, side, side) to be scored, as uint8 or as standardised float16.

    Each has its objects, its place in its split, and the part of it that is not padding.
    """

    images: Array
    truths: Sequence[Truth]
    indices: Sequence[int]
    extents: Sequence[Window]


def enumerate_groups(sizes: Array) -> tuple[Array, Array]:
    """Sizes [2, 0, 3] -> groups [0, 0, 2, 2, 2] and places [0, 1, 0, 1, 2]."""
    group = np.repeat(np.arange(len(sizes)), sizes)
    return group, np.arange(len(group)) - (np.cumsum(sizes) - sizes)[group]
