"""Local files that appear under their names only when they are whole."""

from __future__ import annotations

import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PARTIAL = f".{'?' * 32}.partial"
CLEARING_SECONDS = 1.0

_cleared_at: dict[Path, float] = {}


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Opens a temporary file that takes the place of `path` when the block ends.

    With `durable`, the content is on the disk before it gets the name.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Listing the folder before each of many writes would take quadratic time.
    if time.monotonic() > _cleared_at.get(path.parent, -CLEARING_SECONDS) + CLEARING_SECONDS:
        clear_partial_files(path.parent)
        _cleared_at[path.parent] = time.monotonic()
    partial, stream = _locked_file(path.parent)
    try:
        with stream:
            yield stream
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _locked_file(folder: Path) -> tuple[Path, IO[bytes]]:
    while True:
        stream = (partial := folder / f".{uuid.uuid4().hex}.partial").open("wb")
        with suppress(OSError):  # where there are no locks, nothing is cleared either
            fcntl.flock(stream, fcntl.LOCK_EX)
        if partial.exists():  # another process may have cleared it just before the lock
            return partial, stream
        stream.close()


def clear_partial_files(folder: Path, recursive: bool = False) -> None:
    """Removes what killed writers left. A living writer holds a lock on its file."""
    for partial in (folder.rglob if recursive else folder.glob)(PARTIAL):
        with suppress(OSError), partial.open("r+b") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()
