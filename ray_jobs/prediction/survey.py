"""From files to findings, in this process or spread over a cluster by Ray Data."""

from __future__ import annotations

import logging
import pickle
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_io import pictures, storage
from data_io.findings import Finding, Searched, object_table
from data_io.footprints import footprint
from data_io.ownership import HEAD_BYTES, is_own_picture
from data_io.scenes.opening import open_scene
from data_io.scenes.viirs import ViirsScene
from detectors.errors import InputError, UnreachableError
from detectors.structures import Array, Detections
from detectors.weights import Weights
from ray_jobs.scan import Predictor, Tiles
from ray_jobs.terminal import printable

MIN_DARK_SHARE = 0.5
SCENES_PER_TASK = 8


@dataclass(frozen=True)
class Survey:
    """`pictured` gives the side of the picture for each scene that gets one."""

    weights: Weights
    confidence: float | None
    waves: tuple[str, ...]
    height_km: float
    dark_only: bool
    pictured: Mapping[str, int]
    pixel_size: float | None = None


class Surveyor:
    """A scene that cannot be read becomes a finding with a problem, and the others go on."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._predictor = survey, Predictor(survey.weights, pixel_size=survey.pixel_size)
        self._waves = [self._predictor.classes.index(name) for name in survey.waves]

    def search(self, uris: Sequence[str]) -> Iterator[Searched]:
        begun, overviews = deque[Finding](), dict[str, pictures.Overview]()
        streams = (self._tiles(Finding(scene=uri), begun, overviews) for uri in uris)
        for found in self._predictor.stream(streams, self._survey.confidence):
            finding, picture = begun.popleft(), b""
            objects, overview = self._objects(finding, found), overviews.pop(finding.scene, None)
            if overview and not finding.problem:
                title = f"{len(found):,} found in {printable(storage.name(finding.scene))}"
                picture = pictures.png(overview.panel(found, title))
            yield Searched(finding, objects[:0] if finding.problem else objects, picture)

    def __call__(self, batch: Mapping[str, Any]) -> Iterator[dict[str, list[bytes]]]:
        """For Ray Data."""
        for searched in self.search(batch["item"].tolist()):
            yield {"searched": [pickle.dumps(searched)]}

    def _tiles(self, finding: Finding, begun: deque[Finding], overviews: dict[str, pictures.Overview]) -> Tiles:
        begun.append(finding)
        uri, preprocessing = finding.scene, self._predictor.preprocessing
        with _noting(finding), open_scene(uri, preprocessing.variable) as scene:
            if storage.suffix(uri) == ".png" and is_own_picture(storage.read_bytes(uri, first=HEAD_BYTES)):
                finding.skipped = "drawn by satdet"
                return
            if self._survey.dark_only:
                if not isinstance(scene, ViirsScene):
                    raise InputError(f"{uri} is not a VIIRS granule, so --dark cannot judge it.")
                if scene.dark_share() < MIN_DARK_SHARE:
                    finding.skipped = "not dark and moonless"
                    return
            finding.on_map, finding.footprint, finding.skipped = scene.on_map, footprint(scene), "no valid pixel"
            finding.changes = preprocessing.comparable(scene, self._survey.pixel_size)[1]
            if side := self._survey.pictured.get(uri):
                overviews[uri] = pictures.Overview(scene.extent, side)
            for tile in self._predictor.tiles(scene):
                finding.skipped = None
                if side:
                    overviews[uri].add(tile.in_scene, pictures.as_image(tile.pixels, preprocessing.stretch))
                yield tile

    def _objects(self, finding: Finding, found: Detections) -> Array:
        if len(found) and not finding.problem and (finding.on_map or self._waves):
            with _noting(finding), open_scene(finding.scene, self._predictor.preprocessing.variable) as scene:
                finding.grounded = (
                    finding.on_map and np.isin(found.labels, self._waves).any().item() and not scene.has_view_angles
                )
                return object_table(scene, found, self._waves, self._survey.height_km)
        return object_table(None, found)


@contextmanager
def _noting(finding: Finding) -> Iterator[None]:
    try:
        yield
    except UnreachableError:
        raise
    except InputError as error:
        finding.problem, finding.skipped = str(error), None


def survey_on_cluster(survey: Survey, uris: Sequence[str]) -> Iterator[Searched]:
    """One actor for each GPU, or for each core. Findings come in any order."""
    from ray_jobs import cluster  # isort: split

    import ray.data

    with cluster.connection():
        cluster.require_shared(*uris)
        machines = cluster.cluster_machines(None, None)
        on_gpus = machines.hardware.kind == "cuda"
        actors = min(machines.slots(1, 1), len(uris))
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        tasks = min(max(len(uris) // SCENES_PER_TASK, 4 * actors), len(uris))
        findings = ray.data.from_items(list(uris), override_num_blocks=tasks).map_batches(
            Surveyor,
            batch_size=None,
            fn_constructor_args=(survey,),
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=actors, max_size=actors),
            num_cpus=1,
            num_gpus=int(on_gpus),
        )
        for row in findings.iter_rows():
            yield pickle.loads(row["searched"])
