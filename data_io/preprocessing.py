"""How raw pixels become a network's input, in training and in prediction alike.

It travels with the weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from data_io.imagery import Imagery, Layout
from data_io.scenes.adjusted import adjusted
from data_io.scenes.base import RawPixels, Scene
from data_io.stretch import Stretch
from detectors.errors import InputError
from detectors.structures import COARSEST_STRIDE, Array, Window

_REMEDY = "Pass imagery like its training data, or fine-tune it with init=."


class Preprocessing(BaseModel):
    """A window of up to `window` px a side is stretched, scaled by `scale`,
    and padded to a square of `side`.

    `imagery` is None in data sets and weights of format 1.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    bands: PositiveInt
    stretch: Stretch
    eight_bit: bool
    window: PositiveInt
    scale: PositiveFloat = 1.0
    variable: str | None = None
    imagery: Imagery | None = Field(None, exclude_if=lambda imagery: imagery is None)

    @property
    def side(self) -> int:
        # Batch norm needs more than one value, and a single image of 32 px gives the last level
        # just one.
        return max(math.ceil(round(self.window * self.scale) / COARSEST_STRIDE), 2) * COARSEST_STRIDE

    def narrowed(self, window: int) -> Preprocessing:
        """A copy with the smallest canvas that holds `window` px,
        and with a window that fills that canvas.
        """
        side = self.model_copy(update={"window": window}).side
        return self.model_copy(update={"window": min(max(int(side / self.scale), window), self.window)})

    def comparable(self, scene: Scene, pixel_size: float | None = None) -> tuple[Scene, list[str]]:
        """The scene as training would have read it, and what that changed.

        `pixel_size` overrides the scene's own.
        """
        alpha = self.imagery.alpha if self.imagery else None
        if scene.alpha and scene.bands + (scene.alpha == "mask") == self.bands:
            alpha = "band"
        elif scene.alpha and alpha == "band":
            alpha = None
        if self.imagery is None:  # such weights learned from stored numbers, and from a TIFF's first page
            return scene.reinterpreted(alpha, stored=True), []
        scene = scene.reinterpreted(alpha) if alpha and alpha != scene.alpha else scene
        size = (pixel_size, pixel_size) if pixel_size else scene.pixel_size if self.imagery.finest else None
        layout = Layout(scene.names, scene.units, scene.extent[2:], size)
        adjustment = self.imagery.adjustment(scene.uri, layout)
        return adjusted(scene, *adjustment), adjustment.changes(layout)

    def require_kind(self, pixels: RawPixels, source: str) -> None:
        """Refuses pixels of another depth or number of bands.

        Among 8-bit images, grey and colour-coded grey stand for each other.
        """
        if self.stretch.kind != "viirs" and (pixels.dtype == np.uint8) != self.eight_bit:
            depth = "8-bit" if self.eight_bit else "deeper"
            raise InputError(f"{source} holds {pixels.dtype} values, but the model learned {depth} imagery. {_REMEDY}")
        may_be_grey = self.stretch.kind == "byte" and {len(pixels), self.bands} == {1, 3}
        if len(pixels) != self.bands and not (may_be_grey and (pixels.data == pixels.data[0]).all()):
            raise InputError(f"{source} has {len(pixels)} band(s), but the model takes {self.bands}. {_REMEDY}")

    def stretched(self, pixels: RawPixels, source: str) -> Array:
        """(bands, height, width)."""
        self.require_kind(pixels, source)
        return self.stretch.apply(pixels if len(pixels) == self.bands else pixels[[0] * self.bands])

    def blank(self, count: int, side: int | None = None) -> Array:
        return np.zeros((count, self.bands, side or self.side, side or self.side), self.stretch.dtype)

    def framed(self, stretched: Sequence[Array], side: int | None = None) -> tuple[Array, list[Window]]:
        """A batch with each image scaled into the top left of a blank canvas,
        and the part that each fills.
        """
        images, extents = self.blank(len(stretched), side), []
        for pixels, canvas in zip(stretched, images, strict=True):
            height, width = (max(round(length * self.scale), 1) for length in pixels.shape[1:])
            extents.append(Window(0, 0, width, height))
            extents[-1].of(canvas)[:] = resample(pixels, width, height)
        return images, extents


def resample(pixels: Array, width: int, height: int) -> Array:
    """Bilinear, and antialiased when shrinking. Band by band, so that any number of them works."""
    if pixels.shape[1:] == (height, width):
        return pixels
    bands = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
    resized = [Image.fromarray(band).resize((width, height), Image.Resampling.BILINEAR) for band in bands]
    return np.array(resized, pixels.dtype)
