"""From a file's own units to the values that a network takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from data_io.scenes.base import RawPixels
from detectors.structures import Array, Truth

StretchKind = Literal["byte", "linear", "viirs"]
TAIL_PERCENT = 0.1
SAMPLE_PIXELS = 2**16
MIN_SPREAD = 0.05
OTHER_UNITS = 50
"""Values this many times smaller than the typical one,
or more spread than the range, are in other units.
"""
LEAST_CONTRAST = 1 / 250
SURROUNDINGS = 4
"""An object's contrast is measured with this many pixels around it."""


class Statistics(NamedTuple):
    """One chip's statistics, band by band, with NaN for a band that has no valid pixel.

    `typical` is the median magnitude, and `contrast` the range of the values in and around the
    objects.
    """

    low: Array
    high: Array
    mean: Array
    deviation: Array
    typical: Array
    contrast: Array


class Stretch(BaseModel):
    """The mapping from a file's values to a network's input.

    `byte` keeps 8-bit values. `linear` maps each band's `low`..`high` to 0..1. `viirs` does so
    window by window.

    The last two are then standardised by each band's `mean` and `spread`. A faint signal on a
    bright level would otherwise drown in batch norm's epsilon, and in the step from that level to
    the padding's zero.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: StretchKind
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    mean: tuple[float, ...] = (0.5,)
    spread: tuple[float, ...] = (12**-0.5,)  # of the even distribution that `viirs` aims at
    typical: tuple[float, ...] = Field((), exclude_if=lambda typical: not typical)
    """Each band's median magnitude in training. It tells a dark scene from one in other units."""

    @property
    def dtype(self) -> type[np.uint8 | np.float16]:
        return np.uint8 if self.kind == "byte" else np.float16

    def apply(self, pixels: RawPixels) -> Array:
        """uint8 for `byte`, and otherwise standardised float16.

        Invalid pixels become 0, as padding is.
        """
        if self.kind == "byte":
            return np.asarray(pixels.filled(0))
        if self.kind == "viirs":
            unit = np.stack([_night_band(band) for band in pixels])
        else:
            unit = np.clip((pixels.filled(0) - _column(self.low)) / (_column(self.high) - _column(self.low)), 0, 1)
        standard = (unit - _column(self.mean)) / _column(self.spread)
        return np.asarray(np.where(np.ma.getmaskarray(pixels), 0, standard), np.float16)

    def flattens(self, statistics: Array) -> bool:
        """Whether half of the bands with these `band_statistics` lie outside the range,
        or are in other units.
        """
        own, low, high = Statistics(*statistics.T), np.array(self.low), np.array(self.high)
        smaller = OTHER_UNITS * np.maximum(-own.low, own.high) < np.array(self.typical)
        larger = own.deviation > OTHER_UNITS * (high - low)
        return _half_of((own.low >= high) | (own.high <= low) | smaller | larger, own.high > own.low)

    def drowns(self, statistics: Array) -> bool:
        """Whether in half of those bands the objects take up too little of the range to show."""
        contrast = Statistics(*statistics.T).contrast
        return _half_of(contrast < LEAST_CONTRAST * np.subtract(self.high, self.low), contrast > 0)

    def for_display(self, applied: Array) -> Array:
        """The result of `apply` as uint8, with the stretch's 0..1 running from black to white."""
        if self.kind == "byte":
            return applied
        return np.asarray((255 * (applied * _column(self.spread) + _column(self.mean))).round().clip(0, 255), np.uint8)


def _half_of(marked: Array, varying: Array) -> bool:
    return bool(varying.any() and 2 * (marked & varying).sum() >= varying.sum())


def _column(values: Sequence[float]) -> Array:
    return np.array(values)[:, None, None]


def _night_band(band: RawPixels) -> Array:
    """YOLO-DCAT, section 2.1: the minimum goes to 0 and the median to 0.5;
    clip; apply the CDF of a fitted normal.
    """
    from scipy.special import ndtr  # slow to import, and few data sets need it

    result = np.zeros(band.shape)
    valid = ~np.ma.getmaskarray(band)
    values = band.data[valid].astype(np.float64)
    if values.size and np.ptp(values) > 0:
        values -= values.min()
        values = np.clip(0.5 * values / (np.median(values) or values.mean()), 0, 1)
        result[valid] = ndtr((values - values.mean()) / values.std())
    return result


def band_statistics(pixels: RawPixels, truth: Truth) -> Array:
    """One chip's `Statistics`, with a row for each band.

    Objects may cover less than the tail that is cut, so their own pixels widen the range.
    """
    inside, around = np.zeros((2, *pixels.shape[1:]), bool)
    for left, top, right, bottom in truth.boxes.round().astype(int):
        inside[top:bottom, left:right] = True
        around[
            max(top - SURROUNDINGS, 0) : bottom + SURROUNDINGS, max(left - SURROUNDINGS, 0) : right + SURROUNDINGS
        ] = True
    statistics = np.full((len(pixels), len(Statistics._fields)), np.nan)
    for row, band in zip(statistics, pixels, strict=True):
        values, objects = _sample(band), _sample(band[inside])
        if band.dtype.kind in "iu" and band.dtype.itemsize > 1:  # the top of the type is saturation or fill
            values = values[values < np.iinfo(band.dtype).max]
        if values.size:
            ends = [
                np.percentile(sample, (tail, 100 - tail))
                for sample, tail in ((values, TAIL_PERCENT), (objects, 10 * TAIL_PERCENT))
                if sample.size
            ]
            contrast = np.ptp(band[around].compressed().astype(np.float64)) if objects.size else np.nan
            values = values.clip(np.min(ends), np.max(ends))
            row[:] = np.min(ends), np.max(ends), values.mean(), values.std(), np.median(np.abs(values)), contrast
    return statistics


def _sample(pixels: RawPixels) -> Array:
    values = pixels.compressed()
    return np.asarray(values[:: 1 + values.size // SAMPLE_PIXELS], np.float64)


def fit_linear(statistics: Sequence[Array], has_objects: Array, labelled: Sequence[Array] = ()) -> Stretch:
    """One range that covers nine chips in ten, among those with objects and among those without.

    It widens to take in any of the `labelled` chips' statistics that would lie wholly outside it.
    """
    fitted = []
    for number, band in enumerate(np.stack(statistics, axis=1)):
        known = ~np.isnan(band[:, 0])
        if not known.any():
            fitted.append((0.0, 1.0, 0.0, 1.0, 0.0))
            continue
        groups = [band[known & chosen] for chosen in (has_objects, ~has_objects) if (known & chosen).any()]
        low = min(np.percentile(group[:, 0], 5, method="higher") for group in groups)
        high = max(np.percentile(group[:, 1], 95, method="lower") for group in groups)
        ends = np.array([each[number, :2] for each in labelled]).reshape(-1, 2)
        outside = ends[(ends[:, 0] >= high) | (ends[:, 1] <= low)]
        low, high = outside.min(initial=low), outside.max(initial=high)
        width = high - low or abs(low) or 1.0
        means, deviations = ((band[known, 2] - low) / width).clip(0, 1), (band[known, 3] / width).clip(0, 0.5)
        spread = max(np.sqrt(np.mean(deviations**2) + means.var()), MIN_SPREAD)
        fitted.append((low, low + width, means.mean(), spread, np.median(band[known, 4])))
    return Stretch(
        kind="linear", **dict(zip(("low", "high", "mean", "spread", "typical"), zip(*fitted, strict=True), strict=True))
    )
