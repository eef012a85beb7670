"""The `predict` command: any number of scenes to one file, resumably."""

from __future__ import annotations

import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from PIL import Image
from pydantic import BaseModel

from data_io import pictures, storage, writers
from data_io.coco_results import read_ids
from data_io.digests import code_digest, digest
from data_io.findings import AIRGLOW_KM, Finding, listed
from data_io.ownership import is_own_picture, require_replaceable, write_output
from data_io.scenes.opening import find_imagery
from detectors.errors import InputError
from detectors.source_text import PACKAGES
from ray_jobs.cluster.resources import cluster_address
from ray_jobs.prediction.journal import Journal
from ray_jobs.prediction.overlaps import repeated_objects
from ray_jobs.prediction.predictor import load_weights, weights_file
from ray_jobs.prediction.scenes import PredictionJob, PredictionSettings
from ray_jobs.terminal import say, track

PICTURE_ENDING = ".detections.png"
PICTURED_SCENES, PICTURE_SIDE = 9, 1600
WAVE_NAME = re.compile(r"wave|^a?gws?$", re.I)


class Summary(BaseModel):
    """The outcome of `predict`.

    `scenes` counts those that were searched. `failed` and `skipped` give the reason for each other
    one.

    `repeated` counts the detections that were left out because an overlapping scene has the same
    object.
    """

    scenes: int
    detections: int
    repeated: int
    out: str
    picture: str | None
    failed: dict[str, str]
    skipped: dict[str, str]


def predict_files(
    weights: str | os.PathLike[str],
    scenes: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    *,
    confidence: float | None = None,
    waves: Sequence[str] | None = None,
    height_km: float | None = None,
    dark: bool = False,
    ids: str | None = None,
    pixel_size: float | None = None,
) -> Summary:
    """Writes the detections to `out`, and beside it a picture of the first scenes."""
    out = storage.locate(out)
    suffix = storage.suffix(out)
    if suffix not in writers.BEGINNINGS:
        raise InputError(f"--out must end in {', '.join(writers.BEGINNINGS)}, not {storage.name(out)}.")
    if ids and (suffix != ".json" or storage.locate(ids) == out):
        raise InputError("--ids needs an --out that is another .json file.")
    picture = out[: -len(suffix)] + PICTURE_ENDING
    require_replaceable(out, writers.BEGINNINGS[suffix].match)
    # Beside satdet's own output it is satdet's too, though a release before 0.5.0 will not have
    # marked it.
    require_replaceable(picture, lambda head: is_own_picture(head) or storage.exists(out))
    uris = [uri for uri in find_imagery(scenes) if not uri.endswith(PICTURE_ENDING)]
    if not uris:
        raise InputError(f"Files that end in {PICTURE_ENDING} are satdet's own pictures. Pass the imagery.")
    source = weights_file(weights)
    loaded = load_weights(source)
    classes = loaded.header.classes
    measured = wave_classes(classes, waves, height_km)
    coco_ids = read_ids(storage.locate(ids), uris, classes) if ids else writers.own_ids(uris, classes)
    side = PICTURE_SIDE // (1 if len(uris) == 1 else 2 if len(uris) <= 4 else 3)
    pictured = dict.fromkeys(uris[:PICTURED_SCENES], side)
    height_km = AIRGLOW_KM if height_km is None else height_km
    options = PredictionSettings(loaded, confidence, measured, height_km, dark, pictured, pixel_size)

    settings = storage.describe(source), confidence, measured, height_km, dark, pixel_size, code_digest(*PACKAGES)
    journal = Journal(storage.join(storage.parent(out), f".satdet-{digest(storage.name(out))}"), digest(settings), uris)
    findings = _search(options, uris, journal)
    failed = {finding.scene: finding.problem for finding in findings if finding.problem}
    if len(failed) == len(findings):
        others = f" The other {len(failed) - 1:,} scene(s) failed too." if len(failed) > 1 else ""
        raise InputError(next(iter(failed.values())) + others)

    read = [finding for finding in findings if not finding.problem]
    # COCO results are scored image by image, so each image keeps all of its own.
    repeats = (
        {}
        if suffix == ".json"
        else repeated_objects(read, journal.objects, loaded.header.preprocessing.get("variable"))
    )
    objects = (
        (finding.scene, found)
        for finding in read
        for found in listed(journal.objects(finding.scene), classes, repeats.get(finding.scene, ()))
    )
    mapped = any(finding.on_map for finding in read)
    write_output(out, writers.formatted(suffix, objects, coco_ids, mapped, bool(measured)))
    drawn = (journal.picture(uri) for uri in pictured if uri not in failed)
    if panels := [Image.open(io.BytesIO(data)) for data in drawn if data]:
        storage.write_bytes(picture, pictures.sheet(panels, classes))
    if not failed:
        journal.remove()
    repeated = sum(map(len, repeats.values()))
    _explain(findings, options, suffix, repeated)
    skipped = {finding.scene: finding.skipped for finding in findings if finding.skipped}
    return Summary(
        scenes=len(findings) - len(failed) - len(skipped),
        detections=sum(journal.counts.values()) - repeated,
        repeated=repeated,
        out=out,
        picture=picture if panels else None,
        failed=failed,
        skipped=skipped,
    )


def wave_classes(
    classes: Sequence[str], given: Sequence[str] | None = None, height_km: float | None = None
) -> tuple[str, ...]:
    for name in given or ():
        if name not in classes:
            raise InputError(f"--waves {name} is not a class of these weights. They have: {', '.join(classes)}.")
    chosen = tuple(given or filter(WAVE_NAME.search, classes))
    if height_km is not None and not chosen:
        raise InputError("--height has no effect without a class of waves. Name one with --waves.")
    return chosen


def _search(options: PredictionSettings, uris: Sequence[str], journal: Journal) -> list[Finding]:
    """Every scene's finding:
    from an earlier attempt if nothing has changed since, and otherwise new.
    """
    if journal.findings:
        say(f"Resuming: {len(journal.findings):,} of {len(uris):,} scenes are done.")
    if pending := [uri for uri in uris if uri not in journal.findings]:
        if cluster_address():
            from ray_jobs.prediction.ray_data import predict_on_cluster

            fresh = predict_on_cluster(options, pending)
        else:
            fresh = PredictionJob(options).search(pending)
        journal.record(track(fresh, "Predicting", len(pending)))
    return [journal.findings[uri] for uri in uris]


def _explain(findings: Sequence[Finding], options: PredictionSettings, suffix: str, repeated: int) -> None:
    notices = defaultdict(list)
    for finding in (finding for finding in findings if not (finding.problem or finding.skipped)):
        own = [f"had their {change} to match the training's" for change in finding.changes]
        if not finding.on_map and suffix != ".json":
            own.append("have no CRS or geolocation that places them on the Earth: their boxes are in pixels")
        if finding.grounded and options.height_km:
            own.append("have no view angles: their waves are at ground level")
        for notice in own:
            notices[notice].append(finding.scene)
    for notice, scenes in notices.items():
        say(f"{len(scenes):,} scene(s) {notice}. First: {scenes[0]}")
    if repeated:
        say(f"{repeated:,} object(s) lie where scenes overlap on the map, and are written once.")
