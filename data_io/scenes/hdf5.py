"""An image variable in an HDF5 or netCDF file."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO

import h5py
import numpy as np

from data_io import storage
from data_io.scenes import coordinates
from data_io.scenes.base import MAX_BANDS, RawPixels, Scene
from data_io.scenes.cf import read_values, text
from detectors.errors import InputError
from detectors.structures import Array, Window

SUFFIXES = (".h5", ".hdf5", ".he5", ".hdf", ".nc", ".nc4")
MIN_SIDE = 16


class Hdf5Scene(Scene):
    """A variable as a scene.

    Two of its axes are the rows and columns, as stored, and a third is the bands.
    """

    shows_ground = False

    def __init__(self, uri: str, dataset: h5py.Dataset, night_band: bool = False) -> None:
        self._dataset, self._axes = dataset, _image_axes(dataset)
        *others, self._rows, self._columns = self._axes
        bands = dataset.shape[others[0]] if others else 1
        if others and coordinates.axis_kinds(dataset)[others[0]] == "time":
            raise InputError(
                f"{uri} holds {bands:,} times of {storage.name(dataset.name)}, and a scene is one time. "
                "Save each in a file of its own, as `cdo splitsel,1` does."
            )
        super().__init__(uri, bands, dataset.shape[self._rows], dataset.shape[self._columns], night_band)
        if not night_band:  # its stretch doesn't depend on the units
            self.units = (text(dataset, "units") or None,) * bands
        if others and len(scales := dataset.dims[others[0]]) and h5py.check_string_dtype(scales[0].dtype):
            self.names = tuple(scales[0].asstr(errors="replace")[:])

    def read(self, window: Window) -> RawPixels:
        where = [slice(None)] * self._dataset.ndim
        where[self._rows], where[self._columns] = slice(window.top, window.bottom), slice(window.left, window.right)
        pixels = read_values(self._dataset, tuple(where))
        order = [*(axis for axis in range(pixels.ndim) if axis not in self._axes), *self._axes]
        return pixels.transpose(order).reshape(-1, window.height, window.width)

    @property
    def eight_bit(self) -> bool:
        return self._dataset.dtype.itemsize == 1 and super().eight_bit

    def lon_lat(self, points: Array, height_km: float = 0) -> Array | None:
        return self._placing(points) if self._placing else None

    @cached_property
    def _placing(self) -> coordinates.Placing | None:
        return coordinates.placing(self._dataset, self._rows, self._columns)


def _image_axes(dataset: h5py.Dataset) -> list[int]:
    """The axes of the bands, if any, the rows and the columns.

    Unnamed bands are on the shorter outer axis.
    """
    axes = [axis for axis, length in enumerate(dataset.shape) if length != 1]
    if len(axes) != 3:
        return axes
    kinds = coordinates.axis_kinds(dataset)
    spatial = [axis for axis in axes if kinds[axis] not in (None, "time")]
    if len(spatial) != 2:
        times = [axis for axis in axes if kinds[axis] == "time"]
        bands = times[0] if times else min(axes[::2], key=dataset.shape.__getitem__)
        spatial = [axis for axis in axes if axis != bands]
    return [*(axis for axis in axes if axis not in spatial), *spatial]


def image_dataset(uri: str, file: h5py.File, variable: str | None) -> h5py.Dataset:
    """The dataset that `variable` names, or else the file's only image."""
    images: dict[str, h5py.Dataset] = {}
    file.visititems(lambda path, item: images.update({path: item}) if _is_image(item) else None)
    if variable is None:
        matching = [path for path, item in images.items() if coordinates.kind_of(item) not in ("lon", "lat")]
    else:
        matching = [path for path in images if variable.strip("/") in (path, storage.name(path))]
    if len(matching) == 1:
        return images[matching[0]]
    if not images:
        raise InputError(
            f"{uri} holds no image: no numeric variable with two sides of {MIN_SIDE} or more, "
            f"and at most one other axis, of up to {MAX_BANDS} bands."
        )
    problem = "several images" if matching or variable is None else f"no image named {variable}"
    raise InputError(f"{uri} holds {problem}. Pass data.variable=NAME, one of: {', '.join(images)}.")


def _is_image(item: object) -> bool:
    if not isinstance(item, h5py.Dataset) or not item.size or item.dtype.kind not in "fiu":
        return False
    axes = _image_axes(item)
    if len(axes) not in (2, 3) or min(item.shape[axis] for axis in axes[-2:]) < MIN_SIDE:
        return False
    return len(axes) == 2 or item.shape[axes[0]] <= MAX_BANDS or coordinates.axis_kinds(item)[axes[0]] == "time"


@contextmanager
def open_hdf5(uri: str) -> Iterator[h5py.File]:
    with storage.open_binary(uri) as stream:
        try:
            source = _as_netcdf4(stream) if stream.read(3) == b"CDF" else uri if storage.is_local(uri) else stream
            file = h5py.File(source, "r", locking=False, rdcc_nbytes=64 * 2**20)
        except (OSError, ValueError, TypeError, IndexError) as error:
            raise InputError(f"{uri} is cut off, or is not HDF5 or netCDF: {error}") from None
        with file:
            yield file


def _as_netcdf4(classic: IO[bytes]) -> IO[bytes]:
    """A classic netCDF file is not HDF5, so it is converted in memory."""
    import xarray

    classic.seek(0)
    with xarray.open_dataset(io.BytesIO(classic.read()), engine="scipy", decode_cf=False) as content:
        unchanged = {
            name: {"_FillValue": None} for name, each in content.variables.items() if "_FillValue" not in each.attrs
        }
        return io.BytesIO(np.asarray(content.to_netcdf(engine="h5netcdf", encoding=unchanged)).tobytes())
