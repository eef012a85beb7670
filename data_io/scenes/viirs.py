"""The VIIRS Day/Night Band: NASA's L1B, NOAA's SDR, and the YOLO-DCAT authors' patch files."""

from __future__ import annotations

import os
import re
import time
from datetime import datetime
from functools import cached_property, lru_cache

import h5py
import numpy as np

from data_io import storage
from data_io.scenes.base import RawPixels
from data_io.scenes.geolocation import HIGHEST_FILL, Geolocation, Names, dark_share, layout_of
from data_io.scenes.hdf5 import SUFFIXES, Hdf5Scene, open_hdf5
from detectors.errors import InputError
from detectors.structures import Array, Window

RADIANCES = ("observation_data/DNB_observations", "All_Data/VIIRS-DNB-SDR_All/Radiance", "DNB_observations")

_L1B = re.compile(r"(?P<satellite>V(?:NP|J\d))0(?P<product>[23])DNB(?:_NRT)?\.A(?P<time>\d{7}\.\d{4})\.", re.I)
_SDR = re.compile(r"(?P<product>[A-Z-]*(?:SVDNB|GDNBO)[A-Z-]*)_(?P<satellite>\w{3})_(?P<time>d\d{8}_t\d{7})_", re.I)
RELISTING_SECONDS = 60

_AUTHORS_PATCH = re.compile(r"(\d{7}\.\d{4})_\d\d$")


def granule_of(uri: str) -> str | None:
    """What the files of one observation share:
    radiance, geolocation, reprocessed copies and patches.
    """
    if match := _L1B.match(storage.name(uri)) or _SDR.match(storage.name(uri)):
        return f"{match['satellite']}.{match['time']}".upper()
    match = _AUTHORS_PATCH.match(storage.stem(uri))
    return match[1] if match else None


def observed(uri: str) -> tuple[str, datetime] | None:
    """The satellite and the start time that a granule's name gives.

    The authors' patches are from Suomi NPP.
    """
    if (granule := granule_of(uri)) is None:
        return None
    satellite, _, start = granule.partition(".") if granule[0].isalpha() else ("NPP", ".", granule)
    layout, length = ("D%Y%m%d_T%H%M%S", 17) if start.startswith("D") else ("%Y%j.%H%M", 12)
    try:
        return {"VNP": "NPP", "VJ1": "J01", "VJ2": "J02"}.get(satellite, satellite), datetime.strptime(
            start[:length], layout
        )
    except ValueError:
        return None


def is_geolocation_only(uri: str) -> bool:
    match = _L1B.match(storage.name(uri)) or _SDR.match(storage.name(uri))
    return match is not None and match["product"].upper() in ("3", "GDNBO")


def geolocation_file(uri: str) -> str | None:
    """A granule's partner in its folder, which is listed again only once it may have changed."""
    if (granule := granule_of(uri)) is None:
        return None
    folder = storage.parent(uri)
    version = os.stat(folder).st_mtime_ns if storage.is_local(folder) else int(time.monotonic() / RELISTING_SECONDS)
    return _geolocation_files(folder, version).get(granule)


@lru_cache(maxsize=8)
def _geolocation_files(folder: str, version: int) -> dict[str | None, str]:
    """A folder's geolocation files by granule. Where there are several, the latest is kept."""
    return {
        granule_of(uri): uri
        for uri in storage.children(folder)
        if is_geolocation_only(uri) and storage.suffix(uri) in SUFFIXES
    }


class ViirsScene(Hdf5Scene):
    def __init__(self, uri: str, dataset: h5py.Dataset) -> None:
        super().__init__(uri, dataset, night_band=True)
        self.pixel_size = None  # every granule has the same, and measuring it would read the geolocation

    def read(self, window: Window) -> RawPixels:
        pixels = super().read(window)
        return np.ma.array(pixels.data, mask=pixels.mask | (pixels.data <= HIGHEST_FILL))

    @property
    def on_map(self) -> bool:
        return self._located_in is not None

    @property
    def has_view_angles(self) -> bool:
        return self._geolocation is not None and self._geolocation.has_angles

    def lon_lat(self, points: Array, height_km: float = 0) -> Array | None:
        return self._geolocation.lon_lat(points, height_km * self.has_view_angles) if self._geolocation else None

    def dark_share(self) -> float:
        if self._located_in is None:
            raise InputError(f"{self.uri} has no geolocation file beside it, so its darkness is not known.")
        uri, names = self._located_in
        with open_hdf5(uri) as file:
            return dark_share(uri, file, names)

    @cached_property
    def _located_in(self) -> tuple[str, Names] | None:
        """The file that holds the geolocation: this one, or its partner in the same folder."""
        if names := layout_of(self._dataset.file):
            return self.uri, names
        if uri := geolocation_file(self.uri):
            with open_hdf5(uri) as file:
                if names := layout_of(file):
                    return uri, names
        return None

    @cached_property
    def _geolocation(self) -> Geolocation | None:
        if self._located_in is None:
            return None
        uri, names = self._located_in
        with open_hdf5(uri) as file:
            return Geolocation.read(uri, file, names, self.extent)
