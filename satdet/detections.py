"""The objects that a model found in one scene."""

from __future__ import annotations

import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from PIL import Image

from data_io import pictures, storage, writers
from data_io.findings import WAVE, Found, listed
from data_io.ownership import is_own_picture, require_replaceable, write_output
from detectors import structures
from detectors.errors import InputError
from detectors.structures import Array

if TYPE_CHECKING:
    import pandas


class Detections:
    """The best first. `boxes` are (n, 4) of x_min, y_min, x_max and y_max, in the scene's pixels.

    `scores` and `labels` are (n,), and a label is a place in `classes`. Iterating gives one object
    at a time.
    """

    def __init__(
        self, scene: str, classes: Sequence[str], table: Array, overview: pictures.Overview, on_map: bool
    ) -> None:
        self.scene, self.classes = scene, list(classes)
        self.boxes, self.scores, self.labels = (table[column].copy() for column in ("box", "score", "label"))
        self._table, self._overview, self._on_map = table, overview, on_map

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Found]:
        return listed(self._table, self.classes)

    def __repr__(self) -> str:
        counts = Counter(self.classes[label] for label in self.labels)
        found = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
        return f"<satdet.Detections: {found or 'none'} in {storage.name(self.scene)}>"

    def to_frame(self) -> pandas.DataFrame:
        """A row for each object, with the columns of `satdet predict`'s CSV."""
        return writers.to_frame((self.scene, found) for found in self)

    def plot(self) -> Image.Image:
        """The scene with its boxes, at most 1,600 px a side. A notebook shows it."""
        return Image.open(io.BytesIO(self._png()))

    def save(self, location: str | os.PathLike[str]) -> str:
        """Writes a .geojson, .csv, COCO .json or .png file, and returns its location."""
        uri = storage.locate(location)
        if (suffix := storage.suffix(uri)) not in (*writers.BEGINNINGS, ".png"):
            raise InputError(f"{uri} must end in {', '.join(writers.BEGINNINGS)} or .png.")
        require_replaceable(uri, is_own_picture if suffix == ".png" else writers.BEGINNINGS[suffix].match)
        objects, has_waves = ((self.scene, found) for found in self), WAVE[0] in (self._table.dtype.names or ())
        ids = writers.own_ids([self.scene], self.classes)
        write_output(
            uri, [self._png()] if suffix == ".png" else writers.formatted(suffix, objects, ids, self._on_map, has_waves)
        )
        return uri

    def _png(self) -> bytes:
        found = structures.Detections(self.boxes, self.scores, self.labels)
        title = f"{len(self):,} found in {storage.name(self.scene)}"
        return pictures.sheet([self._overview.panel(found, title)], self.classes)
