"""The results of finished jobs, scene by scene,
which let preparation resume and read only new scenes.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import numpy as np
from pydantic import BaseModel, PlainSerializer, PlainValidator

from data_io import storage
from data_io.labels.source import LabelledImage, read_all
from data_io.shards import StoredFile
from detectors.errors import InputError

FOLDER, CHECKED = "parts", "checked.json"
JOB_BYTES, JOB_IMAGES = 128 * 2**20, 64

Numbers = Annotated[Any, PlainValidator(np.asarray), PlainSerializer(lambda array: array.tolist())]
"""An array, which takes a tenth of the memory of lists."""


class Job(Protocol):
    @property
    def images(self) -> Sequence[LabelledImage]: ...

    @property
    def out(self) -> str: ...

    def run(self) -> None: ...


JobRunner = Callable[[Sequence[Job]], Iterable[object]]
"""Calls `run_job` on every job, and yields once as each ends."""


def run_job(job: Job) -> None:
    job.run()


def in_jobs(numbers: Iterable[int], images: Sequence[LabelledImage]) -> Iterator[list[int]]:
    """The numbers of some of the images, in groups of a size that suits one job."""
    group: list[int] = []
    for number in numbers:
        if len(group) == JOB_IMAGES or sum(file.size for file in {images[each].file for each in group}) >= JOB_BYTES:
            yield group
            group = []
        group.append(number)
    if group:
        yield group


@dataclass(frozen=True)
class Records[Record: BaseModel]:
    """A job writes one file of records by key.

    It is named by its checksum, and a damaged one counts as missing.
    """

    out: str
    kind: type[Record]

    def write(self, records: Mapping[str, Record]) -> None:
        data = json.dumps({key: record.model_dump() for key, record in records.items()}).encode()
        storage.write_bytes(self._location(data), data)

    def read(self, keys: Container[str], usable: Callable[[Record], bool] = bool) -> dict[str, Record]:
        def load(uri: str) -> dict[str, Record]:
            data = storage.read_bytes(uri)
            content = json.loads(data) if uri == self._location(data) else {}
            return {key: self.kind(**fields) for key, fields in content.items() if key in keys}

        files = storage.children(storage.join(self.out, FOLDER))
        own = [uri for uri in files if storage.name(uri).startswith(f"{self.kind.__name__.lower()}-")]
        return {key: record for part in read_all(load, own) for key, record in part.items() if usable(record)}

    def _location(self, data: bytes) -> str:
        name = f"{self.kind.__name__.lower()}-{hashlib.sha256(data).hexdigest()[:32]}.json"
        return storage.join(self.out, FOLDER, name)


class Stock:
    """Which shards and indexes are whole.

    One is read again only if its stamp has changed since it was last checked.
    """

    def __init__(self, out: str) -> None:
        self._out, self._location, self._checked = out, storage.join(out, FOLDER, CHECKED), {}
        with suppress(InputError, ValueError):
            self._checked = dict(json.loads(storage.read_bytes(self._location)))
        self._stamps, self._damaged = self._listing(), set[str]()

    def holds(self, stored: StoredFile) -> bool:
        if stored.path not in self._stamps or stored.path in self._damaged:
            return False
        if self._checked.get(stored.path) != self._stamps[stored.path]:
            if not stored.matches(storage.read_bytes(storage.join(self._out, stored.path))):
                self._damaged.add(stored.path)
                return False
            self._checked[stored.path] = self._stamps[stored.path]
        return True

    def add_new(self) -> None:
        """Takes the files that were written since the last listing as whole."""
        earlier, self._stamps = self._stamps, self._listing()
        new = {path: stamp for path, stamp in self._stamps.items() if earlier.get(path) != stamp}
        self._checked, self._damaged = self._checked | new, self._damaged - new.keys()

    def save(self) -> None:
        data = json.dumps(self._checked).encode()
        with suppress(InputError):  # a data set that is whole may be read-only
            if not storage.exists(self._location) or storage.read_bytes(self._location) != data:
                storage.write_bytes(self._location, data)

    def _listing(self) -> dict[str, str]:
        folders = filter(storage.exists, (storage.join(self._out, name) for name in ("shards", "indexes")))
        files = (file for folder in folders for file in storage.list_files(folder))
        return {file.uri.removeprefix(f"{self._out}/"): file.stamp for file in files}
