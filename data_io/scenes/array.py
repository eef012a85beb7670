"""Pixels that are already in memory."""

from __future__ import annotations

import numpy as np

from data_io.scenes.base import RawPixels, Scene, with_untagged_fill
from detectors.errors import InputError
from detectors.structures import Array, Window


class ArrayScene(Scene):
    """An array as a scene.

    `bands` is how many a model takes, which tells whether they come first or last. A masked array
    keeps its mask.
    """

    def __init__(self, values: Array, bands: int) -> None:
        if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "fiu":
            raise InputError(
                f"An image is an array of numbers with 2 or 3 axes. This is {values.dtype}, {values.shape}."
            )
        pixels = np.ma.asarray(values[None] if values.ndim == 2 else values)
        first, last = pixels.shape[0], pixels.shape[2]
        if first != bands and (last == bands or last < first):
            pixels = pixels.transpose(2, 0, 1)
        self._pixels = pixels
        super().__init__("array", *pixels.shape)

    def read(self, window: Window) -> RawPixels:
        pixels = np.ma.asarray(window.of(self._pixels))
        return np.ma.array(pixels.data, mask=with_untagged_fill(pixels.data, np.ma.getmaskarray(pixels)))
