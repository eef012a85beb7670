"""The Orientation tag of TIFF and EXIF.

Labelling tools show an image turned as it says, so satdet reads it so.
"""

from __future__ import annotations

import struct
import warnings
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from data_io.scenes.base import Alpha, DerivedScene, RawPixels, Scene
from detectors.structures import Array, Window

STEPS = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}
"""For each value: whether rows and columns change places, and whether x and y are then mirrored."""


class TurnedScene(DerivedScene):
    def __init__(self, source: Scene, orientation: int) -> None:
        self._orientation = orientation
        self._transposed, *self._mirrored = map(bool, STEPS[orientation])
        width, height = source.extent[:1:-1] if self._transposed else source.extent[2:]
        super().__init__(source, source.bands, height, width)
        self.names, self.units = source.names, source.units

    def to_source(self, points: Array) -> Array:
        points = np.where(self._mirrored, self.extent[2:] - points, points)
        return points[:, ::-1] if self._transposed else points

    def read(self, window: Window) -> RawPixels:
        corners = np.sort(self.to_source(np.reshape(window, (2, 2))), axis=0)
        pixels = self.source.read(Window(*corners.ravel().tolist()))
        pixels = pixels.swapaxes(1, 2) if self._transposed else pixels
        across, down = (-1 if mirrored else 1 for mirrored in self._mirrored)
        return np.ma.asarray(pixels[:, ::down, ::across])

    def reinterpreted(self, alpha: Alpha | None, stored: bool = False) -> Scene:
        return TurnedScene(self.source.reinterpreted(alpha, stored), self._orientation)


def upright(scene: Scene, orientation: object) -> Scene:
    return TurnedScene(scene, orientation) if isinstance(orientation, int) and orientation in STEPS else scene


def picture_orientation(image: Image.Image) -> object:
    # A PNG's own method decodes the whole image, to look for a tag behind the pixels.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation)


def file_orientation(stream: IO[bytes], is_tiff: bool) -> object:
    """GDAL doesn't report the tag. A file that Pillow cannot parse is left for GDAL to judge."""
    unreadable = OSError, SyntaxError, ValueError, struct.error, Image.DecompressionBombError
    with warnings.catch_warnings(action="ignore"), suppress(*unreadable):
        if not is_tiff:
            return picture_orientation(Image.open(stream))
        header = stream.read(16)
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if header[2:3] == b"+" else header[:8])
        stream.seek(tags.next)
        tags.load(stream)
        return tags.get(ExifTags.Base.Orientation)
    return None
