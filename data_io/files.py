"""What is known of a file without reading it, and which files a listing leaves out."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir"})


class File(NamedTuple):
    """A file's location and size, with a stamp that changes whenever its content does."""

    uri: str
    size: int
    stamp: str


def walk(folder: str, above: frozenset[str]) -> Iterator[File]:
    """fsspec's own walk does not enter linked folders,
    which is how data sets often share images.
    """
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in list(os.scandir(folder)):
        if is_litter(entry.name):
            continue
        if entry.is_dir():
            yield from walk(entry.path, above | {real})
        elif entry.is_file():
            yield local_file(entry.path)


def local_file(path: str) -> File:
    status = os.stat(path)
    return File(path, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def remote_file(uri: str, info: dict[str, Any]) -> File:
    return File(uri, info["size"], str(info.get("ETag") or sorted(info.items())))


def is_litter(entry: str) -> bool:
    return entry.startswith((".", "~$")) or entry.lower() in LITTER
