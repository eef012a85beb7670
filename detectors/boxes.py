"""Box geometry on the host."""

from __future__ import annotations

import numpy as np

from detectors.structures import Array, Truth, Window

MIN_VISIBLE = 0.3
"""A box that an edge cuts is an object if this share of it is left,
and otherwise an ignored region.
"""


def sides(boxes: Array) -> Array:
    """(n, 2) widths and heights."""
    return np.asarray(boxes[:, 2:] - boxes[:, :2])


def centres(boxes: Array) -> Array:
    return np.asarray((boxes[:, :2] + boxes[:, 2:]) / 2)


def from_centres(centre: Array, size: Array) -> Array:
    return np.concatenate([centre - size / 2, centre + size / 2], axis=1)


def to_corner_and_size(boxes: Array) -> Array:
    """COCO's (x, y, width, height), in float64."""
    exact = boxes.astype(np.float64)
    return np.concatenate([exact[:, :2], sides(exact)], axis=1)


def clip(boxes: Array, window: Window) -> Array:
    return np.clip(boxes, window[:2] * 2, window[2:] * 2).astype(np.float32)


def has_area(boxes: Array) -> Array:
    return np.asarray((sides(boxes) > 0).all(axis=1))


def paired_iou(first: Array, second: Array) -> Array:
    """(n, 4), (n, 4) -> (n,)."""
    shared = (np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])).clip(0).prod(axis=1)
    return np.asarray(shared / np.maximum(sides(first).prod(axis=1) + sides(second).prod(axis=1) - shared, 1e-12))


def shares_inside(boxes: Array, regions: Array) -> Array:
    """(n, 4), (m, 4) -> (n, m): how much of each box lies in each region."""
    low, high = np.maximum(boxes[:, None, :2], regions[:, :2]), np.minimum(boxes[:, None, 2:], regions[:, 2:])
    return np.asarray((high - low).clip(0).prod(axis=2) / np.maximum(sides(boxes).prod(axis=1), 1e-12)[:, None])


def move(boxes: Array, source: Window, target: Window) -> Array:
    """The boxes under the shift and scaling that lays `source` on `target`."""
    scale = np.array([target.width / source.width, target.height / source.height] * 2)
    return np.asarray((boxes - np.array(source[:2] * 2)) * scale + target[:2] * 2, np.float32)


def move_window(window: Window, source: Window, target: Window) -> Window:
    """Moves a window as `move` does, and rounds it to whole pixels of `target`.

    It is never empty.
    """
    if source == target:
        return window
    left, top, right, bottom = move(np.array([window]), source, target)[0].tolist()
    left, top = min(round(left), target.right - 1), min(round(top), target.bottom - 1)
    return Window(left, top, max(round(right), left + 1), max(round(bottom), top + 1))


def visible_in(truth: Truth, window: Window) -> Truth:
    """What lies in `window`, clipped to it.

    Objects that show too little of themselves become ignored regions.
    """
    _, visible = cut_by(truth.boxes, np.array([window]))
    inside = truth.ignoring(~visible).mapped(lambda boxes: clip(boxes, window))
    return Truth(inside.boxes, inside.labels, inside.ignored[has_area(inside.ignored[:, :4])])


def cut_by(boxes: Array, frames: Array) -> tuple[Array, Array]:
    """Each box clipped to its frame, and whether enough of it is left.

    One frame may serve them all.

    A side longer than the frame counts as the frame's, so an object that fills the frame is kept.
    """
    clipped = np.clip(boxes, frames[:, [0, 1, 0, 1]], frames[:, [2, 3, 2, 3]]).astype(np.float32)
    most = np.minimum(sides(boxes), sides(frames)).prod(axis=1)
    return clipped, has_area(clipped) & (sides(clipped).prod(axis=1) >= MIN_VISIBLE * most)
