"""GeoTIFF and other rasters, by window, through rasterio."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import rasterio
import rasterio.transform
from rasterio.enums import ColorInterp, MaskFlags

from data_io import storage
from data_io.files import File
from data_io.scenes.base import MAX_BANDS, Alpha, RawPixels, Scene, with_untagged_fill
from data_io.scenes.gdal import BLOCK_CACHE_BYTES, open_dataset, open_stand_in
from data_io.scenes.orientation import file_orientation, upright
from data_io.scenes.picture import COLOURS
from data_io.scenes.strips import RowSpool
from detectors.errors import InputError
from detectors.structures import Array, Window

SPOOLED_BYTES = BLOCK_CACHE_BYTES // 8
"""Rows that take more than this might leave GDAL's cache, which threads share,
before the next window needs them.
"""
GRADED_SHARE, GRADED_LEVELS = 0.1, 8
COLOUR_NAMES = ("red", "green", "blue", "nir", "coastal", "yellow", "rededge", "pan")

type Georeference = tuple[str, Callable[[Array], Any]]
"""A CRS, and the function from (n, 2) pixel positions to their x and y in it."""


class _Opened(NamedTuple):
    """An open raster: rasterio's data set for each page, and the side files."""

    uri: str
    pages: Sequence[Any]
    beside: Sequence[File]
    closing: ExitStack


class RasterScene(Scene):
    """The bands of every page, in the file's order,
    with the palette and each band's scale and offset applied.
    """

    def __init__(self, opened: _Opened, alpha: Alpha | None = None, stored: bool = False) -> None:
        self._opened, self._pages = opened, opened.pages[: 1 if stored else None]
        self._raster = first = self._pages[0]
        if "complex" in first.dtypes[0]:
            raise InputError(f"{opened.uri} holds complex numbers. Save their magnitude instead.")
        if len(self._pages) > 1 and any(page.count > 1 for page in self._pages):
            raise InputError(f"{opened.uri} holds {len(self._pages)} images with several bands. Save each on its own.")
        self._masking = [index for index, use in enumerate(first.colorinterp, 1) if use == ColorInterp.alpha]
        if self._masking and first.driver in ("GTiff", "JP2OpenJPEG"):
            # GDAL tags the last of four 8-bit bands as alpha unless it is told otherwise.
            self.alpha = alpha or ("band" if _is_imagery(first, self._masking[0]) else "mask")
            self._masking *= self.alpha == "mask"
        self._indexes = [index for index in first.indexes if index not in self._masking]
        self._palette = None
        if first.colorinterp[0] == ColorInterp.palette:
            self._palette = np.array([colour[:3] for _, colour in sorted(first.colormap(1).items())], np.uint8).T
        bands = len(self._pages) * len(self._indexes) if self._palette is None else 3
        super().__init__(opened.uri, bands, first.height, first.width)
        self.acquired = " ".join(value for key, value in first.tags().items() if re.search("date|time", key, re.I))

        self._scaling = None
        if self._palette is not None:
            self.names = COLOURS
            return
        self.names, self.units = self._by_band("descriptions"), self._by_band("units")
        if not any(self.names):
            self.names = tuple(use.name if use.name in COLOUR_NAMES else None for use in self._by_band("colorinterp"))
        scaling = np.array([self._by_band("scales"), self._by_band("offsets")])[..., None, None]
        if not stored and ((scaling[0] != 1).any() or scaling[1].any()):
            self._scaling = scaling

    def _by_band(self, attribute: str) -> tuple[Any, ...]:
        return tuple(getattr(page, attribute)[index - 1] for page in self._pages for index in self._indexes)

    def reinterpreted(self, alpha: Alpha | None, stored: bool = False) -> Scene:
        return RasterScene(self._opened, alpha or self.alpha, stored)

    @property
    def eight_bit(self) -> bool:
        return self._palette is not None or (set(self._by_band("dtypes")) == {"uint8"} and self._scaling is None)

    def read(self, window: Window) -> RawPixels:
        raster = self._raster
        row_bytes = raster.width * raster.count * len(self._pages) * np.dtype(raster.dtypes[0]).itemsize
        striped = raster.block_shapes[0][1] >= raster.width > window.width
        spooled = striped and window.height * row_bytes > SPOOLED_BYTES
        pixels = self._spool.read(window) if spooled else self._stored(window)
        values, invalid = pixels.data, with_untagged_fill(pixels.data, np.ma.getmaskarray(pixels))
        if self._palette is not None:
            values = self._palette[:, values[0]]
        if values.dtype == np.uint8:
            # With a nodata of 0 or 255, one band at that value is a shadow or a glint, not a gap.
            invalid = np.broadcast_to(invalid.all(axis=0), values.shape)
        if self._scaling is not None:
            values = (np.where(invalid, 0, values) * self._scaling[0] + self._scaling[1]).astype(np.float32)
        return np.ma.array(values, mask=invalid)

    @cached_property
    def _spool(self) -> RowSpool:
        return RowSpool(self._stored, self._raster.width, self._opened.closing)

    def _stored(self, window: Window) -> RawPixels:
        area = (window.top, window.bottom), (window.left, window.right)
        parts = [self._page_values(page, area) for page in self._pages]
        return parts[0] if len(parts) == 1 else np.ma.concatenate(parts)

    def _page_values(self, page: Any, area: object) -> RawPixels:
        values, flags = page.read(self._indexes, window=area), page.mask_flag_enums[0]
        invalid = np.zeros(values.shape, bool)
        # GDAL takes only one of a mask, nodata and alpha. Each of them counts here.
        if MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags:
            invalid |= page.read_masks(1, window=area) == 0
        for band, mask, index in zip(values, invalid, self._indexes, strict=True):
            if (nodata := page.nodatavals[index - 1]) is not None:
                with np.errstate(over="ignore"):
                    mask |= band == nodata
        for index in self._masking:
            invalid |= page.read(index, window=area) == 0
        return np.ma.array(values, mask=invalid)

    def lon_lat(self, points: Array, height_km: float = 0) -> Array | None:
        if self._georeference is None:
            return None
        from data_io.scenes.projection import to_lon_lat  # slow to import

        crs, to_map = self._georeference
        return to_lon_lat(crs, *to_map(points.astype(np.float64)))

    @cached_property
    def _georeference(self) -> Georeference | None:
        beside = self._opened.beside
        projection = next((file.uri for file in beside if storage.suffix(file.uri) == ".prj"), None)
        crs = self._raster.crs.to_wkt() if self._raster.crs else projection and storage.read_text(projection)
        if (found := _georeference(self._raster, crs)) or storage.is_local(self.uri) or not beside:
            return found
        with open_stand_in(self.uri, beside) as stand_in:
            return _georeference(stand_in, crs or (stand_in.crs and stand_in.crs.to_wkt()))


def _georeference(raster: Any, crs: str | None) -> Georeference | None:
    """A raster's georeferencing, from its transform, control points or sensor model."""
    control_points, their_crs = raster.gcps
    if crs and not raster.transform.is_identity:
        matrix = np.reshape(raster.transform[:6], (2, 3))
        return crs, lambda points: matrix[:, :2] @ points.T + matrix[:, 2:]
    if len(control_points) >= 3 and their_crs:
        return their_crs.to_wkt(), partial(_transformed, control_points, 0)
    if raster.rpcs:
        return "EPSG:4326", partial(_transformed, raster.rpcs, raster.rpcs.height_off)
    return None


def _transformed(model: Any, height: float, points: Array) -> Array:
    try:
        x, y = points.T
        return np.array(rasterio.transform.xy(model, y, x, np.full(len(x), height), offset="ul"))
    except (rasterio.errors.TransformError, rasterio._err.CPLE_BaseError):  # such as control points on one line
        return np.full(points.T.shape, np.nan)


def _is_imagery(raster: Any, index: int) -> bool:
    """A mask has no name of its own, and is clear or opaque nearly everywhere.

    Imagery has many shades.
    """
    if name := raster.descriptions[index - 1]:
        return not re.search("alpha|mask|transparen|valid", name, re.I)
    rows, columns = ([(length * n // 8, length * n // 8 + 16) for n in range(8)] for length in raster.shape)
    values = np.concatenate([raster.read(index, window=window).ravel() for window in product(rows, columns)])
    between = values[~np.isin(values, (0, 255, 65535))]
    return len(between) > GRADED_SHARE * len(values) and len(np.unique(between)) >= GRADED_LEVELS


@contextmanager
def open_raster(uri: str, beside: Sequence[File]) -> Iterator[Scene]:
    """Opens a raster that has the side files `beside`."""
    with storage.open_binary(uri) as stream:
        orientation = file_orientation(stream, storage.suffix(uri) in (".tif", ".tiff"))
    with ExitStack() as closing:
        pages = [closing.enter_context(open_dataset(uri, beside))]
        for name in pages[0].subdatasets[1 : MAX_BANDS + 1]:
            page = closing.enter_context(rasterio.open(name, driver=pages[0].driver))
            pages += [page] * (page.shape == pages[0].shape)  # smaller ones are previews
        yield upright(RasterScene(_Opened(uri, pages, beside, closing)), orientation)
