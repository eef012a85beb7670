"""A scene with its bands in another order, or resampled."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from data_io.scenes.base import DerivedScene, RawPixels, Scene
from detectors.structures import Array, Window

LANCZOS_REACH = 3
PIECE_PIXELS = 2**22
"""About this many of the source's pixels are read at a time."""


class AdjustedScene(DerivedScene):
    def __init__(self, source: Scene, order: Sequence[int], size: tuple[int, int]) -> None:
        super().__init__(source, len(order), size[1], size[0])
        self._order, self._pitch = list(order), np.divide(source.extent[2:], size)

    def to_source(self, points: Array) -> Array:
        return np.asarray(points * self._pitch)

    def read(self, window: Window) -> RawPixels:
        if self.extent == self.source.extent:
            return np.ma.asarray(self.source.read(window)[self._order])
        step = math.ceil(PIECE_PIXELS / (window.height * self._pitch.prod()))
        lefts = range(window.left, window.right, step)
        pieces = [self._resampled(window._replace(left=left, right=min(left + step, window.right))) for left in lefts]
        return np.ma.concatenate(pieces, axis=2)

    def _resampled(self, window: Window) -> RawPixels:
        """Resamples with Lanczos' filter, which blurs least.

        A margin makes a pixel the same in every window.
        """
        corners, margin = self.to_source(np.reshape(window, (2, 2))), LANCZOS_REACH * np.maximum(self._pitch, 1) + 1
        corners = np.minimum(corners, self.source.extent[2:])
        around = np.clip([corners[0] - margin, corners[1] + margin], 0, self.source.extent[2:]).round().astype(int)
        pixels = self.source.read(Window(*around.ravel().tolist()))[self._order]
        size, box = (window.width, window.height), tuple((corners - around[0]).ravel().tolist())

        def resized(band: Array, method: Image.Resampling) -> Array:
            return np.asarray(Image.fromarray(band).resize(size, method, box))

        values, invalid = np.zeros((self.bands, *size[::-1])), np.zeros((self.bands, *size[::-1]), bool)
        for number, band in enumerate(pixels):
            level = band.mean() if band.count() else 0  # so that fill does not bleed into its neighbours
            values[number] = resized(band.astype(np.float32).filled(level), Image.Resampling.LANCZOS)
            if np.ma.is_masked(band):
                invalid[number] = resized(band.mask.astype(np.uint8), Image.Resampling.NEAREST)
        if pixels.dtype.kind != "f":
            values = values.round().clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
        return np.ma.array(values.astype(pixels.dtype), mask=invalid)


def adjusted(scene: Scene, order: Sequence[int], size: tuple[int, int]) -> Scene:
    unchanged = list(order) == list(range(scene.bands)) and tuple(size) == scene.extent[2:]
    return scene if unchanged else AdjustedScene(scene, order, size)
