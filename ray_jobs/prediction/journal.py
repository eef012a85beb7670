"""Where `predict` keeps finished scenes: it resumes from there,
and holds one scene's detections at a time.
"""

from __future__ import annotations

import hashlib
import io
import json
import time
import zipfile
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from data_io import storage
from data_io.digests import digest
from data_io.findings import Finding, Searched
from data_io.labels.source import read_all
from data_io.scenes.side_files import side_files
from data_io.scenes.viirs import geolocation_file
from detectors.structures import Array

SAVE_SECONDS, SAVE_BYTES = 5.0, 8 * 2**20
INDEX = "findings.json"


class Journal:
    """A folder of zip files, each with a few scenes and named by its checksum.

    A damaged one's scenes are done again.

    `settings` is a hash of all that shapes a finding but the scene. `counts` are the scenes'
    detections.
    """

    def __init__(self, folder: str, settings: str, uris: Sequence[str]) -> None:
        self._folder, self._settings = folder, settings
        stamps = zip(read_all(storage.describe, uris), side_files(uris), map(geolocation_file, uris), strict=True)
        self._keys = {uri: digest(stamp) for uri, stamp in zip(uris, stamps, strict=True)}
        self.findings: dict[str, Finding] = {}
        self.counts: dict[str, int] = {}
        self._files: dict[str, str] = {}
        self._opened = lru_cache(2)(lambda uri: zipfile.ZipFile(io.BytesIO(storage.read_bytes(uri))))
        storage.clear_leftovers(folder)
        for uri in storage.children(folder):
            if storage.name(uri).startswith(settings) and uri == self._location(data := storage.read_bytes(uri)):
                self._adopt(uri, json.loads(zipfile.ZipFile(io.BytesIO(data)).read(INDEX)))

    def record(self, scenes: Iterable[Searched]) -> None:
        """Saves the good ones every few seconds, and at the end even if that is an error."""
        unsaved, size, last = list[Searched](), 0, time.monotonic()
        try:
            for searched in scenes:
                if searched.finding.problem:
                    self.findings[searched.finding.scene] = searched.finding
                    continue
                unsaved.append(searched)
                size += searched.objects.nbytes
                del searched  # or it would stay in memory while the next scene is searched
                if size > SAVE_BYTES or time.monotonic() - last > SAVE_SECONDS:
                    self._save(unsaved)
                    unsaved, size, last = [], 0, time.monotonic()
        finally:
            self._save(unsaved)

    def objects(self, scene: str) -> Array:
        """The scene's `object_table`."""
        with self._opened(self._files[scene]).open(f"{self._keys[scene]}.npy") as stream:
            return np.asarray(np.lib.format.read_array(stream))

    def picture(self, scene: str) -> bytes:
        return self._opened(self._files[scene]).read(f"{self._keys[scene]}.png")

    def remove(self) -> None:
        storage.remove(self._folder)

    def _save(self, scenes: Sequence[Searched]) -> None:
        if not scenes:
            return
        buffer, index = io.BytesIO(), {}
        with zipfile.ZipFile(buffer, "w") as archive:
            for finding, objects, picture in scenes:
                key = self._keys[finding.scene]
                index[key] = finding.model_dump(exclude_defaults=True), len(objects)
                archive.writestr(f"{key}.png", picture)
                with archive.open(f"{key}.npy", "w", force_zip64=True) as stream:
                    np.lib.format.write_array(stream, objects)
            archive.writestr(INDEX, json.dumps(index))
        storage.write_bytes(uri := self._location(data := buffer.getvalue()), data)
        self._adopt(uri, index)

    def _adopt(self, uri: str, index: dict[str, tuple[dict[str, object], int]]) -> None:
        for key, (fields, count) in index.items():
            if self._keys.get(scene := str(fields["scene"])) == key:
                self.findings[scene], self.counts[scene], self._files[scene] = (
                    Finding.model_validate(fields),
                    count,
                    uri,
                )

    def _location(self, data: bytes) -> str:
        return storage.join(self._folder, f"{self._settings}-{hashlib.sha256(data).hexdigest()[:32]}.zip")
