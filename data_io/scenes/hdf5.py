"""An image dataset in an HDF5 or netCDF4 file, with the CF conventions for fill and scaling."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from data_io import storage
from data_io.scenes.base import MAX_BANDS, RawPixels, Scene
from detectors.errors import InputError
from detectors.structures import Window

SUFFIXES = (".h5", ".hdf5", ".he5", ".hdf", ".nc", ".nc4")
MIN_SIDE = 16
COORDINATES = frozenset({"lat", "lon", "latitude", "longitude"})


class Hdf5Scene(Scene):
    """A 2-D dataset, or a 3-D one whose shortest outer axis is the bands."""

    def __init__(self, uri: str, dataset: h5py.Dataset, night_band: bool = False) -> None:
        self._dataset = dataset
        self._bands_last = dataset.ndim == 3 and dataset.shape[2] < dataset.shape[0]
        bands, height, width = _bands_first(dataset.shape)
        super().__init__(uri, bands, height, width, night_band)

    def read(self, window: Window) -> RawPixels:
        area = (slice(window.top, window.bottom), slice(window.left, window.right))
        pixels = read_values(self._dataset, area if self._bands_last else (..., *area))
        return pixels.transpose(2, 0, 1) if self._bands_last else pixels.reshape(-1, window.height, window.width)


def read_values(dataset: h5py.Dataset, where: Any) -> RawPixels:
    """Part of a dataset in physical units. Fill and valid range refer to the stored numbers."""
    try:
        values = dataset[where]
    except OSError as error:
        raise InputError(f"Cannot read {dataset.name} of {dataset.file.filename}: {error}") from None
    values = values.astype(values.dtype.newbyteorder("="), copy=False)

    def attribute(name: str, *default: float) -> Any:
        found = np.ravel(dataset.attrs.get(name, default))
        return found if found.dtype.kind in "fiu" else np.array(default)

    low, high = attribute("valid_range", attribute("valid_min", -np.inf)[0], attribute("valid_max", np.inf)[0])
    invalid = ~np.isfinite(values) | (values < low) | (values > high)
    for fill in (*attribute("_FillValue"), *attribute("missing_value")):
        invalid |= values == (fill.astype(values.dtype) if values.dtype.kind == "f" else fill)
    scale, offset = attribute("scale_factor", 1)[0], attribute("add_offset", 0)[0]
    if (scale, offset) != (1, 0):
        values = (np.where(invalid, 0, values) * np.float64(scale) + offset).astype(np.float32)
    return np.ma.array(values, mask=invalid)


def image_dataset(uri: str, file: h5py.File, variable: str | None) -> h5py.Dataset:
    """The dataset that `variable` names, or else the file's only image."""
    images: dict[str, h5py.Dataset] = {}
    file.visititems(lambda path, item: images.update({path: item}) if _is_image(item) else None)
    if variable is None:
        matching = [path for path in images if storage.name(path).lower() not in COORDINATES]
    else:
        matching = [path for path in images if variable.strip("/") in (path, storage.name(path))]
    if len(matching) == 1:
        return images[matching[0]]
    if not images:
        raise InputError(f"{uri} holds no image: no 2-D or 3-D numeric dataset with sides of {MIN_SIDE} or more.")
    problem = "several images" if matching or variable is None else f"no image named {variable}"
    raise InputError(f"{uri} holds {problem}. Pass data.variable=NAME, one of: {', '.join(images)}.")


def _bands_first(shape: tuple[int, ...]) -> tuple[int, int, int]:
    first, second, third = (1, *shape)[-3:]
    return (third, first, second) if third < first else (first, second, third)


def _is_image(item: object) -> bool:
    if not isinstance(item, h5py.Dataset) or item.ndim not in (2, 3) or item.dtype.kind not in "fiu":
        return False
    bands, *sides = _bands_first(item.shape)
    return 0 < bands <= MAX_BANDS and min(sides) >= MIN_SIDE


@contextmanager
def open_hdf5(uri: str) -> Iterator[h5py.File]:
    with storage.open_binary(uri) as stream:
        try:
            file = h5py.File(uri if storage.is_local(uri) else stream, "r", locking=False, rdcc_nbytes=64 * 2**20)
        except OSError as error:
            raise InputError(f"{uri} is cut off, or is not HDF5 or netCDF4: {error}") from None
        with file:
            yield file
