"""Prediction: from weights and scenes to boxes in each scene's pixels."""

from __future__ import annotations

import hashlib
import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from data_io import storage
from data_io.preprocessing import Preprocessing
from data_io.scenes.base import Scene
from data_io.tiling import snug_side, tiles
from detectors import boxes as box_ops
from detectors.errors import InputError, validating
from detectors.hardware import Hardware
from detectors.inference.detect import detect
from detectors.inference.seams import merge_tiles
from detectors.structures import Array, Detections, Window
from detectors.weights import Weights
from ray_jobs.background import stepping
from ray_jobs.runs import Run

MAX_WEIGHTS_BYTES = 2**30
SEAM_MARGIN = 16
BATCH_PIXELS = {"cpu": 5 * 640**2, "cuda": 16 * 640**2}


class Tile(NamedTuple):
    """A scene's window, its stretched pixels, and the side of the canvas that the network sees them on."""

    window: Window
    pixels: Array
    side: int


Tiles = Iterable[Tile]


class Framed(NamedTuple):
    """Windows as the network's input: the images, the part of each that its window fills, and each window's size."""

    images: Array
    extents: Sequence[Window]
    sizes: Sequence[Window]


def weights_file(location: str | os.PathLike[str]) -> str:
    """The file itself, or that of a run's folder."""
    uri = storage.locate(location)
    return Run(uri).weights if storage.is_folder(uri) else uri


def read_weights(uri: str) -> bytes:
    return storage.read_whole(uri, MAX_WEIGHTS_BYTES, "weights")


def load_weights(uri: str, sha256: str | None = None) -> Weights:
    data = read_weights(uri)
    if sha256 and hashlib.sha256(data).hexdigest() != sha256:
        raise InputError(f"{uri} changed after the command started. Run the command again.")
    return Weights.from_bytes(data, uri)


class Predictor:
    """Sees a scene as training saw its chips: the same stretch and scale, in windows that are no larger."""

    def __init__(self, weights: Weights, hardware: Hardware | None = None) -> None:
        self.header, self.hardware = weights.header, hardware or Hardware.detect()
        self.preprocessing = Preprocessing(**weights.header.preprocessing)
        self.model = self.hardware.place(weights.model.folded())
        self.overlap = min(math.ceil(self.header.largest_object) + SEAM_MARGIN, self.preprocessing.window // 2)

    @staticmethod
    def load(location: str | os.PathLike[str], hardware: Hardware | None = None) -> Predictor:
        """From a weights file, or from the folder of a run."""
        uri = weights_file(location)
        with validating(uri):
            return Predictor(load_weights(uri), hardware)

    @property
    def classes(self) -> list[str]:
        return self.header.classes

    def predict(self, scene: Scene, confidence: float | None = None) -> Detections:
        """Best first. The default confidence is the one that had the best F1 on validation."""
        [found] = self.stream([self.tiles(scene)], confidence)
        return found

    def tiles(self, scene: Scene, area: Window | None = None) -> Tiles:
        """Read one by one. Those with no valid pixel are left out."""
        area, preprocessing = area or scene.extent, self.preprocessing
        if max(area.width, area.height) > preprocessing.window and not self.header.spec.sees_whole_window():
            preprocessing = preprocessing.narrowed(snug_side(area, preprocessing.window, self.overlap))
        for window in tiles(area, preprocessing.window, self.overlap):
            pixels = scene.read(window)
            if pixels.count():
                yield Tile(window, preprocessing.stretched(pixels, scene.uri), preprocessing.side)

    def stream(self, scenes: Iterable[Tiles], confidence: float | None = None) -> Iterator[Detections]:
        """Each scene's detections, in order. A thread reads the next batch, only while the network runs.

        The network stays on the caller's thread: on another, it would get a second and slower team of OpenMP threads.
        """
        waiting: deque[list[Window]] = deque()
        done: deque[Detections] = deque()
        with stepping(self._batches(scenes, waiting)) as read_next:
            upcoming = read_next()
            while True:
                batch = upcoming.result()
                while waiting and len(waiting[0]) <= len(done):
                    yield merge_tiles({window: done.popleft() for window in waiting.popleft()}, self.overlap)
                if batch is None:
                    return
                upcoming = read_next()
                done.extend(self._detect(batch, confidence))

    def _batches(self, scenes: Iterable[Tiles], read: deque[list[Window]]) -> Generator[Framed]:
        """They run across scenes. A scene's windows join `read` once it has no more."""
        batch: list[Tile] = []
        for scene in scenes:
            windows = []
            for tile in scene:
                full = (len(batch) + 1) * tile.side**2 > BATCH_PIXELS[self.hardware.kind]
                if batch and (full or tile.side != batch[0].side):
                    yield self._framed([each.pixels for each in batch], batch[0].side)
                    batch = []
                windows.append(tile.window)
                batch.append(tile)
            read.append(windows)
        if batch:
            yield self._framed([each.pixels for each in batch], batch[0].side)

    def detect_windows(
        self, stretched: Sequence[Array], confidence: float | None = None, side: int | None = None
    ) -> list[Detections]:
        """Boxes in each window's own pixels."""
        return self._detect(self._framed(stretched, side), confidence)

    def _framed(self, stretched: Sequence[Array], side: int | None) -> Framed:
        return Framed(*self.preprocessing.framed(stretched, side), [Window.around(pixels) for pixels in stretched])

    def _detect(self, batch: Framed, confidence: float | None) -> list[Detections]:
        confidence = self.header.confidence if confidence is None else confidence
        results = detect(self.model, self.hardware, batch.images, batch.extents, confidence, self.header.nms_iou)
        return [
            Detections(box_ops.move(found.boxes, extent, size), found.scores, found.labels)
            for found, extent, size in zip(results, batch.extents, batch.sizes, strict=True)
        ]
