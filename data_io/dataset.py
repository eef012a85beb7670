"""A prepared data set: its manifest, and for each split an index of chips and boxes."""

from __future__ import annotations

import hashlib
import io
import json
from dataclasses import dataclass, fields

import h5py
import numpy as np
from pydantic import BaseModel, Field

from data_io import storage, thumbnails
from data_io.labels.source import Tally
from data_io.preprocessing import Preprocessing
from data_io.settings import DataSettings
from data_io.shards import StoredFile
from detectors.errors import DamagedError, require_format, validating
from detectors.structures import Array, Truth, no_regions

FORMAT = 2
MANIFEST = "manifest.json"
FIRST_MANIFEST = "manifest-1.json"
"""Where a manifest of format 1 is kept once a newer one replaces it,
for the runs that it started.
"""


class Split(BaseModel):
    """The counts and files of one split.

    `content` is a hash of the chips and their labels, however they are spread over shards. Format 1
    has none.
    """

    scenes: int
    chips: int
    boxes: int
    index: StoredFile
    shards: list[StoredFile]
    content: str | None = Field(None, exclude_if=lambda content: content is None)


class ClassStatistics(BaseModel):
    """Counted on whole scenes, so an object in two chips counts once.

    A box's side is the root of its area.
    """

    objects: int
    mean_side: float | None


class Manifest(BaseModel):
    """The content of a data set's manifest.json.

    `source_key` is a hash of the source as it was when prepared, and `example` is one of its
    scenes.
    """

    satdet_dataset: int = FORMAT
    source: str
    source_key: str
    example: str | None = None
    settings: DataSettings
    classes: list[str]
    preprocessing: Preprocessing
    splits: dict[str, Split]
    statistics: dict[str, ClassStatistics]
    dropped: Tally
    notes: Tally


@dataclass(frozen=True)
class ChipIndex:
    """Chip i is `pixels/{place[i]}` of shard `shard[i]`,
    and owns boxes `first_box[i]` to `first_box[i + 1]`.

    It owns ignored regions likewise, and its scene's thumbnail is `thumbnails[thumbnail[i]]`.
    """

    scene: Array
    window: Array
    shard: Array
    place: Array
    first_box: Array
    boxes: Array
    labels: Array
    first_ignored: Array
    ignored: Array
    thumbnail: Array
    thumbnails: Array

    def __len__(self) -> int:
        return len(self.shard)

    def truth(self, chip: int) -> Truth:
        ignored = self.ignored[self.first_ignored[chip] : self.first_ignored[chip + 1]]
        return Truth(self.boxes, self.labels, ignored)[self.first_box[chip] : self.first_box[chip + 1]]

    def sizes(self) -> Array:
        """Each chip's width and height."""
        return np.asarray(self.window[:, 2:] - self.window[:, :2], np.int64)

    def chips_not_in(self, scenes: Array | None) -> Array:
        """The numbers of the chips whose scenes are none of those with these thumbnails."""
        seen = [] if scenes is None else list(thumbnails.copies(self.thumbnails, scenes))
        return np.flatnonzero(~np.isin(self.thumbnail, seen))

    def with_objects(self, chips: Array) -> Array:
        return np.asarray(chips[np.diff(self.first_box)[chips] > 0])

    def scenes_outside(self, chips: Array) -> int:
        """How many scenes have a chip that is not one of these."""
        return len(np.unique(np.delete(self.scene, chips)))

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
    def find(uri: str, manifest: str = MANIFEST) -> Dataset | None:
        """The data set at a folder or its manifest, or None if what is there is not one."""
        root = storage.parent(uri) if storage.name(uri) == MANIFEST else uri
        location = storage.join(root, manifest)
        if not storage.exists(location):
            return None
        data = storage.read_whole(location)
        is_own = b'"satdet_dataset"' in data
        try:
            content = json.loads(data)
        except ValueError as error:
            if is_own or storage.exists(storage.join(root, "indexes")):
                raise DamagedError(f"{location} is damaged ({error}). Prepare the data set again.") from None
        if not is_own:
            return None
        require_format(location, content["satdet_dataset"], FORMAT)
        with validating(location):
            return Dataset(root, Manifest(**content))

    @property
    def fingerprint(self) -> str:
        """A hash of all that training sees. It does not depend on where the data lies."""
        splits = True if self.manifest.satdet_dataset == 1 else {"__all__": {"content"}}
        content = self.manifest.model_dump_json(include={"classes": True, "preprocessing": True, "splits": splits})
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def files(self) -> list[StoredFile]:
        return [stored for split in self.manifest.splits.values() for stored in (split.index, *split.shards)]

    def preprocessing(self, resize: int | None = None) -> Preprocessing:
        """How the chips become a network's input.

        With `resize`, the largest chip is scaled to that side and the others by the same factor.
        """
        stored, resize = self.manifest.preprocessing, resize or self.manifest.settings.resize
        return stored.model_copy(update={"scale": resize / stored.window}) if resize else stored

    def index(self, split: str) -> ChipIndex:
        with self.manifest.splits[split].index.open(self.uri) as file:
            stored = {name: np.asarray(values) for name, values in file.items()}
        # Format 1 has no ignored regions and no thumbnails.
        chips, side = len(stored["shard"]), thumbnails.SIDE
        absent = {"first_ignored": np.zeros(chips + 1, np.int64), "ignored": no_regions()}
        absent |= {"thumbnail": np.full(chips, -1), "thumbnails": np.zeros((0, side, side), np.float16)}
        return ChipIndex(**absent | stored)
