"""What every label reader produces: imagery files with their boxes, and a count of what was left out."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from pydantic import BaseModel

from data_io import storage
from data_io.storage import File
from detectors.structures import Array

_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")


class Dropped(BaseModel):
    """How much was left out or changed, by reason, with the first place for each."""

    counts: dict[str, int] = {}
    examples: dict[str, str] = {}

    def add(self, reason: str, where: str, count: int = 1) -> None:
        if count:
            self.counts[reason] = self.counts.get(reason, 0) + int(count)
            self.examples.setdefault(reason, where)

    def update(self, other: Dropped) -> None:
        for reason, count in other.counts.items():
            self.add(reason, other.examples[reason], count)


@dataclass
class Objects:
    """Class names and float64 boxes. `frame` is the (width, height) that they were drawn at, if it is stated."""

    names: list[str]
    boxes: Array
    frame: tuple[float, float] | None = None

    @staticmethod
    def of(names: list[str], corners: Sequence[object], frame: tuple[float, float] | None = None) -> Objects:
        return Objects(names, np.array(corners, np.float64).reshape(-1, 4), frame)


@dataclass
class LabelledImage:
    """`patch` is the (left, top) of the 1000 px patch of a granule that the boxes belong to."""

    file: File
    objects: Objects
    split: str | None = None
    patch: tuple[int, int] | None = None


@dataclass
class Source:
    """`classes` is empty where the format declares none. `notes` counts what was kept but is worth knowing."""

    root: str
    classes: list[str] = field(default_factory=list)
    images: list[LabelledImage] = field(default_factory=list)
    dropped: Dropped = field(default_factory=Dropped)
    notes: Dropped = field(default_factory=Dropped)

    def relative(self, uri: str) -> str:
        return uri.removeprefix(self.root.rstrip("/") + "/")


def split_named_in(path: str) -> str | None:
    """The split that the last telling part of a path names: `valid/images`, `train2017`, `instances_test`."""
    for part in reversed(path.lower().split("/")):
        if len(named := set(_SPLIT.findall(part))) == 1:
            return str(named.pop())
    return None


def read_all[Content](read: Callable[[str], Content], uris: Sequence[str]) -> list[Content]:
    """Reads many small files. From object storage that is all waiting, so it is done side by side."""
    if all(map(storage.is_local, uris)):
        return list(map(read, uris))
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(read, uris))
