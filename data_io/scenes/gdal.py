"""Opens a raster with GDAL, which sees the same side files on disk and in object storage."""

from __future__ import annotations

import io
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import rasterio
import rasterio.abc
from PIL import Image

from data_io import storage
from data_io.files import File
from detectors.errors import InputError

BLOCK_CACHE_BYTES = 256 * 2**20
# A file is never read as a format that can point at other files or at addresses.
DRIVERS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP", ".webp": "WEBP", ".jp2": "JP2OpenJPEG"}
FOLDER = "scene"

warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)


class _RemoteFolder(rasterio.abc.FileContainer):  # type: ignore[misc]
    """Holds one image and its side files,
    so GDAL's search for dozens of others makes no request.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self._files = {f"{FOLDER}/{storage.name(file.uri)}": file for file in files}

    def open(self, path: str, mode: str = "r", **_: Any) -> IO[bytes]:
        # rasterio tells open files apart by equality, and fsspec calls two of one object equal.
        return io.BufferedReader(storage.open_binary(self._file(path).uri))  # type: ignore[type-var]

    def size(self, path: str) -> int:
        return self._file(path).size

    def isfile(self, path: str) -> bool:
        return path in self._files

    def isdir(self, path: str) -> bool:
        return path == FOLDER

    def ls(self, path: str) -> list[str]:
        return list(map(storage.name, self._files))

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)

    def _file(self, path: str) -> File:
        if path not in self._files:
            raise FileNotFoundError(path)
        return self._files[path]


@contextmanager
def open_dataset(uri: str, beside: Sequence[File]) -> Iterator[Any]:
    """GDAL's failures become an InputError for as long as it is open."""
    source: dict[str, Any] = {"fp": uri}
    if not storage.is_local(uri):
        source = {"fp": f"{FOLDER}/{storage.name(uri)}", "opener": _RemoteFolder([storage.describe(uri), *beside])}
    try:
        with (
            rasterio.Env(GDAL_CACHEMAX=BLOCK_CACHE_BYTES),
            rasterio.open(**source, driver=DRIVERS.get(storage.suffix(uri), "GTiff")) as dataset,
        ):
            yield dataset
    except rasterio.errors.RasterioIOError as error:
        raise InputError(f"Cannot read {uri}: {error.__cause__ or error} Replace or remove it.") from None


@contextmanager
def open_stand_in(uri: str, beside: Sequence[File]) -> Iterator[Any]:
    """A local image of one pixel with this image's name and side files,
    for the georeferencing that they give.

    Through rasterio's opener GDAL cannot read a text file line by line, as that opener reports its
    end wrongly.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = storage.join(folder, storage.name(uri))
        Image.new("L", (1, 1)).save(path, "TIFF")
        for file in (file for file in beside if storage.suffix(file.uri) != ".msk"):
            Path(folder, storage.name(file.uri)).write_bytes(storage.read_whole(file.uri))
        with rasterio.open(path, driver="GTiff") as dataset:
            yield dataset
