"""Recognises a scene by its content, whatever its name, format,
order of bands, units, resolution or flip.
"""

from __future__ import annotations

import numpy as np

from data_io.scenes.base import RawPixels, Scene
from data_io.tiling import tiles
from detectors.structures import Array, Window

SIDE = 16
READ_SIDE = 2048
IDENTICAL, NEAR = 0.005, 0.6
"""Limits on the largest difference between two thumbnails."""
SAME_DETAIL = 0.8
"""The share of the fine detail that must agree where two thumbnails are near but not identical."""
ROWS_AT_ONCE = 256


class Thumbnail:
    """The mean of all bands in each cell of a grid over an area,
    gathered from its tiles in reading order.
    """

    def __init__(self, area: Window) -> None:
        self._area, self._sums, self._counts = area, np.zeros((SIDE, SIDE)), np.zeros((SIDE, SIDE))
        self._last = self._new = Window(area.left, area.top, area.left, area.top)

    def add(self, window: Window, pixels: RawPixels) -> None:
        """Only the part that no earlier tile has covered counts."""
        same_row = window.top == self._last.top and window.left > self._last.left
        left, top = (self._last.right, self._new.top) if same_row else (window.left, self._last.bottom)
        self._last, self._new = window, Window(left, top, window.right, window.bottom)
        pixels = pixels[:, top - window.top :, left - window.left :]
        down = _shares(top - self._area.top, self._new.height, self._area.height)
        across = _shares(left - self._area.left, self._new.width, self._area.width)
        self._sums += _by_cell(pixels.filled(0), down, across)
        self._counts += len(pixels) * np.outer(down.sum(axis=1), across.sum(axis=1))
        if np.ma.is_masked(pixels):
            self._counts -= _by_cell(np.ma.getmaskarray(pixels), down, across)

    def values(self) -> Array:
        """(SIDE, SIDE) float16, in typical deviations from the median, and all 0 for a blank area.

        Large deviations are compressed, so that a legend or a city light does not hide the rest.
        """
        known, deviations = self._counts > 1e-3, np.zeros((SIDE, SIDE))
        means = self._sums[known] / self._counts[known]
        deviations[known] = means - np.median(means) if known.any() else 0
        real = np.abs(deviations) > 1e-9 * np.abs(means).max(initial=0)  # the others are rounding
        typical = np.median(np.abs(deviations[real])) if real.any() else 1
        return np.asarray(np.arcsinh(deviations * real / typical), np.float16)


def _shares(start: int, count: int, length: int) -> Array:
    """(SIDE, count): how much of each pixel lies in each cell."""
    edges = np.clip(np.linspace(0, length, SIDE + 1)[:, None] - np.arange(start, start + count), 0, 1)
    return np.diff(edges, axis=0)


def _by_cell(values: Array, down: Array, across: Array) -> Array:
    """(bands, height, width) -> (SIDE, SIDE) sums.

    A matrix product's own threads would slow the callers' threads.
    """
    rows = np.zeros((SIDE, values.shape[2]))
    for cell, shares in enumerate(down):
        if len(own := np.flatnonzero(shares)):
            rows[cell] = np.einsum("h,bhw->w", shares[own], values[:, own[0] : own[-1] + 1])
    return np.asarray(np.einsum("rw,cw->rc", rows, across))


def thumbnail_of(scene: Scene, area: Window) -> Array:
    thumbnail = Thumbnail(area)
    for window in tiles(area, READ_SIDE, 0):
        thumbnail.add(window, scene.read(window))
    return thumbnail.values()


def copies(scenes: Array, known: Array) -> dict[int, int]:
    """Maps the number of each thumbnail in `scenes` that shows the same picture
    as one in `known` to that one's.
    """
    found: dict[int, int] = {}
    known = known.astype(np.float32)
    columns, half_lengths = known.reshape(len(known), SIDE**2).T, np.square(known).sum(axis=(1, 2)) / 2
    for start in range(0, len(scenes) if len(known) else 0, ROWS_AT_ONCE):
        part = scenes[start : start + ROWS_AT_ONCE].astype(np.float32)
        for view in (np.rot90(side, turns, (1, 2)) for side in (part, part[:, ::-1]) for turns in range(4)):
            nearest = (view.reshape(len(view), -1) @ columns - half_lengths).argmax(axis=1)
            difference = np.abs(view - known[nearest]).max(axis=(1, 2))
            # A shared legend, city light or blank corner can make two scenes near, but not their
            # detail everywhere.
            agreement = (_detail(view) * _detail(known[nearest])).mean(axis=(1, 2))
            same = view.any(axis=(1, 2)) & ((difference < IDENTICAL) | (difference < NEAR) & (agreement > SAME_DETAIL))
            found |= {start + int(row): int(nearest[row]) for row in np.flatnonzero(same)}
    return dict(sorted(found.items()))


def _detail(thumbnails: Array) -> Array:
    """The signs of the mixed differences, which neither stripes nor a slope can change."""
    return np.asarray(np.sign(np.diff(np.diff(thumbnails, axis=1), axis=2)))
