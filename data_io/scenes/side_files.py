"""The files beside an image that give its place, its mask or its bands' meaning."""

from __future__ import annotations

from collections.abc import Sequence

from data_io import storage
from data_io.files import File
from data_io.scenes import hdf5

AFTER_NAME = (".aux.xml", ".msk")
AFTER_STEM = (".wld", ".prj", ".tab", ".rpb", "_rpc.txt")


def side_files(uris: Sequence[str]) -> list[list[File]]:
    """The side files that exist for each image."""
    candidates = list(map(_candidates, uris))
    found = storage.existing(uri for own in candidates for uri in own)
    return [[found[uri] for uri in own if uri in found] for own in candidates]


def _candidates(uri: str) -> list[str]:
    suffix = storage.suffix(uri)
    if suffix in hdf5.SUFFIXES:
        return []
    world_files = f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w"  # .tfw and .tifw
    return [
        start + spelling
        for start, endings in ((uri, AFTER_NAME), (uri[: -len(suffix)], (*world_files, *AFTER_STEM)))
        for ending in endings
        for spelling in (ending, ending.upper())
    ]
