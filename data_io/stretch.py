"""From a file's own units to 0..1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from data_io.scenes.base import RawPixels
from detectors.structures import Array, Truth

StretchKind = Literal["byte", "linear", "viirs"]
TAIL_PERCENT = 0.1
SAMPLE_PIXELS = 2**16


class Stretch(BaseModel):
    """`byte` keeps 8-bit values. `linear` maps each band's `low`..`high`. `viirs` is computed for each window."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: StretchKind
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @property
    def dtype(self) -> type[np.uint8 | np.float16]:
        return np.uint8 if self.kind == "byte" else np.float16

    def apply(self, pixels: RawPixels) -> Array:
        """uint8 in 0..255 for `byte`, and otherwise float16 in 0..1. Invalid pixels become 0."""
        if self.kind == "byte":
            return np.asarray(pixels.filled(0))
        if self.kind == "viirs":
            return np.stack([_night_band(band) for band in pixels])
        low, high = (np.array(values)[:, None, None] for values in (self.low, self.high))
        scaled = np.clip((pixels.filled(0) - low) / (high - low), 0, 1)
        return np.where(np.ma.getmaskarray(pixels), 0, scaled).astype(np.float16)


def _night_band(band: RawPixels) -> Array:
    """YOLO-DCAT, section 2.1: the minimum goes to 0 and the median to 0.5; clip; apply the CDF of a fitted normal."""
    from scipy.special import ndtr  # slow to import, and few data sets need it

    result = np.zeros(band.shape, np.float16)
    valid = ~np.ma.getmaskarray(band)
    values = band.data[valid].astype(np.float64)
    if values.size and np.ptp(values) > 0:
        values -= values.min()
        values = np.clip(0.5 * values / (np.median(values) or values.mean()), 0, 1)
        result[valid] = ndtr((values - values.mean()) / values.std())
    return result


def value_range(pixels: RawPixels, truth: Truth) -> Array:
    """(2, bands): the low and high values that matter in one chip, or NaN for a band with no valid pixel.

    Objects may cover less than the tail that is cut, so their own pixels get a range too.
    """
    inside = np.zeros(pixels.shape[1:], bool)
    for left, top, right, bottom in truth.boxes.round().astype(int):
        inside[top:bottom, left:right] = True
    ranges = np.full((2, len(pixels)), np.nan)
    for index, band in enumerate(pixels):
        ends = [
            np.percentile(values[:: 1 + values.size // SAMPLE_PIXELS].astype(np.float64), (tail, 100 - tail))
            for values, tail in ((band.compressed(), TAIL_PERCENT), (band[inside].compressed(), 10 * TAIL_PERCENT))
            if values.size
        ]
        if ends:
            ranges[:, index] = np.min(ends), np.max(ends)
    return ranges


def fit_linear(ranges: Sequence[Array], has_objects: Array) -> Stretch:
    """One range that covers nine chips in ten, among those with objects and among those without."""
    stacked = np.stack(ranges)
    lows, highs = [], []
    for band in np.moveaxis(stacked, 2, 0):
        known = ~np.isnan(band[:, 0])
        groups = [band[known & chosen] for chosen in (has_objects, ~has_objects) if (known & chosen).any()]
        low = min((np.percentile(group[:, 0], 5, method="higher") for group in groups), default=0.0)
        high = max((np.percentile(group[:, 1], 95, method="lower") for group in groups), default=1.0)
        lows.append(low)
        highs.append(high if high > low else low + (abs(low) or 1.0))
    return Stretch(kind="linear", low=tuple(lows), high=tuple(highs))
