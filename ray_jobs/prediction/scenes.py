"""Predicts on scene files, and notes what became of each."""

from __future__ import annotations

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
from ray_jobs.prediction.predictor import Predictor, Tiles
from ray_jobs.terminal import printable

MIN_DARK_SHARE = 0.5


@dataclass(frozen=True)
class PredictionSettings:
    """What every scene of one `predict` is searched with.

    `pictured` gives the side of the picture for each scene that gets one.
    """

    weights: Weights
    confidence: float | None
    waves: tuple[str, ...]
    height_km: float
    dark_only: bool
    pictured: Mapping[str, int]
    pixel_size: float | None = None


class PredictionJob:
    """A scene that cannot be read becomes a finding with a problem, and the others go on."""

    def __init__(self, options: PredictionSettings) -> None:
        self._options, self._predictor = options, Predictor(options.weights).at_pixel_size(options.pixel_size)
        self._waves = [self._predictor.classes.index(name) for name in options.waves]

    def search(self, uris: Sequence[str]) -> Iterator[Searched]:
        begun, overviews = deque[Finding](), dict[str, pictures.Overview]()
        streams = (self._tiles(Finding(scene=uri), begun, overviews) for uri in uris)
        for found in self._predictor.stream(streams, self._options.confidence):
            finding, picture = begun.popleft(), b""
            objects, overview = self._objects(finding, found), overviews.pop(finding.scene, None)
            if overview and not finding.problem:
                title = f"{len(found):,} found in {printable(storage.name(finding.scene))}"
                picture = pictures.png(overview.panel(found, title))
            yield Searched(finding, objects[:0] if finding.problem else objects, picture)

    def __call__(self, batch: Mapping[str, Any]) -> Iterator[dict[str, list[bytes]]]:
        """Searches the scenes of one of Ray Data's batches."""
        for searched in self.search(batch["item"].tolist()):
            yield {"searched": [pickle.dumps(searched)]}

    def _tiles(self, finding: Finding, begun: deque[Finding], overviews: dict[str, pictures.Overview]) -> Tiles:
        begun.append(finding)
        uri, preprocessing = finding.scene, self._predictor.preprocessing
        with _noting(finding), open_scene(uri, preprocessing.variable) as scene:
            if storage.suffix(uri) == ".png" and is_own_picture(storage.read_bytes(uri, first=HEAD_BYTES)):
                finding.skipped = "drawn by satdet"
                return
            if self._options.dark_only:
                if not isinstance(scene, ViirsScene):
                    raise InputError(f"{uri} is not a VIIRS granule, so --dark cannot judge it.")
                if scene.dark_share() < MIN_DARK_SHARE:
                    finding.skipped = "not dark and moonless"
                    return
            finding.on_map, finding.footprint, finding.skipped = scene.on_map, footprint(scene), "no valid pixel"
            finding.changes = preprocessing.comparable(scene, self._options.pixel_size)[1]
            if side := self._options.pictured.get(uri):
                overviews[uri] = pictures.Overview(scene.extent, side)
            for tile in self._predictor.drawn(self._predictor.tiles(scene), overviews.get(uri)):
                finding.skipped = None
                yield tile

    def _objects(self, finding: Finding, found: Detections) -> Array:
        if len(found) and not finding.problem and (finding.on_map or self._waves):
            with _noting(finding), open_scene(finding.scene, self._predictor.preprocessing.variable) as scene:
                finding.grounded = (
                    finding.on_map and np.isin(found.labels, self._waves).any().item() and not scene.has_view_angles
                )
                return object_table(scene, found, self._waves, self._options.height_km)
        return object_table(None, found)


@contextmanager
def _noting(finding: Finding) -> Iterator[None]:
    try:
        yield
    except UnreachableError:
        raise
    except InputError as error:
        finding.problem, finding.skipped = str(error), None
