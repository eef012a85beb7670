"""A run's folder in storage, which is the record of it."""

from __future__ import annotations

import hashlib
import json
import shlex
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Literal

from pydantic import BaseModel

from data_io import storage, versioned
from data_io.files import File
from detectors.errors import DamagedError, require_format, validating
from detectors.evaluation.metrics import Metrics
from detectors.training.history import EpochRecord

FORMAT = 1
REMOTE_POLL_SECONDS = 5.0


class Record(BaseModel):
    """A JSON file in a run's or a sweep's folder, which is named FILE."""

    FILE: ClassVar[str]
    format: int = FORMAT


class Description(Record):
    """Written when a run first starts.

    `token` tells it from an earlier, deleted run of the same name.

    `example` is one of the scenes of `source`, and `identity` is the hash that would name the run.
    `arguments` repeat it after `satdet train`, and `settings` are all that it used, as text. Runs
    from before 0.6.0 lack those three.
    """

    FILE = "description.json"
    token: str
    title: str
    started_at: float
    commit: str
    source: str
    example: str | None = None
    images_per_epoch: int
    parameters: dict[str, Any]
    identity: str | None = None
    arguments: list[str] = []
    settings: dict[str, str] = {}

    @property
    def command(self) -> str | None:
        return shlex.join(["satdet", "train", *self.arguments]) if self.arguments else None


class Failure(Record):
    """Why the latest attempt failed."""

    FILE = "failure.json"
    message: str


class Progress(Record):
    """How far a run has come.

    `saved` is the number of epochs in the checkpoint.
    """

    FILE = "progress.json"
    epochs: float
    saved: int


class Owner(Record):
    """The command that may write the run.

    `beat` rises while it lives, and `token` is empty once it has left. `process` is its
    id among the processes that share `machine`.
    """

    FILE = "owner.json"
    token: str
    beat: int
    machine: str | None = None
    process: int | None = None


class Cost(Record):
    """The weights' size at 640 px, and their mean milliseconds for one chip on `device`."""

    FILE = "cost.json"
    parameters: int
    gflops: float
    device: str
    preparing_ms: float
    inference_ms: float
    selecting_ms: float


class History(Record):
    FILE = "history.json"
    epochs: list[EpochRecord]


class Result(Record):
    """Written last: a run is done when it has one. `metrics` are those of the weights, on `split`.

    `seen_scenes` were left out of them, because they copy scenes that the weights were trained on.
    """

    FILE = "result.json"
    metrics: Metrics
    split: Literal["val", "test"]
    epoch: int
    resumed_from_epoch: int
    images_per_second: float
    seen_scenes: int = 0
    weights_sha256: str | None = None


@dataclass(frozen=True)
class Folder:
    """Holds one JSON file for each kind of record."""

    uri: str

    @property
    def name(self) -> str:
        return storage.name(self.uri)

    def poll_seconds(self, on_disk: float) -> float:
        """How often to look at a record that changes. Object storage charges for each call."""
        return on_disk if storage.is_local(self.uri) else max(on_disk, REMOTE_POLL_SECONDS)

    def read[Kind: Record](self, kind: type[Kind]) -> Kind | None:
        """A damaged record counts as missing, so the command that wrote it writes it again."""
        return self.parse(kind, versioned.read(self.location(kind)))

    def parse[Kind: Record](self, kind: type[Kind], stored: versioned.Version | None) -> Kind | None:
        try:
            content = json.loads(stored.data if stored else b"")
        except ValueError:
            return None
        with validating(uri := self.location(kind)):
            require_format(uri, Record.model_validate(content).format, FORMAT)
            return kind(**content)

    def write(self, record: Record, replace: bool = True) -> None:
        uri = self.location(type(record))
        replace = replace or (storage.exists(uri) and self.read(type(record)) is None)
        (storage.write_bytes if replace else storage.write_once)(uri, record.model_dump_json(indent=1).encode())

    def remove(self, kind: type[Record]) -> None:
        storage.remove(self.location(kind))

    def location(self, kind: type[Record]) -> str:
        return storage.join(self.uri, kind.FILE)


class Run(Folder):
    @property
    def weights(self) -> str:
        return storage.join(self.uri, "weights.safetensors")

    @property
    def checkpoint(self) -> str:
        return storage.join(self.uri, "checkpoint.safetensors")

    @property
    def earlier_checkpoint(self) -> str:
        """The one before, which is kept until the run is done."""
        return storage.join(self.uri, "checkpoint-before.safetensors")

    @property
    def logs(self) -> str:
        return storage.join(self.uri, "logs")

    @property
    def picture(self) -> str:
        return storage.join(self.uri, "predictions.png")

    @staticmethod
    def holding(weights: str) -> Description | None:
        """The description of the run that a weights file still lies in."""
        run = Run(storage.parent(weights))
        return run.read(Description) if run.weights == weights else None

    def is_done(self) -> bool:
        if (result := self.read(Result)) is None or not storage.exists(self.weights):
            return False
        return _are_whole(storage.describe(self.weights), result.weights_sha256)


@lru_cache(maxsize=2**16)
def _are_whole(weights: File, sha256: str | None) -> bool:
    data = storage.read_bytes(weights.uri)
    if sha256:
        return hashlib.sha256(data).hexdigest() == sha256
    from detectors.weights import Weights  # slow to import. Results from before 0.5.0 hold no checksum.

    try:
        return bool(Weights.from_bytes(data, weights.uri))
    except DamagedError:
        return False
