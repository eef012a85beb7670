"""What the axes of an HDF5 or netCDF variable are, and where they put its pixels on the map."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import h5py
import numpy as np

from data_io import storage
from data_io.scenes.cf import read_values, text
from data_io.scenes.geolocation import Geolocation
from detectors.structures import Array

type Placing = Callable[[Array], Array]
"""From (n, 2) pixel positions to longitudes and latitudes."""

_KINDS = {
    "lon": r"(nav_)?lon|longitude|degrees?_?e(ast)?",
    "lat": r"(nav_)?lat|latitude|degrees?_?n(orth)?",
    "x": r"x|projection_x_\w*coordinate|grid_longitude",
    "y": r"y|projection_y_\w*coordinate|grid_latitude",
    "time": r"t|(\w+_)?times?|dates?|days?|months?|years?|steps?|frames?|\w+ since .*",
}


def kind_of(variable: h5py.Dataset) -> str | None:
    """Which of `lon`, `lat`, `x`, `y` and `time` a coordinate variable is."""
    signs = [*(text(variable, key) for key in ("standard_name", "units")), storage.name(variable.name)]
    return next(filter(None, map(_kind_named, [*signs, text(variable, "axis")])), None)


def _kind_named(sign: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, sign, re.I)), None)


def axis_kinds(dataset: h5py.Dataset) -> list[str | None]:
    """netCDF's unlimited dimension counts as time, whatever its name."""
    return [
        kind_of(axis[0]) or ("time" if limit is None else None) if len(axis) else _kind_named(axis.label)
        for axis, limit in zip(dataset.dims, dataset.maxshape, strict=True)
    ]


def placing(dataset: h5py.Dataset, rows: int, columns: int) -> Placing | None:
    """Finds a variable's georeferencing: coordinates along its axes,
    or a longitude and latitude for each pixel.
    """
    shape = dataset.shape[rows], dataset.shape[columns]
    named = [dataset.parent.get(name) for name in text(dataset, "coordinates").split()]
    nearby = [each for each in (*named, *dataset.parent.values()) if isinstance(each, h5py.Dataset)]
    along = {}
    for pixel_axis, axis in enumerate((columns, rows)):
        # Plain HDF5 has no dimensions. Its rows are taken to run along the latitude.
        usual = [
            each
            for each in nearby
            if each.shape == (dataset.shape[axis],) and kind_of(each) == ("lon", "lat")[pixel_axis]
        ]
        for variable in dataset.dims[axis].values() or usual[:1]:
            # netCDF marks a dimension that has no values with this text.
            if variable.ndim == 1 and variable.dtype.kind in "fiu" and not text(variable, "NAME").startswith("This is"):
                along[kind_of(variable)] = pixel_axis, variable
    if {"lon", "lat"} <= along.keys():
        return partial(_on_grid, "EPSG:4326", [_axis(*along[kind], 1) for kind in ("lon", "lat")])
    mapping = dataset.parent.get(text(dataset, "grid_mapping") or ".")
    if {"x", "y"} <= along.keys() and isinstance(mapping, h5py.Dataset):
        from data_io.scenes.projection import crs_of_grid_mapping  # slow to import

        attributes = {key: text(mapping, key) or np.squeeze(value).tolist() for key, value in mapping.attrs.items()}
        units: dict[str, Any] = {
            "km": 1000,
            **dict.fromkeys(("rad", "radian", "radians"), attributes.get("perspective_point_height", 1)),
        }
        if crs := crs_of_grid_mapping(attributes):
            return partial(
                _on_grid, crs, [_axis(*along[kind], units.get(text(along[kind][1], "units"), 1)) for kind in "xy"]
            )
    grids = {kind_of(each): each for each in reversed(nearby) if each.shape == shape and each.dtype.kind in "fiu"}
    if {"lon", "lat"} <= grids.keys():
        return partial(Geolocation([_values(grids[kind]) for kind in ("lon", "lat")]).lon_lat, height_km=0)
    return None


def _values(variable: h5py.Dataset) -> Array:
    return np.asarray(read_values(variable, ...).astype(np.float64).filled(np.nan))


def _axis(pixel_axis: int, variable: h5py.Dataset, unit: float) -> tuple[int, Array]:
    """The coordinates of the pixels' centres, with one more at each end."""
    values = _values(variable) * unit
    values = np.unwrap(values, period=360) if kind_of(variable) == "lon" else values
    return pixel_axis, np.pad(values, 1, "reflect", reflect_type="odd")


def _on_grid(crs: str, axes: Sequence[tuple[int, Array]], points: Array) -> Array:
    from data_io.scenes.projection import to_lon_lat

    return to_lon_lat(crs, *(np.interp(points[:, axis] + 0.5, np.arange(len(values)), values) for axis, values in axes))
