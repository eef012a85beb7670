"""Preparation as the commands use it: with a progress bar, and on the cluster if there is one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from data_io import storage
from data_io.dataset import Dataset
from data_io.preparation.cutting import Cutting
from data_io.preparation.prepare import prepare, run_in_threads
from data_io.preparation.records import Job
from data_io.settings import DataSettings
from detectors.errors import DamagedError, InputError
from ray_jobs.store.home import Home
from ray_jobs.terminal import messages, say, show_dataset, track


def prepare_dataset(source: str, out: str, settings: DataSettings, on_cluster: bool) -> Dataset:
    def runner(jobs: Sequence[Job]) -> Iterable[object]:
        if cutting := isinstance(jobs[0], Cutting):
            say(f"Preparing {sum(len(job.images) for job in jobs):,} scenes from {source}")
        run = run_in_threads
        if on_cluster:
            from ray_jobs.cluster.preparation import run_on_cluster as run
        return track(run(jobs), "Preparing" if cutting else "Inspecting", len(jobs))

    return prepare(source, out, settings, runner)


def find_or_prepare(source: str, settings: DataSettings, home: Home, on_cluster: bool) -> Dataset:
    """A prepared data set as it is. Anything else is prepared into the home, once."""
    uri = storage.locate(source)
    if dataset := Dataset.find(uri):
        for key, value in settings.model_dump(exclude_unset=True, exclude={"resize"}).items():
            if value != getattr(dataset.manifest.settings, key):
                raise InputError(f"data.{key} has no effect on a prepared data set. Pass it to `satdet prepare`.")
    else:
        out = home.dataset(uri, settings)
        earlier = None
        with suppress(DamagedError):
            earlier = Dataset.find(out)
        dataset = prepare_dataset(uri, out, settings.model_copy(update={"resize": None}), on_cluster)
        if dataset != earlier:
            show_dataset(dataset.manifest, messages)
    return dataset


def dataset_for_training(source: str, settings: DataSettings, home: Home, on_cluster: bool) -> Dataset:
    dataset = find_or_prepare(source, settings, home, on_cluster)
    for split, role in (("train", "training"), ("val", "validation")):
        if split not in dataset.manifest.splits or not dataset.manifest.splits[split].boxes:
            raise InputError(
                f"{source} leaves no box for {role}. Scenes stay in one split if they overlap on the map, "
                "are tiles of one image or granules of one pass. Label other ground too, or sort the scenes into "
                "train and val folders."
            )
    return dataset
