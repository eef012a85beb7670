"""What a sweep's folder holds beside its report."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from data_io import storage
from detectors.errors import InputError
from ray_jobs.store.runs import Folder, Record, Run


class Trial(BaseModel):
    """One seed of a variant.

    `failure` is why the last attempt failed.
    """

    seed: int
    run: str
    failure: str | None = None


class VariantRecord(BaseModel):
    name: str
    settings: dict[str, Any]
    trials: list[Trial]
    paper: dict[str, str] = {}


class Probe(Record):
    """One trial of a search: its validation mAP50:95 after the epochs that it was given.

    `point` is Optuna's.
    """

    FILE = "probe.json"
    point: dict[str, Any]
    settings: dict[str, Any]
    run: str
    score: float
    epochs: int
    complete: bool


class SweepManifest(Record):
    """The first variant is the baseline. Runs are named, not located, so a home can be moved."""

    FILE = "contents.json"
    token: str
    name: str
    title: str
    started_at: float
    source: str
    paper_source: str | None = None
    variants: list[VariantRecord]


def read_sweep(folder: Folder) -> SweepManifest:
    if (record := folder.read(SweepManifest)) is None:
        raise InputError(f"{folder.uri} is not a sweep. Pass the folder that `satdet sweep` printed, in HOME/sweeps.")
    return record


def read_probes(sweep: Folder) -> list[Probe]:
    """The best first: those that went furthest, by their scores."""
    found = (Folder(uri).read(Probe) for uri in storage.children(storage.join(sweep.uri, "probes")))
    return sorted(
        filter(None, found), key=lambda probe: (not probe.complete, -probe.epochs * (not probe.complete), -probe.score)
    )


def run_of(sweep: Folder, name: str) -> Run:
    return Run(storage.join(sweep.uri, "..", "..", "runs", name))
