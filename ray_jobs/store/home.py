"""The place that holds data sets, runs and the embedded MLflow store."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from data_io import storage
from data_io.digests import digest
from data_io.settings import DataSettings, cache_folder
from detectors.errors import InputError
from ray_jobs.store.runs import Folder, Run

DEFAULT = "satdet-runs"


def home_location(location: str | os.PathLike[str] | None) -> str:
    return os.fspath(location or os.environ.get("SATDET_HOME") or DEFAULT)


def inside_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def require_persistent(location: str, option: str) -> str:
    """Refuses a place to write to that would vanish with the job."""
    if inside_job() and storage.is_local(location) and not os.path.isabs(os.path.expanduser(location)):
        raise InputError(f"Ray deletes a job's working folder. Pass {option} with an absolute path or an s3:// URI.")
    return location


@dataclass(frozen=True)
class Home:
    uri: str

    @staticmethod
    def at(location: str | os.PathLike[str] | None = None) -> Home:
        storage.require_store(uri := storage.locate(require_persistent(home_location(location), "--home")))
        return Home(uri)

    def run(self, name: str) -> Run:
        return Run(storage.join(self.uri, "runs", name))

    def runs(self) -> list[Run]:
        return [Run(uri) for uri in storage.children(storage.join(self.uri, "runs"))]

    def sweep(self, name: str) -> Folder:
        return Folder(storage.join(self.uri, "sweeps", name))

    def sweeps(self) -> list[Folder]:
        return [Folder(uri) for uri in storage.children(storage.join(self.uri, "sweeps"))]

    def dataset(self, source: str, settings: DataSettings) -> str:
        """Where `train` keeps what it prepares from a source."""
        return storage.join(self.uri, "datasets", digest(source, settings.given()))

    @property
    def local_folder(self) -> Path:
        """A local folder for what cannot live in object storage, and can be made again."""
        return Path(self.uri) if storage.is_local(self.uri) else cache_folder() / "homes" / digest(self.uri)
