"""A node's cache of shards, unpacked and stretched so that a chip is a slice of a mapped file."""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from data_io import storage
from data_io.digests import code_digest, digest
from data_io.preprocessing import Preprocessing
from data_io.shards import StoredFile, read_chips
from detectors.errors import InputError
from detectors.structures import Array

DEFAULT_GIGABYTES = 20.0
_ENTRY = struct.Struct("<3q")
"""A file is a table of (offset, height, width), one for each chip, and then their pixels."""


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "satdet"
    return Path(storage.locate(os.environ.get("SATDET_CACHE") or default))


class ShardCache:
    """Shared by every thread and process of a node. When it is full, the least recently used shards go."""

    def __init__(self, root: str, preprocessing: Preprocessing) -> None:
        self._root, self._preprocessing = root, preprocessing
        self._folder = cache_folder() / "shards"
        setting = os.environ.get("SATDET_CACHE_GB") or DEFAULT_GIGABYTES
        try:
            self.limit = int(float(setting) * 1e9)
        except (ValueError, OverflowError):
            raise InputError(f"SATDET_CACHE_GB must be a number of gigabytes, not {setting!r}.") from None
        self._variant = digest(code_digest(__name__), preprocessing.model_dump(include={"bands", "stretch"}))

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
        with suppress(FileNotFoundError, NotADirectoryError):
            return _open_as_used(path)
        # Locks are shared between shards, so that there is a bounded number of them and none need be removed.
        with self._writing(), FileLock(self._folder / f"{shard.sha256[:2]}.lock"):
            with suppress(FileNotFoundError):
                return _open_as_used(path)
            with shard.open(self._root) as file:
                chips = [self._preprocessing.stretched(chip, shard.path) for chip in read_chips(file)]
            offsets = np.cumsum([len(chips) * _ENTRY.size, *(chip.nbytes for chip in chips)]).tolist()
            with FileLock(self._folder / "space.lock"):
                self._make_room(offsets[-1])
                with storage.replacing(path) as stream:
                    stream.writelines(
                        _ENTRY.pack(offset, *chip.shape[1:]) for offset, chip in zip(offsets, chips, strict=False)
                    )
                    stream.writelines(np.ascontiguousarray(chip).data for chip in chips)
                return _open_as_used(path)

    def _make_room(self, needed: int) -> None:
        for leftover in self._folder.glob(".*.partial"):  # of a killed process: writers hold the lock that we hold
            leftover.unlink()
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
