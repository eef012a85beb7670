"""Finds the imagery that a label file means."""

from __future__ import annotations

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from data_io import storage
from data_io.labels.source import LabelledImage, Objects, Source, split_named_in
from data_io.scenes import hdf5
from data_io.scenes.opening import is_imagery
from data_io.storage import File
from detectors.errors import InputError

PATCH_LIST = "patches.json"
"""Written beside exported patches: where their granules are."""

_PATCH = re.compile(r"(?P<granule>.+)_row(?P<top>\d+)_col(?P<left>\d+)")


def patch_stem(granule: str, left: int, top: int) -> str:
    return f"{storage.stem(granule)}_row{top:04}_col{left:04}"


def folded(text: str) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", text).casefold()


class ImageFinder:
    """Adds labelled images to a source, matching by stem. A PNG stands for the HDF5 file of the same stem."""

    def __init__(self, source: Source, files: Sequence[File]) -> None:
        self._source = source
        self._by_stem: defaultdict[str, list[File]] = defaultdict(list)
        self._granules: dict[str, str] = {}
        self._labelled: dict[tuple[str, tuple[int, int] | None], str] = {}
        self._accounted_for: set[File] = set()
        for file in files:
            if is_imagery(file.uri):
                self._by_stem[folded(storage.stem(file.uri))].append(file)
            elif storage.name(file.uri) == PATCH_LIST:
                self._granules |= read_patch_list(file.uri)

    def knows(self, label: str) -> bool:
        """Whether there is an image for a label file of this name."""
        return self._find(label, storage.name(label)) is not None

    def add(self, label: str, names: Sequence[str], objects: Objects) -> None:
        """Gives `objects` to the image that the first fitting one of `names` means. `label` is their file."""
        for name in names:
            path = name.replace("\\", "/")
            if found := self._find(label, path):
                file, patch = found
                if (earlier := self._labelled.get((file.uri, patch))) is not None:
                    raise InputError(f"{file.uri} is labelled twice, by {earlier} and {label}. Remove one.")
                self._labelled[file.uri, patch] = label
                told_by = self._source.relative(label if storage.suffix(label) == ".json" else storage.parent(label))
                folder = storage.parent(self._source.relative(file.uri)) if patch is None else ""
                split = split_named_in(told_by if told_by != self._source.root else "") or split_named_in(folder)
                self._source.images.append(LabelledImage(file, objects, split, patch))
                return
        self._source.dropped.add("labels whose image is missing", f"{label} ({names[0]})")

    def count_unlabelled(self) -> None:
        """Nobody has looked at these, so they cannot serve as background."""
        for files in self._by_stem.values():
            for file in files:
                if file not in self._accounted_for:
                    self._source.dropped.add("images with no label file", file.uri)

    def _find(self, label: str, path: str) -> tuple[File, tuple[int, int] | None] | None:
        stem = storage.stem(path)
        candidates = self._by_stem.get(folded(stem), [])
        if (patch := _PATCH.fullmatch(stem)) and (granule := self._granule(patch["granule"])):
            self._accounted_for.update([granule, *candidates])
            return granule, (int(patch["left"]), int(patch["top"]))
        if not candidates:
            return None
        near = set(folded(f"{storage.parent(label)}/{storage.parent(path)}").split("/"))
        split = split_named_in(self._source.relative(label))

        def fit(file: File) -> tuple[bool | int, ...]:
            folders = set(folded(storage.parent(file.uri)).split("/"))
            return (
                storage.suffix(file.uri) in hdf5.SUFFIXES,
                len(near & folders),
                split == split_named_in(storage.parent(self._source.relative(file.uri))),
                -len(folders - near),
                storage.suffix(file.uri) == storage.suffix(path),
                storage.suffix(file.uri).startswith(".tif"),
            )

        best, *others = sorted(candidates, key=fit, reverse=True)
        if others and fit(others[0]) == fit(best):
            raise InputError(f"{label} could mean {best.uri} or {others[0].uri}. Remove or rename one.")
        self._accounted_for.update(file for file in candidates if file == best or (not fit(file)[0] and fit(best)[0]))
        return best, None

    def _granule(self, stem: str) -> File | None:
        nearby = [file for file in self._by_stem.get(folded(stem), []) if storage.suffix(file.uri) in hdf5.SUFFIXES]
        if nearby or stem not in self._granules:
            return next(iter(nearby), None)
        uri = self._granules[stem]
        if not storage.exists(uri):
            raise InputError(f"The patches were cut from {uri}, which is gone. Put it in {self._source.root}.")
        return storage.describe(uri)


def read_patch_list(uri: str) -> dict[str, str]:
    try:
        return {storage.stem(granule): granule for granule in json.loads(storage.read_text(uri))["granules"]}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{uri} is damaged. Remove it, and run `satdet patches` again.") from None
