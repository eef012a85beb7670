"""Builds a data set from a source: in parallel, resumably, and with the manifest written last."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from data_io import storage
from data_io.dataset import FIRST_MANIFEST, MANIFEST, Dataset
from data_io.digests import DATA_CODE, code_digest, digest
from data_io.labels.recognition import read_source
from data_io.labels.regrouping import regroup
from data_io.labels.source import Source
from data_io.ownership import is_own_picture, require_replaceable
from data_io.pictures import contact_sheet
from data_io.preparation.assembly import assemble, pieces_of
from data_io.preparation.cutting import cut_scenes
from data_io.preparation.inspection import agree_on_imagery, inspect
from data_io.preparation.records import FOLDER, Job, JobRunner, Stock, run_job
from data_io.preparation.splits import are_given, assign_splits, earlier_splits
from data_io.preparation.truth import settle_frames
from data_io.scenes import hdf5
from data_io.scenes.side_files import side_files
from data_io.settings import CONFIGS, DataSettings
from data_io.yaml_text import read_mapping
from detectors.errors import DamagedError, InputError
from detectors.structures import Window
from detectors.threads import local_cores

CONTACT_SHEET = "contact_sheet.png"
OWN_NAMES = (MANIFEST, FIRST_MANIFEST, CONTACT_SHEET, FOLDER, "shards", "indexes")


def run_in_threads(jobs: Sequence[Job]) -> Iterator[None]:
    """Decoding, compressing and hashing all release the interpreter's lock."""
    with ThreadPoolExecutor(min(local_cores(), 16)) as pool:
        yield from pool.map(run_job, jobs)


def prepare(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: DataSettings | None = None,
    runner: JobRunner = run_in_threads,
) -> Dataset:
    """Returns at once if `out` already holds this source as it is now,
    and otherwise does only what is missing.
    """
    uri, out, settings = storage.locate(source), storage.locate(out), settings or DataSettings()
    if Dataset.find(uri):
        raise InputError(f"{uri} is already a prepared data set. Pass it to `satdet train` as it is.")
    existing = _existing(uri, out, settings)
    labelled, applied = read_labelled(uri, settings)
    if not existing and f"{out}/".startswith(f"{labelled.root}/"):
        _require_own_folder(out)
    images = labelled.images
    for image, beside in zip(images, side_files([image.file.uri for image in images]), strict=True):
        image.beside = beside
    tallies = labelled.dropped.counts, labelled.notes.counts
    key = digest([image.key() for image in images], labelled.classes, tallies, code_digest(*DATA_CODE), settings.resize)
    storage.clear_leftovers(out)
    stock = Stock(out)
    if existing and existing.manifest.source_key == key and all(map(stock.holds, existing.files())):
        stock.save()
        return existing

    drawn, earlier = not are_given(labelled), earlier_splits(existing)
    facts = inspect(labelled, applied.variable, drawn, out, runner)
    settle_frames(images, [Window(0, 0, *each.layout().size) for each in facts], applied)
    agreement = agree_on_imagery(labelled, facts, applied)
    assign_splits(labelled, facts, applied.split_seed, earlier)
    pieces = pieces_of(labelled, cut_scenes(labelled, agreement, applied, out, stock, runner), drawn, earlier)
    manifest = assemble(labelled, pieces, facts[0], agreement, settings, out)
    dataset = Dataset(out, manifest.model_copy(update={"source": uri, "source_key": key}))
    stock.add_new()
    stock.save()
    storage.write_bytes(storage.join(out, CONTACT_SHEET), contact_sheet(dataset))
    if existing and existing.manifest.satdet_dataset == 1:
        storage.write_bytes(storage.join(out, FIRST_MANIFEST), storage.read_bytes(storage.join(out, MANIFEST)))
    storage.write_bytes(storage.join(out, MANIFEST), dataset.manifest.model_dump_json(indent=1).encode())
    return dataset


def _existing(uri: str, out: str, settings: DataSettings) -> Dataset | None:
    """What was prepared into `out` before.

    Refuses an `out` where something else would be replaced.
    """
    if out == uri:
        raise InputError(f"--out must not be the source itself ({uri}).")
    try:
        existing = Dataset.find(out)
    except DamagedError:
        return None
    if existing is None:
        if storage.exists(storage.join(out, MANIFEST)):
            raise InputError(f"{out} holds a {MANIFEST} that is not satdet's. Choose another --out.")
        if not storage.exists(storage.join(out, FOLDER)):
            require_replaceable(storage.join(out, CONTACT_SHEET), is_own_picture)
    elif (existing.manifest.source, existing.manifest.settings.given()) != (uri, settings.given()):
        raise InputError(
            f"{out} holds a data set made from {existing.manifest.source} with "
            f"{existing.manifest.settings.given() or 'the default settings'}. Choose another --out."
        )
    return existing


def _require_own_folder(out: str) -> None:
    for name in map(storage.name, storage.children(out)):
        if name not in OWN_NAMES and not name.startswith("."):
            raise InputError(f"{out} is part of the source: it holds {name}. Choose a new folder for --out.")


def read_labelled(uri: str, settings: DataSettings) -> tuple[Source, DataSettings]:
    """The source with its classes regrouped and its images in order,
    and the settings with its format's defaults.
    """
    labelled, kind = read_source(uri, settings)
    if settings.variable and not any(storage.suffix(image.file.uri) in hdf5.SUFFIXES for image in labelled.images):
        raise InputError(f"data.variable has no effect: {uri} has no labelled HDF5 or netCDF file.")
    applied = _with_xview_defaults(settings) if kind == "xview" else settings
    regroup(labelled, applied.classes)
    labelled.images.sort(key=lambda image: (image.file.uri, image.patch or ()))
    return labelled, applied


def _with_xview_defaults(settings: DataSettings) -> DataSettings:
    """The DCFF paper's classes, size limit and unchanged pixels,
    unless the user has classes of their own.
    """
    bundled = read_mapping(str(CONFIGS / "datasets" / "xview.yaml"))
    if settings.classes is not None:
        bundled = {"pixel_size": bundled["pixel_size"]}
    return DataSettings(**bundled | settings.given())
