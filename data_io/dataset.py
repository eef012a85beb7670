"""A prepared data set: its manifest, and for each split an index of chips and boxes."""

from __future__ import annotations

import hashlib
import io
import json
from dataclasses import dataclass, fields

import h5py
import numpy as np
from pydantic import BaseModel

from data_io import storage
from data_io.labels.source import Dropped
from data_io.preprocessing import Preprocessing
from data_io.settings import DataSettings
from data_io.shards import StoredFile
from detectors.errors import InputError, require_format, validating
from detectors.structures import Array, Truth

FORMAT = 1
MANIFEST = "manifest.json"


class Split(BaseModel):
    scenes: int
    chips: int
    boxes: int
    index: StoredFile
    shards: list[StoredFile]


class ClassStatistics(BaseModel):
    """Counted on whole scenes, so an object in two chips counts once. A box's side is the root of its area."""

    objects: int
    mean_side: float | None


class Manifest(BaseModel):
    """`source_key` is a hash of the source as it was when prepared, and `example` is one of its scenes."""

    satdet_dataset: int = FORMAT
    source: str
    source_key: str
    example: str | None = None
    settings: DataSettings
    classes: list[str]
    preprocessing: Preprocessing
    splits: dict[str, Split]
    statistics: dict[str, ClassStatistics]
    dropped: Dropped
    notes: Dropped


@dataclass(frozen=True)
class ChipIndex:
    """Chip i is `pixels/{place[i]}` of shard `shard[i]`, and owns boxes `first_box[i]` to `first_box[i + 1]`."""

    scene: Array
    window: Array
    shard: Array
    place: Array
    first_box: Array
    boxes: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.shard)

    def truth(self, chip: int) -> Truth:
        return Truth(self.boxes, self.labels)[self.first_box[chip] : self.first_box[chip + 1]]

    def owners(self) -> Array:
        """Each box's chip."""
        return np.repeat(np.arange(len(self)), np.diff(self.first_box))

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        with h5py.File(buffer, "w") as file:
            for field in fields(self):
                file[field.name] = getattr(self, field.name)
        return buffer.getvalue()


@dataclass(frozen=True)
class Dataset:
    uri: str
    manifest: Manifest

    @staticmethod
    def find(uri: str) -> Dataset | None:
        """The data set at a folder or its manifest, or None if what is there is not one."""
        root = storage.parent(uri) if storage.name(uri) == MANIFEST else uri
        location = storage.join(root, MANIFEST)
        text = storage.read_text(location) if storage.exists(location) else ""
        if '"satdet_dataset"' not in text:
            return None
        try:
            content = json.loads(text)
        except ValueError as error:
            raise InputError(f"{location} is damaged ({error}). Delete it, and prepare the data set again.") from None
        require_format(location, content["satdet_dataset"], FORMAT)
        with validating(location):
            return Dataset(root, Manifest(**content))

    @property
    def fingerprint(self) -> str:
        """A hash of all that training sees. It does not depend on where the data lies."""
        content = self.manifest.model_dump_json(include={"classes", "preprocessing", "splits"})
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def preprocessing(self, resize: int | None = None) -> Preprocessing:
        """With `resize`, the largest chip is scaled to that side and the others by the same factor."""
        stored, resize = self.manifest.preprocessing, resize or self.manifest.settings.resize
        return stored.model_copy(update={"scale": resize / stored.window}) if resize else stored

    def index(self, split: str) -> ChipIndex:
        with self.manifest.splits[split].index.open(self.uri) as file:
            return ChipIndex(**{field.name: np.asarray(file[field.name]) for field in fields(ChipIndex)})
