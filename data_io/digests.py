"""Hashes that name stored things by their inputs, which include the code that made them."""

from __future__ import annotations

import hashlib
import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from data_io.atomic import replacing
from data_io.settings import cache_folder
from detectors.source_text import normalised
from detectors.structures import Array

ROOT = Path(__file__).parents[1]
DATA_CODE = ("data_io", "detectors/boxes.py", "detectors/structures.py")
"""The code that shapes a prepared data set."""


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def array_digest(array: Array) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


@cache
def code_digest(*paths: str) -> str:
    """A hash of these files and packages of satdet. Comments, docstrings and layout don't count."""
    files = sorted(file for path in paths for file in ([ROOT / path] if "." in path else (ROOT / path).rglob("*.py")))
    sources = {str(file.relative_to(ROOT)): file.read_text("utf-8") for file in files}
    kept = cache_folder() / "code" / digest(sources)  # parsing it all takes half a second
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{16}", found := kept.read_text()):
            return found
    found = digest({name: normalised(text) for name, text in sources.items()})
    with suppress(OSError), replacing(kept) as stream:
        stream.write(found.encode())
    return found
