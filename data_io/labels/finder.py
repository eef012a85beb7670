"""Finds the imagery that a label file means, by the path that it names and never by a guess."""

from __future__ import annotations

import json
import operator
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from data_io import storage
from data_io.files import File
from data_io.labels.folders import parse_name, role, subject
from data_io.labels.source import LabelledImage, Objects, Source, folded
from data_io.scenes import hdf5
from data_io.scenes.opening import is_imagery, open_scene
from detectors.errors import InputError
from detectors.structures import Window

PATCH_LIST = "patches.json"
"""Written beside exported patches: where their granules are."""
MASK_COLOURS, MASK_SIDE = 16, 1024

_PATCH = re.compile(r"(?P<granule>.+)_row(?P<top>\d+)_col(?P<left>\d+)")

type Subject = tuple[str, ...]


def patch_stem(granule: str, left: int, top: int) -> str:
    return f"{storage.stem(granule)}_row{top:04}_col{left:04}"


class _Wanted(NamedTuple):
    """An image as a label names it.

    `subjects` are what its folder may be about, the likeliest first.
    """

    label: str
    path: str
    stem: str
    subjects: list[Subject]

    @property
    def is_relative_path(self) -> bool:
        return bool(subject(storage.parent(self.path))) and not re.match(r"/|\w+:/", self.path)


class ImageFinder:
    """Matches labels to images of the same stem, in a folder about the same subject,
    such as a site or a split.

    Only a label whose own folder leads to no image looks further. A PNG stands for the HDF5 file of
    its stem.
    """

    def __init__(self, source: Source, files: Sequence[File]) -> None:
        self._source, self._granules = source, dict[str, str]()
        self._waiting: list[tuple[list[_Wanted], Objects]] = []
        self._labelled: dict[tuple[str, tuple[int, int] | None], str] = {}
        self._accounted_for: set[File] = set()
        self._with_labels: set[Subject] = set()
        for file in files:
            if storage.name(file.uri) == PATCH_LIST:
                self._granules |= read_patch_list(file.uri)
        self._folders = {file: storage.parent(source.relative(file.uri)) for file in files if is_imagery(file.uri)}
        self._subjects = {file: subject(folder) for file, folder in self._folders.items()}
        self._with_imagery = {self._subjects[file] for file, folder in self._folders.items() if role(folder) >= 0}
        # By stem, alone and with the whole subject or its end, so that one name in many folders
        # takes no search.
        self._index = defaultdict[tuple[str, Subject | str | None], list[File]](list)
        for file, about in self._subjects.items():
            for key in (None, about, *about[-1:]):
                self._index[folded(storage.stem(file.uri)), key].append(file)

    def knows(self, label: str) -> bool:
        """Whether there may be an image for a label file of this name."""
        patch = _PATCH.fullmatch(storage.stem(label))
        return (folded(storage.stem(label)), None) in self._index or bool(patch and self._granule(patch["granule"]))

    def add(self, label: str, names: Sequence[str], objects: Objects) -> None:
        """Queues the objects of the file `label`,
        for the first of the image `names` that can be found.
        """
        wanted = [self._wanted(label, name.replace("\\", "/")) for name in names]
        self._with_labels.update(wanted[0].subjects)
        self._waiting.append((wanted, objects))

    def match(self) -> None:
        """Adds the labelled images to the source,
        and counts the labels and images that are left over.
        """
        left, settled, claimed = [], set[Subject](), set[Subject]()
        for names, objects in self._waiting:
            if self._add_patch(names[0], objects):
                continue
            if file := self._choose(names[0], self._alike(names[0])):
                self._label(names[0], file, objects)
                settled.add(names[0].subjects[0])
                claimed.add(self._subjects[file])
            else:
                left.append((names, objects))
        for names, objects in left:
            for wanted in names:
                further = [] if wanted.subjects[0] in settled else self._elsewhere(wanted, claimed)
                if file := self._choose(wanted, self._alike(wanted)) or self._choose(wanted, further):
                    self._label(wanted, file, objects)
                    break
            else:
                self._source.dropped.add("labels whose image is missing", f"{names[0].label} ({names[0].path})")
        for file in self._folders:  # nobody has looked at these, so they cannot serve as background
            if file not in self._accounted_for and not self._is_mask(file):
                self._source.dropped.add("images with no label file", file.uri)

    def _wanted(self, label: str, path: str) -> _Wanted:
        own, named = storage.parent(self._source.relative(label)), storage.parent(self._source.relative(path))
        subjects = [subject(posixpath.normpath(posixpath.join(own, named))), *[subject(named)] * bool(subject(named))]
        if storage.suffix(label) in (".json", ".geojson") and (split := parse_name(storage.stem(label)).split):
            subjects = [subject(f"{own}/{split}/{named}"), *subjects]
        return _Wanted(label, path, folded(storage.stem(path)), subjects)

    def _alike(self, wanted: _Wanted) -> list[File]:
        return next(filter(None, (self._index.get((wanted.stem, about)) for about in wanted.subjects)), [])

    def _elsewhere(self, wanted: _Wanted, claimed: set[Subject]) -> list[File]:
        """Images in folders that only say more, or less, than the label's.

        Or in any, if the label's can be foreign.
        """
        about = wanted.subjects[0]
        same_end = self._index.get((wanted.stem, about[-1])) if about else None
        files = same_end or self._index.get((wanted.stem, None), [])
        agreeing = [file for file in files if set(about) >= (own := set(self._subjects[file])) or set(about) <= own]
        if agreeing or about in self._with_imagery:
            return agreeing
        if wanted.is_relative_path:
            named = set(subject(storage.parent(wanted.path)))
            return [file for file in files if named <= set(self._subjects[file])]
        return [file for file in files if self._subjects[file] not in claimed]

    def _choose(self, wanted: _Wanted, files: Sequence[File]) -> File | None:
        def named_parts(file: File) -> int:
            named, own = (reversed(folded(storage.parent(path)).split("/")) for path in (wanted.path, file.uri))
            return sum(takewhile(bool, map(operator.eq, named, own)))

        files = [file for file in files if named_parts(file) or not self._is_mask(file)]
        files = _best(_best(files, named_parts), lambda file: len(set(self._subjects[file]) & set(wanted.subjects[0])))
        preferences: list[Callable[[File], int]] = [
            lambda file: storage.suffix(file.uri) in hdf5.SUFFIXES,
            lambda file: storage.suffix(file.uri) == storage.suffix(wanted.path),
            lambda file: storage.parent(file.uri) == storage.parent(wanted.label),
            lambda file: role(self._folders[file]),
            lambda file: not _looks_like_mask(file),
            lambda file: storage.suffix(file.uri).startswith(".tif"),  # a picture beside it is its preview
        ]
        # Between different subjects, no format makes one image the likelier.
        if len({self._subjects[file] for file in files}) == 1:
            files = reduce(_best, preferences, files)
        if len(files) > 1:
            raise InputError(f"{wanted.label} could mean {files[0].uri} or {files[1].uri}. Remove or rename one.")
        return next(iter(files), None)

    def _is_mask(self, file: File) -> bool:
        """Imagery among the labels is their mask or preview,
        if that subject's imagery has a folder of its own.
        """
        return role(self._folders[file]) < 0 and self._subjects[file] in self._with_imagery

    def _label(self, wanted: _Wanted, file: File, objects: Objects, patch: tuple[int, int] | None = None) -> None:
        if patch is None:
            self._accounted_for.update(self._index[wanted.stem, self._subjects[file]])
            namesakes = self._index[wanted.stem, None]
            deep = self._hdf5_among(namesakes) if len(namesakes) == 2 else []
            if len(deep) == 1 and self._subjects[deep[0]] not in self._with_labels:
                file = deep[0]
        if (earlier := self._labelled.get((file.uri, patch))) is not None:
            raise InputError(f"{file.uri} is labelled twice, by {earlier} and {wanted.label}. Remove one.")
        self._labelled[file.uri, patch] = wanted.label
        self._accounted_for.add(file)
        self._source.images.append(LabelledImage(file, objects, patch=patch, label=wanted.label))

    def _add_patch(self, wanted: _Wanted, objects: Objects) -> bool:
        patch = _PATCH.fullmatch(storage.stem(wanted.path))
        if not patch or not (granule := self._granule(patch["granule"])):
            return False
        self._accounted_for.update(self._index.get((wanted.stem, None), []))
        self._label(wanted, granule, objects, (int(patch["left"]), int(patch["top"])))
        return True

    def _granule(self, stem: str) -> File | None:
        nearby = self._hdf5_among(self._index.get((folded(stem), None), []))
        if nearby or stem not in self._granules:
            return next(iter(nearby), None)
        uri = self._granules[stem]
        if not storage.exists(uri):
            raise InputError(f"The patches were cut from {uri}, which is gone. Put it in {self._source.root}.")
        return storage.describe(uri)

    @staticmethod
    def _hdf5_among(files: Sequence[File]) -> list[File]:
        return [file for file in files if storage.suffix(file.uri) in hdf5.SUFFIXES]


def _best(files: Sequence[File], rank: Callable[[File], int]) -> Sequence[File]:
    if len(files) < 2:
        return files
    ranks = list(map(rank, files))
    highest = max(ranks)
    return [file for file, own in zip(files, ranks, strict=True) if own == highest]


def _looks_like_mask(file: File) -> bool:
    with open_scene(file.uri) as scene:
        pixels = scene.read(Window(0, 0, *np.minimum(scene.extent[2:], MASK_SIDE).tolist()))
    return len(np.unique(pixels.data.sum(axis=0))) <= MASK_COLOURS


def read_patch_list(uri: str) -> dict[str, str]:
    try:
        return {storage.stem(granule): granule for granule in json.loads(storage.read_text(uri))["granules"]}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{uri} is damaged. Remove it, and run `satdet patches` again.") from None
