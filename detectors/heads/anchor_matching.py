"""YOLOv5's anchors: fitting them to a data set, and matching boxes to them.

Both are geometry, done on the host.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detectors import boxes as box_ops
from detectors.heads.base import Grid
from detectors.structures import Array

PER_CELL = LEVELS = 3
MAX_RATIO = 4.0
"""The head can scale an anchor's side by up to this factor."""

Anchors = tuple[tuple[float, float], ...]


class Matches(NamedTuple):
    """Pairs of a box and an anchor: the box, the level, the anchor within its cell,
    and the cell within its image.
    """

    box: Array
    level: Array
    anchor: Array
    cell: Array


def fit_anchors(sizes: Array) -> Anchors:
    """k-means on the logarithms of (n, 2) widths and heights,
    from the smallest anchor to the largest.

    The clusters start at quantiles of area, so the result needs no seed.
    """
    count = PER_CELL * LEVELS
    points = np.log(np.maximum(sizes, 1.0))
    points = points[points.sum(axis=1).argsort(kind="stable")][:: 1 + len(points) // 20_000]
    means = points[((np.arange(count) + 0.5) / count * len(points)).astype(int)]
    for _ in range(30):
        nearest = np.square(points[:, None] - means).sum(axis=2).argmin(axis=1)
        for cluster in np.unique(nearest):
            means[cluster] = points[nearest == cluster].mean(axis=0)
    fitted = np.exp(means[means.sum(axis=1).argsort(kind="stable")])
    return tuple((round(width, 2), round(height, 2)) for width, height in fitted.tolist())


def match_anchors(boxes: Array, anchors: Array, grids: Sequence[Grid], tiny_boxes: bool) -> Matches:
    """Pairs a box with each anchor within MAX_RATIO of its shape,
    in its own cell and the two nearest ones.

    With `tiny_boxes` its best-fitting anchor always counts.
    """
    ratios = box_ops.sides(boxes)[:, None] / anchors
    misfit = np.maximum(ratios, 1 / ratios).max(axis=2)
    fits = misfit < MAX_RATIO
    if tiny_boxes:
        fits[np.arange(len(boxes)), misfit.argmin(axis=1)] = True
    box, anchor = np.nonzero(fits)
    level, anchor = np.divmod(anchor, PER_CELL)

    heights, widths, strides, starts = np.array(grids)[level].T
    centre = box_ops.centres(boxes)[box] / strides[:, None]
    towards = np.where(centre % 1 < 0.5, -1, 1)
    places = centre.astype(np.int64)[:, None] + towards[:, None] * np.array([[0, 0], [1, 0], [0, 1]])
    match, neighbour = np.nonzero(((places >= 0) & (places < np.stack([widths, heights], 1)[:, None])).all(axis=2))
    column, row = places[match, neighbour].T
    return Matches(box[match], level[match], anchor[match], starts[match] + row * widths[match] + column)
