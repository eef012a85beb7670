"""What every kind of imagery offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Literal

import numpy as np

from data_io import geo
from detectors.errors import InputError
from detectors.structures import Array, Window

type RawPixels = np.ma.MaskedArray[Any, Any]
"""(bands, height, width) physical values, with invalid pixels masked."""
type Alpha = Literal["mask", "band"]

MAX_PIXELS = 100_000**2
MAX_BANDS = 64
USUAL_FILLS = np.array([-999, -999.9, -9999, -9999.9, -32767, -32768, -99999, -999999, 1 - 2**31, -(2**31)])
LARGEST_VALUE = 1e30
EVEN_PIXELS = 2.0
FINEST_METRES = 1e-3
"""Smaller pixels are degrees that a file calls metres."""

_SAMPLED = np.mgrid[0:5, 0:5].reshape(2, -1).T / 4


class Scene(ABC):
    """An open image. `night_band` is true for VIIRS Day/Night Band radiances.

    `names` and `units` are the bands', with None where the file doesn't say.
    """

    alpha: Alpha | None = None
    """How a TIFF's band that is tagged as alpha is being read, if it has one."""
    acquired = ""
    """The time that its metadata gives, as text."""
    shows_ground = True
    """False for granules and gridded fields, where one place shows something else each time."""

    def __init__(self, uri: str, bands: int, height: int, width: int, night_band: bool = False) -> None:
        if height * width > MAX_PIXELS or bands > MAX_BANDS:
            raise InputError(
                f"{uri} is {width:,} x {height:,} px with {bands} bands. "
                f"The limits are {MAX_PIXELS:,} pixels and {MAX_BANDS} bands."
            )
        self.uri, self.bands, self.night_band = uri, bands, night_band
        self.extent = Window(0, 0, width, height)
        self.names: tuple[str | None, ...] = (None,) * bands
        self.units: tuple[str | None, ...] = (None,) * bands

    @abstractmethod
    def read(self, window: Window) -> RawPixels: ...

    def reinterpreted(self, alpha: Alpha | None, stored: bool = False) -> Scene:
        """The scene with its alpha band read this way.

        With `stored`, a TIFF gives the unscaled numbers of its first page.
        """
        return self

    @property
    def eight_bit(self) -> bool:
        return bool(self.read(Window(0, 0, 1, 1)).dtype == np.uint8)

    @property
    def on_map(self) -> bool:
        return bool(np.isfinite(self._sampled_sizes).any())

    @property
    def has_view_angles(self) -> bool:
        return False

    def lon_lat(self, points: Array, height_km: float = 0) -> Array | None:
        """(n, 2) degrees for (n, 2) pixel positions, NaN where one has no place,
        or None if the file gives none.

        With view angles, they are the places under what shines from `height_km`.
        """
        return None

    @cached_property
    def pixel_size(self) -> tuple[float, float] | None:
        """A pixel's width and height on the ground, in metres.

        None if that is unknown, or varies much in the scene.
        """
        sizes = self._sampled_sizes
        if not np.isfinite(sizes).all() or (sizes.max(axis=0) > EVEN_PIXELS * sizes.min(axis=0)).any():
            return None
        width, height = np.median(sizes, axis=0).tolist()
        return width, height

    @cached_property
    def _sampled_sizes(self) -> Array:
        """(n, 2) over a grid of pixels, with NaN where one has no place."""
        corners = _SAMPLED * np.subtract(self.extent[2:], 1)
        if (places := self.lon_lat((corners[:, None] + [[0, 0], [1, 0], [0, 1]]).reshape(-1, 2))) is None:
            return np.full((1, 2), np.nan)
        sizes = 1000 * np.stack([geo.distances_km(places[::3], places[side::3]) for side in (1, 2)], axis=1)
        return np.where(sizes.max(axis=1, keepdims=True) >= FINEST_METRES, sizes, np.nan)


class DerivedScene(Scene):
    """Another scene's ground on a grid of its own."""

    def __init__(self, source: Scene, bands: int, height: int, width: int) -> None:
        super().__init__(source.uri, bands, height, width, source.night_band)
        self.source, self.alpha = source, source.alpha
        self.acquired, self.shows_ground = source.acquired, source.shows_ground

    @abstractmethod
    def to_source(self, points: Array) -> Array:
        """Where (n, 2) pixel positions lie in the source."""

    @property
    def eight_bit(self) -> bool:
        return self.source.eight_bit

    def lon_lat(self, points: Array, height_km: float = 0) -> Array | None:
        return self.source.lon_lat(self.to_source(points), height_km)


def with_untagged_fill(values: Array, invalid: Array) -> Array:
    """Adds to `invalid` what cannot be a measurement:
    NaN, huge numbers, and a usual fill far below all else.
    """
    if values.dtype.kind == "f":
        invalid = invalid | ~(np.abs(values) < min(LARGEST_VALUE, float(np.finfo(values.dtype).max)))
    if values.dtype.kind == "u" or invalid.all():
        return invalid
    lowest = values.min(where=~invalid, initial=0)
    if np.abs(USUAL_FILLS - lowest).min() < 0.01:
        fill = values == lowest
        if values.min(where=~(invalid | fill), initial=0) > lowest / 2:
            return np.asarray(invalid | fill)
    return invalid
