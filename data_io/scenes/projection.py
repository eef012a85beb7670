"""From a map's coordinates to longitude and latitude, by PROJ."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import pyproj

from detectors.structures import Array

WGS_84 = "EPSG:4326"


def to_lon_lat(crs: str, x: Array, y: Array) -> Array:
    """(n, 2) degrees, with NaN for what is not on the Earth:
    space, another planet, metres that are called degrees.
    """
    transformer = _transformer(crs)
    lon, lat = transformer.transform(x, y) if transformer else np.full((2, len(x)), np.nan)
    places = np.column_stack([lon, lat])
    places[~((np.abs(lon) <= 360) & (np.abs(lat) <= 90))] = np.nan
    places[:, 0] -= 360 * np.round(places[:, 0] / 360)  # some grids run from 0 to 360
    return places


def crs_of_grid_mapping(attributes: dict[str, object]) -> str | None:
    """The WKT of the CRS that a CF grid mapping describes, or None if it describes none."""
    try:
        return pyproj.CRS.from_cf(attributes).to_wkt()
    except (pyproj.exceptions.CRSError, KeyError):
        return None


@lru_cache(maxsize=256)
def _transformer(crs: str) -> pyproj.Transformer | None:
    try:
        return pyproj.Transformer.from_crs(crs, WGS_84, always_xy=True)
    except pyproj.exceptions.ProjError:
        return None
