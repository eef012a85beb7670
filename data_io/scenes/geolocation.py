"""A VIIRS granule's geolocation: where each pixel is,
and where the satellite, the Sun and the Moon stood.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import h5py
import numpy as np

from data_io import geo
from data_io.scenes.cf import read_values
from detectors.errors import InputError
from detectors.structures import Array, Window

HIGHEST_FILL = -999.0
NIGHT_ZENITH = 108.0
"""The Sun is 18 degrees down: astronomical night."""


class Names(NamedTuple):
    longitude: str
    latitude: str
    satellite_zenith: str
    satellite_azimuth: str
    solar_zenith: str
    lunar_zenith: str


def _names(group: str, names: str) -> Names:
    return Names(*(f"{group}/{name}" for name in names.split()))


_SDR_ANGLES = "SatelliteZenithAngle SatelliteAzimuthAngle SolarZenithAngle LunarZenithAngle"
LAYOUTS = (
    _names("geolocation_data", "longitude latitude sensor_zenith sensor_azimuth solar_zenith lunar_zenith"),
    _names("All_Data/VIIRS-DNB-GEO_All", f"Longitude_TC Latitude_TC {_SDR_ANGLES}"),
    _names("All_Data/VIIRS-DNB-GEO_All", f"Longitude Latitude {_SDR_ANGLES}"),
)


def layout_of(file: h5py.File) -> Names | None:
    return next((names for names in LAYOUTS if names.longitude in file and names.latitude in file), None)


def _degrees(file: h5py.File, name: str, where: Any = ...) -> Array:
    values = np.ma.filled(read_values(file[name], where).astype(np.float32), np.nan)
    return np.where(values <= HIGHEST_FILL, np.nan, values)


def dark_share(uri: str, file: h5py.File, names: Names) -> float:
    """The share of the granule that lies in astronomical night with the Moon below the horizon."""
    if names.solar_zenith not in file or names.lunar_zenith not in file:
        raise InputError(f"{uri} lacks {names.solar_zenith} or {names.lunar_zenith}, so its darkness is not known.")
    sun, moon = (_degrees(file, name, np.s_[::16, ::16]) for name in (names.solar_zenith, names.lunar_zenith))
    return int(((sun > NIGHT_ZENITH) & (moon > 90)).sum()) / max(int(np.isfinite(sun + moon).sum()), 1)


@dataclass(frozen=True)
class Geolocation:
    """A granule's geolocation arrays.

    `grids` are longitude and latitude, and then the satellite's zenith and azimuth if the file has
    them.
    """

    grids: list[Array]

    @staticmethod
    def read(uri: str, file: h5py.File, names: Names, extent: Window) -> Geolocation:
        wanted = names[:4] if all(name in file for name in names[:4]) else names[:2]
        for name in wanted:
            if file[name].shape != (extent.height, extent.width):
                raise InputError(f"{uri} has shape {file[name].shape}, and its granule {extent.height, extent.width}.")
        return Geolocation([_degrees(file, name) for name in wanted])

    @property
    def has_angles(self) -> bool:
        return len(self.grids) == 4

    def lon_lat(self, points: Array, height_km: float) -> Array:
        """Interpolated between pixel centres, and across lost scans.

        NaN where there is other fill.
        """
        known = np.isfinite(self.grids[0])
        lines = [np.flatnonzero(known.any(axis=axis)) for axis in (0, 1)]
        if min(map(len, lines)) < 2:
            return np.full((len(points), 2), np.nan)
        across, down = (_neighbours(valid, points[:, axis] - 0.5) for axis, valid in enumerate(lines))
        total = np.zeros((len(points), 3))
        for columns, column_share in across:
            for rows, row_share in down:
                values = [grid[rows, columns].astype(np.float64) for grid in self.grids]
                places = np.column_stack(values[:2])
                if height_km:
                    places = geo.towards_satellite(places, values[2], values[3], height_km)
                total += geo.axes(places)[2] * (column_share * row_share)[:, None]  # vectors have no antimeridian
        return geo.places_under(total)


def _neighbours(valid: Array, positions: Array) -> list[tuple[Array, Array]]:
    """The valid lines on both sides of each position, or the last two, with their weights."""
    after = np.clip(np.searchsorted(valid, positions), 1, len(valid) - 1)
    low, high = valid[after - 1], valid[after]
    share = (positions - low) / (high - low)
    return [(low, 1 - share), (high, share)]
