"""A node's cache of shards, unpacked and stretched so that a chip is a slice of a mapped file."""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from data_io.atomic import replacing
from data_io.digests import DATA_CODE, code_digest, digest
from data_io.preprocessing import Preprocessing
from data_io.settings import cache_folder
from data_io.shards import StoredFile, read_chips
from detectors.errors import InputError
from detectors.structures import Array

DEFAULT_GIGABYTES = 20.0
_ENTRY = struct.Struct("<3q")
"""A file is a table of (offset, height, width), one for each chip,
then their pixels, then a CRC-32 of all that.
"""
_CHECKSUM = struct.Struct("<I")


class ShardCache:
    """Shared by every thread and process of a node.

    When it is full, the least recently used shards go.
    """

    def __init__(self, root: str, preprocessing: Preprocessing) -> None:
        self._root, self._preprocessing = root, preprocessing
        self._folder = cache_folder() / "shards"
        setting = os.environ.get("SATDET_CACHE_GB") or DEFAULT_GIGABYTES
        try:
            self.limit = int(float(setting) * 1e9)
        except (ValueError, OverflowError):
            raise InputError(f"SATDET_CACHE_GB must be a number of gigabytes, not {setting!r}.") from None
        self._checked: set[tuple[Path, int]] = set()
        self._variant = digest(code_digest(*DATA_CODE), preprocessing.model_dump(include={"bands", "stretch"}))

    def chip(self, shard: StoredFile, place: int) -> Array:
        """(bands, height, width), read-only. Only the pages that are touched get read."""
        with self._open(shard) as stream:
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        offset, height, width = _ENTRY.unpack_from(mapped, place * _ENTRY.size)
        return np.ndarray((self._preprocessing.bands, height, width), self._preprocessing.stretch.dtype, mapped, offset)

    def fetch(self, shard: StoredFile) -> None:
        self._open(shard).close()

    def _open(self, shard: StoredFile) -> IO[bytes]:
        path = self._folder / f"{shard.sha256[:32]}-{self._variant}.chips"
        if stream := self._open_if_whole(path):
            return stream
        # Locks are shared between shards, so that there is a bounded number of them and none need
        # be removed.
        with self._writing(), FileLock(self._folder / f"{shard.sha256[:2]}.lock"):
            if stream := self._open_if_whole(path):
                return stream
            with shard.open(self._root) as file:
                chips = [self._preprocessing.stretched(chip, shard.path) for chip in read_chips(file)]
            offsets = np.cumsum([len(chips) * _ENTRY.size, *(chip.nbytes for chip in chips)]).tolist()
            table = b"".join(_ENTRY.pack(offset, *chip.shape[1:]) for offset, chip in zip(offsets, chips, strict=False))
            with FileLock(self._folder / "space.lock"):
                self._make_room(offsets[-1] + _CHECKSUM.size)
                with replacing(path, durable=False) as stream:
                    checksum = 0
                    for piece in (memoryview(table), *(np.ascontiguousarray(chip).data for chip in chips)):
                        stream.write(piece)
                        checksum = zlib.crc32(piece, checksum)
                    stream.write(_CHECKSUM.pack(checksum))
                self._checked.add((path, path.stat().st_ino))
                return _open_as_used(path)

    def _open_if_whole(self, path: Path) -> IO[bytes] | None:
        """An entry is checked when it is first used,
        as a power cut may have left it empty or zeroed.
        """
        try:
            stream = _open_as_used(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if (entry := (path, os.fstat(stream.fileno()).st_ino)) not in self._checked:
            data = memoryview(stream.read())
            content, checksum = data[: -_CHECKSUM.size], data[-_CHECKSUM.size :]
            if not content or checksum != _CHECKSUM.pack(zlib.crc32(content)):
                stream.close()
                return None
            self._checked.add(entry)
        return stream

    def _make_room(self, needed: int) -> None:
        entries = sorted((path.stat().st_mtime_ns, path.stat().st_size, path) for path in self._folder.glob("*.chips"))
        excess = needed + sum(size for _, size, _ in entries) - self.limit
        for _, size, path in entries:
            if excess <= 0:
                break
            path.unlink()
            excess -= size

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write the cache in {self._folder}: {error.strerror}. "
                "Set SATDET_CACHE to another folder, or lower SATDET_CACHE_GB."
            ) from None


def _open_as_used(path: Path) -> IO[bytes]:
    os.utime(path)
    return path.open("rb", buffering=0)
