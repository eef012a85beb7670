"""GeoTIFF and other rasters, by window, through rasterio."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import IO, Any

import numpy as np
import rasterio
import rasterio.warp
from rasterio.enums import ColorInterp

from data_io import storage
from data_io.scenes.base import RawPixels, Scene
from detectors.errors import InputError
from detectors.structures import Array, Window

BLOCK_CACHE_BYTES = 256 * 2**20

warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)


class RasterScene(Scene):
    """Every band but alpha, in the file's order. A palette is applied."""

    def __init__(self, uri: str, raster: Any) -> None:
        self._raster = raster
        self._indexes = [i for i, use in enumerate(raster.colorinterp, 1) if use != ColorInterp.alpha]
        if self._indexes == [1, 2, 3] and raster.count == 4 and raster.dtypes[3] == "uint8" and _is_graded(raster, 4):
            self._indexes.append(4)  # GDAL calls the last of four 8-bit bands alpha unless it is told otherwise
        self._palette = None
        if raster.colorinterp[0] == ColorInterp.palette:
            self._palette = np.array([colour[:3] for _, colour in sorted(raster.colormap(1).items())], np.uint8).T
        if "complex" in raster.dtypes[0]:
            raise InputError(f"{uri} holds complex numbers. Save their magnitude instead.")
        super().__init__(uri, len(self._indexes) if self._palette is None else 3, raster.height, raster.width)

    def read(self, window: Window) -> RawPixels:
        rows, columns = (window.top, window.bottom), (window.left, window.right)
        pixels = self._raster.read(self._indexes, window=(rows, columns), masked=True)
        values, invalid = pixels.data, np.ma.getmaskarray(pixels)
        if self._palette is not None:
            values = self._palette[:, values[0]]
        if values.dtype == np.uint8:
            # With a nodata of 0 or 255, one band at that value is a shadow or a glint, not a gap.
            invalid = np.broadcast_to(invalid.all(axis=0), values.shape)
        elif values.dtype.kind == "f":
            invalid = invalid | ~np.isfinite(values)
        return np.ma.array(values, mask=invalid)

    @property
    def on_map(self) -> bool:
        crs = self._raster.crs
        return bool(crs and (crs.is_geographic or crs.is_projected))

    def lon_lat(self, points: Array, height_km: float = 0) -> Array | None:
        if not self.on_map:
            return None
        a, b, c, d, e, f = self._raster.transform[:6]
        x, y = points.astype(np.float64).T
        lon, lat = rasterio.warp.transform(self._raster.crs, "EPSG:4326", a * x + b * y + c, d * x + e * y + f)
        return np.column_stack([lon - 360 * np.round(np.divide(lon, 360)), lat])  # some grids run from 0 to 360


def _is_graded(raster: Any, index: int) -> bool:
    """A mask is flat, or 0 and 255 nearly everywhere, and imagery is neither. A few patches tell them apart."""
    rows, columns = ([(length * n // 9, length * n // 9 + 16) for n in (1, 3, 5, 7)] for length in raster.shape)
    values = np.concatenate([raster.read(index, window=window).ravel() for window in product(rows, columns)])
    between = values[(values > 0) & (values < 255)]
    return bool(len(between) > (values == 255).sum() and np.ptp(between))


@contextmanager
def open_raster(uri: str) -> Iterator[Scene]:
    def open_remote(path: str, mode: str = "rb") -> IO[bytes]:
        if path != storage.name(uri):  # GDAL looks for a dozen kinds of side file
            raise FileNotFoundError(path)
        return storage.open_binary(uri)

    storage.read_bytes(uri, first=1)  # gives a missing file or a refused key its own message
    source = {"fp": uri} if storage.is_local(uri) else {"fp": storage.name(uri), "opener": open_remote}
    # A file is never read as a format that can point at other files or at addresses.
    driver = {".png": "PNG", ".jp2": "JP2OpenJPEG"}.get(storage.suffix(uri), "GTiff")
    try:
        with rasterio.Env(GDAL_CACHEMAX=BLOCK_CACHE_BYTES), rasterio.open(**source, driver=driver) as raster:
            yield RasterScene(uri, raster)
    except rasterio.errors.RasterioIOError as error:
        raise InputError(f"Cannot read {uri}: {error.__cause__ or error} Replace or remove it.") from None
