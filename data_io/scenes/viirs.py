"""The VIIRS Day/Night Band: NASA's L1B, NOAA's SDR, and the YOLO-DCAT authors' patch files."""

from __future__ import annotations

import re

import h5py
import numpy as np

from data_io import storage
from data_io.scenes.base import RawPixels
from data_io.scenes.hdf5 import SUFFIXES, Hdf5Scene, open_hdf5, read_values
from detectors.errors import InputError
from detectors.structures import Array, Window

RADIANCES = ("observation_data/DNB_observations", "All_Data/VIIRS-DNB-SDR_All/Radiance", "DNB_observations")
POSITIONS = (
    ("geolocation_data/longitude", "geolocation_data/latitude"),
    ("All_Data/VIIRS-DNB-GEO_All/Longitude_TC", "All_Data/VIIRS-DNB-GEO_All/Latitude_TC"),
    ("All_Data/VIIRS-DNB-GEO_All/Longitude", "All_Data/VIIRS-DNB-GEO_All/Latitude"),
)
HIGHEST_FILL = -999.0

_L1B = re.compile(r"(?P<satellite>V(?:NP|J\d))0(?P<product>[23])DNB(?:_NRT)?\.A(?P<time>\d{7}\.\d{4})\.", re.I)
_SDR = re.compile(r"(?P<product>[A-Z-]*(?:SVDNB|GDNBO)[A-Z-]*)_(?P<satellite>\w{3})_(?P<time>d\d{8}_t\d{7})_", re.I)
_AUTHORS_PATCH = re.compile(r"(\d{7}\.\d{4})_\d\d$")


def granule_of(uri: str) -> str | None:
    """What the files of one observation share: radiance, geolocation, reprocessed copies and patches."""
    if match := _L1B.match(storage.name(uri)) or _SDR.match(storage.name(uri)):
        return f"{match['satellite']}.{match['time']}".upper()
    match = _AUTHORS_PATCH.match(storage.stem(uri))
    return match[1] if match else None


def is_geolocation_only(uri: str) -> bool:
    match = _L1B.match(storage.name(uri)) or _SDR.match(storage.name(uri))
    return match is not None and match["product"].upper() in ("3", "GDNBO")


class ViirsScene(Hdf5Scene):
    def __init__(self, uri: str, dataset: h5py.Dataset) -> None:
        super().__init__(uri, dataset, night_band=True)

    def read(self, window: Window) -> RawPixels:
        pixels = super().read(window)
        return np.ma.array(pixels.data, mask=pixels.mask | (pixels.data <= HIGHEST_FILL))

    def lon_lat(self, points: Array) -> Array | None:
        """The ground position of the pixel under each point, or NaN where that is fill."""
        granule = granule_of(self.uri)
        partners = [
            uri
            for uri in storage.children(storage.parent(self.uri))
            if is_geolocation_only(uri) and granule_of(uri) == granule and storage.suffix(uri) in SUFFIXES
        ]
        for uri in (self.uri, *reversed(partners)):  # the latest creation stamp sorts last
            with open_hdf5(uri) as file:
                for names in POSITIONS:
                    if all(name in file for name in names):
                        return np.column_stack([self._degrees(uri, file[name], points) for name in names])
        return None

    def _degrees(self, uri: str, dataset: h5py.Dataset, points: Array) -> Array:
        if dataset.shape != (self.extent.height, self.extent.width):
            raise InputError(f"{uri} has shape {dataset.shape}, so it is not the geolocation of {self.uri}.")
        columns, rows = np.clip(points.astype(int), 0, (self.extent.width - 1, self.extent.height - 1)).T
        degrees = read_values(dataset, ...)[rows, columns].astype(np.float64).filled(np.nan)
        return np.where(degrees <= HIGHEST_FILL, np.nan, degrees)
