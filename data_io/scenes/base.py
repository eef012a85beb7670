"""What every kind of imagery offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from detectors.errors import InputError
from detectors.structures import Array, Window

type RawPixels = np.ma.MaskedArray[Any, Any]
"""(bands, height, width) in the file's own units, with invalid pixels masked."""

MAX_PIXELS = 100_000**2
MAX_BANDS = 64


class Scene(ABC):
    """An open image. `night_band` is true for VIIRS Day/Night Band radiances."""

    def __init__(self, uri: str, bands: int, height: int, width: int, night_band: bool = False) -> None:
        if height * width > MAX_PIXELS or bands > MAX_BANDS:
            raise InputError(
                f"{uri} is {width:,} x {height:,} px with {bands} bands. "
                f"The limits are {MAX_PIXELS:,} pixels and {MAX_BANDS} bands."
            )
        self.uri, self.bands, self.night_band = uri, bands, night_band
        self.extent = Window(0, 0, width, height)

    @abstractmethod
    def read(self, window: Window) -> RawPixels: ...

    @property
    def on_map(self) -> bool:
        return False

    @property
    def has_view_angles(self) -> bool:
        return False

    def lon_lat(self, points: Array, height_km: float = 0) -> Array | None:
        """(n, 2) degrees for (n, 2) pixel positions, or None if the scene is not on the map.

        With view angles, they are the places under what shines from `height_km`.
        """
        return None
