"""Tells satdet's own files from the user's,
so that it replaces only the first and reads only the second.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from data_io import storage
from data_io.digests import digest
from data_io.files import File
from data_io.settings import cache_folder
from detectors.errors import InputError

SOFTWARE = "satdet"
"""The `Software` text of the pictures that satdet draws."""
HEAD_BYTES = 4096

_IN_HOME = re.compile(
    r"/(?:(?:datasets|runs|evaluations)/[0-9a-f]{16}(?:-\d+)?|sweeps/[\w-]+-[0-9a-f]{10}|mlflow-artifacts|demo-scenes|demo-granules)/"
)
_IN_DATA_SET = re.compile(r"(.*)/(?:(?:shards|indexes)/[0-9a-f]{32}\.h5|parts/(?:\w+-)?[0-9a-f]{32}\.json)")


def without_own_files(files: Sequence[File], folder: str) -> list[File]:
    """The files under a folder, less those of the homes and prepared data sets that lie in it."""
    roots = {match[1] for file in files if (match := _IN_DATA_SET.fullmatch(file.uri))}
    own = tuple(
        f"{root}/{name}"
        for root in roots
        for name in ("shards/", "indexes/", "parts/", "contact_sheet.png", "manifest")
    )
    return [file for file in files if not file.uri.startswith(own) and not _IN_HOME.search(file.uri, len(folder))]


def is_own_picture(head: bytes) -> bool:
    return b"tEXtSoftware\0" + SOFTWARE.encode() in head


def require_replaceable(uri: str, is_own: Callable[[bytes], object], first: int | None = HEAD_BYTES) -> None:
    """Refuses, before any work, a place that cannot be written or that holds a file of the user's.

    `is_own` judges a file by its `first` bytes. One that was edited after `write_output` is the
    user's too.
    """
    storage.require_writable(uri)
    if not storage.exists(uri) or not storage.describe(uri).size:
        return
    remedy = "Choose another --out, or delete that file."
    if not is_own(storage.read_bytes(uri, first)):
        raise InputError(f"{uri} exists, and satdet did not write it. {remedy}")
    if storage.is_local(uri) and _receipt(uri).exists():
        with open(uri, "rb") as stream:
            found = hashlib.file_digest(stream, "sha256").digest()
        if found != _receipt(uri).read_bytes():
            raise InputError(f"{uri} has been changed since satdet wrote it. {remedy}")


def write_output(uri: str, pieces: Iterable[bytes]) -> None:
    """Writes a file that the user may go on to edit,
    and keeps its checksum in this machine's cache.
    """
    checksum = hashlib.sha256()
    with storage.writing(uri) as stream:
        for piece in pieces:
            checksum.update(piece)
            stream.write(piece)
        with suppress(OSError):
            _receipt(uri).unlink()
    with suppress(InputError):  # predicting needs no cache
        storage.write_bytes(str(_receipt(uri)), checksum.digest())


def _receipt(uri: str) -> Path:
    return cache_folder() / "outputs" / digest(uri)
