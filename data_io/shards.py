"""A shard: an HDF5 file of chips, as `pixels/N` (bands, height, width) and,
where needed, `invalid/N`.
"""

from __future__ import annotations

import hashlib
import io
import zlib
from collections.abc import Iterable, Iterator

import h5py
import numpy as np
from pydantic import BaseModel

from data_io import storage
from data_io.scenes.base import RawPixels
from detectors.errors import DamagedError
from detectors.structures import Array

SHARD_BYTES = 32 * 2**20
"""A shard is closed when its chips reach this size before compression."""
FETCH_ATTEMPTS = 3


class StoredFile(BaseModel):
    """A file of a data set. It is named by its checksum, so it never changes under a reader."""

    path: str
    sha256: str
    size: int

    @staticmethod
    def write(root: str, folder: str, data: bytes) -> StoredFile:
        checksum = hashlib.sha256(data).hexdigest()
        stored = StoredFile(path=f"{folder}/{checksum[:32]}.h5", sha256=checksum, size=len(data))
        storage.write_bytes(storage.join(root, stored.path), data)
        return stored

    def matches(self, data: bytes) -> bool:
        return hashlib.sha256(data).hexdigest() == self.sha256

    def open(self, root: str) -> h5py.File:
        uri = storage.join(root, self.path)
        for _ in range(FETCH_ATTEMPTS):
            data = storage.read_bytes(uri)
            if self.matches(data):
                return h5py.File(io.BytesIO(data), "r")
        raise DamagedError(f"{uri} does not match its checksum. Delete it, and prepare the data set again.")


class ShardWriter:
    """Collects chips into shards under `root`."""

    def __init__(self, root: str) -> None:
        self.shards: list[StoredFile] = []
        self._root, self._size = root, 0
        self._chips: list[dict[str, tuple[tuple[int, ...], np.dtype[np.generic], bytes]]] = []

    def add(self, pixels: RawPixels) -> tuple[int, int]:
        """Returns the number of the chip's shard, and its place there."""
        arrays = {"pixels": pixels.data} | ({"invalid": np.ma.getmaskarray(pixels)} if np.ma.is_masked(pixels) else {})
        self._chips.append({group: (array.shape, array.dtype, _compress(array)) for group, array in arrays.items()})
        self._size += pixels.data.nbytes
        address = len(self.shards), len(self._chips) - 1
        if self._size >= SHARD_BYTES:
            self.flush()
        return address

    def flush(self) -> None:
        if not self._chips:
            return
        buffer = io.BytesIO()
        with h5py.File(buffer, "w") as file:
            for number, chip in enumerate(self._chips):
                for group, (shape, dtype, compressed) in chip.items():
                    dataset = file.create_dataset(
                        f"{group}/{number}", shape, dtype, chunks=shape, shuffle=True, compression="gzip"
                    )
                    dataset.id.write_direct_chunk((0, 0, 0), compressed)
        self.shards.append(StoredFile.write(self._root, "shards", buffer.getvalue()))
        self._chips, self._size = [], 0


def _compress(array: Array) -> bytes:
    """HDF5's shuffle and deflate filters,
    run here because h5py would hold its global lock through them.

    On imagery, searching for long matches takes most of deflate's time and gains little.
    """
    planes = np.ascontiguousarray(array).view(np.uint8).reshape(-1, array.itemsize).T
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return compressor.compress(planes.tobytes()) + compressor.flush()


def read_chips(shard: h5py.File, places: Iterable[int] | None = None) -> Iterator[RawPixels]:
    for number in range(len(shard["pixels"])) if places is None else places:
        invalid = shard.get(f"invalid/{number}")
        yield np.ma.array(shard[f"pixels/{number}"][:], mask=np.ma.nomask if invalid is None else invalid[:])
