"""What every label reader produces: imagery files with their boxes,
and a count of what was left out.
"""

from __future__ import annotations

import math
import sys
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from pydantic import BaseModel

from data_io import storage
from data_io.digests import array_digest, digest
from data_io.files import File
from detectors.errors import InputError
from detectors.structures import Array

FRACTIONS = (1.0, 1.0)
"""The frame of boxes that are given as fractions of the image."""
EVERYWHERE = (-1e9, -1e9, 1e9, 1e9)


class Tally(BaseModel):
    """How much was left out or changed, by reason, with the first place for each."""

    counts: dict[str, int] = {}
    examples: dict[str, str] = {}

    def add(self, reason: str, where: str, count: int = 1) -> None:
        if count:
            self.counts[reason] = self.counts.get(reason, 0) + int(count)
            self.examples.setdefault(reason, where)

    def update(self, other: Tally) -> None:
        for reason, count in other.counts.items():
            self.add(reason, other.examples[reason], count)


@dataclass
class Objects:
    """Class names and float64 boxes.

    `frame` is the (width, height) that they were drawn at, if it is stated.

    Those that are `ignored` are neither objects nor background. One of no particular class has an
    empty name.
    """

    names: list[str]
    boxes: Array
    ignored: Array
    frame: tuple[float, float] | None = None

    def labelled(self) -> Array:
        """The boxes that the file really gives."""
        return np.asarray(self.boxes[self.boxes[:, 2] != EVERYWHERE[2]])


class Collected:
    """Gathers one image's labels.

    Whatever cannot be used is counted in `dropped`, and never becomes background.
    """

    def __init__(self, dropped: Tally) -> None:
        self._dropped, self._corners, self._ignored = dropped, array("d"), array("b")
        self._names: list[str] = []

    def add(self, name: str, box: Sequence[float], where: str, ignored_as: str | None = None) -> None:
        if not all(abs(value) < EVERYWHERE[2] for value in box):
            self.lose("boxes that are not numbers", where)
            return
        if ignored_as:
            self._dropped.add(ignored_as, where)
        self._append(name, box, bool(ignored_as))

    def lose(self, reason: str, where: str) -> None:
        """An object that could be anywhere.

        The image's other objects are learned, and none of it as background.
        """
        self._dropped.add(reason, where)
        self._append("", EVERYWHERE, True)

    def _append(self, name: str, box: Sequence[float], ignored: bool) -> None:
        self._names.append(sys.intern(name))
        self._corners.extend(box)
        self._ignored.append(ignored)

    def objects(self, frame: tuple[float, float] | None = None) -> Objects:
        return Objects(self._names, np.array(self._corners).reshape(-1, 4), np.array(self._ignored, bool), frame)


@dataclass
class LabelledImage:
    """An image file with its labels.

    `patch` is the (left, top) of the 1000 px patch of a granule that the boxes belong to.

    `label` is the file that they came from, and `beside` are the image's side files.
    """

    file: File
    objects: Objects
    split: str | None = None
    patch: tuple[int, int] | None = None
    label: str = ""
    beside: Sequence[File] = ()

    def key(self) -> str:
        """A hash of the labels by content, and of the imagery by its stamps."""
        objects = self.objects
        labels = objects.names, objects.frame, array_digest(objects.boxes), array_digest(objects.ignored)
        return digest(self.file, self.beside, self.patch, self.split, labels)


@dataclass
class Source:
    """Everything that was read from the user's labels.

    `classes` is empty where the format declares none. `notes` counts what was kept but is worth
    knowing.
    """

    root: str
    classes: list[str] = field(default_factory=list)
    images: list[LabelledImage] = field(default_factory=list)
    dropped: Tally = field(default_factory=Tally)
    notes: Tally = field(default_factory=Tally)

    def relative(self, uri: str) -> str:
        return uri.removeprefix(self.root.rstrip("/") + "/")

    def name(self, image: LabelledImage) -> bytes:
        """The scene's name in a data set's index."""
        name = self.relative(image.file.uri) if image.patch is None else storage.name(image.file.uri)
        return name.encode(errors="replace")


def folded(text: str) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", text).casefold()


def hull(points: Sequence[float]) -> list[float]:
    """The box around x, y, x, y and so on."""
    if len(points) < 6 or len(points) % 2 or any(map(math.isnan, points)):
        raise ValueError
    return [min(points[0::2]), min(points[1::2]), max(points[0::2]), max(points[1::2])]


def rotated_hull(box: Sequence[float], radians: float) -> list[float]:
    """The box around another that is turned about its centre."""
    left, top, right, bottom = box
    cosine, sine, width, height = abs(math.cos(radians)), abs(math.sin(radians)), right - left, bottom - top
    wider, taller = (width * cosine + height * sine - width) / 2, (width * sine + height * cosine - height) / 2
    return [left - wider, top - taller, right + wider, bottom + taller]


def is_set(flag: object) -> bool:
    """Whether a flag is true. It may be a number, a truth value or the text of either."""
    return str(flag).strip().lower() not in ("", "0", "0.0", "false", "no", "none", "unspecified")


def by_id[Value](uri: str, kind: str, items: Iterable[tuple[object, Value]]) -> dict[str, Value]:
    """A COCO file's images or categories. An id is the same as a number and as text."""
    found: dict[str, Value] = {}
    for identifier, value in items:
        if found.setdefault(plain_id(identifier), value) != value:
            raise InputError(
                f"{uri} gives the {kind} id {identifier} twice, so its annotations could belong to either. "
                "If it was joined from several files, pass a folder with those instead."
            )
    return found


def plain_id(identifier: object) -> str:
    return str(identifier).removesuffix(".0")


def read_all[Content](read: Callable[[str], Content], uris: Sequence[str]) -> list[Content]:
    """Reads many small files.

    From object storage that is all waiting, so it is done side by side.
    """
    if all(map(storage.is_local, uris)):
        return list(map(read, uris))
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(read, uris))
