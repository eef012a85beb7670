"""Prediction: from weights and scenes to boxes in each scene's pixels."""

from __future__ import annotations

import copy
import hashlib
import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from data_io import pictures, storage
from data_io.preprocessing import Preprocessing
from data_io.scenes.base import RawPixels, Scene
from data_io.stretch import band_statistics
from data_io.tiling import snug_side, tiles
from detectors import boxes as box_ops
from detectors.build import sees_whole_window
from detectors.errors import InputError, validating
from detectors.hardware import Hardware
from detectors.inference.detect import detect
from detectors.inference.seams import merge_tiles
from detectors.structures import Array, Detections, Truth, Window
from detectors.weights import Weights
from ray_jobs.background import prefetching
from ray_jobs.store.runs import Run

MAX_WEIGHTS_BYTES = 2**30
SEAM_MARGIN = 16
BATCH_PIXELS = {"cpu": 5 * 640**2, "cuda": 16 * 640**2}


class Tile(NamedTuple):
    """A window, its stretched pixels, and the side of the canvas that the network sees them on.

    The window is in the pixels of `grid`, which is the scene's `extent` unless the scene was
    resampled.
    """

    window: Window
    pixels: Array
    side: int
    grid: Window
    extent: Window

    @property
    def in_scene(self) -> Window:
        return box_ops.move_window(self.window, self.grid, self.extent)


Tiles = Iterable[Tile]


class Framed(NamedTuple):
    """Windows as the network's input: the images, the part of each that its window fills,
    and each window's size.
    """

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
    """Sees a scene as training saw its chips: the same bands,
    pixel size and stretch, in windows that are no larger.
    """

    def __init__(self, weights: Weights, hardware: Hardware | None = None) -> None:
        self.header, self.hardware, self.trained_on = weights.header, hardware or Hardware.detect(), weights.scenes
        self.preprocessing = Preprocessing(**weights.header.preprocessing)
        self.pixel_size: float | None = None
        self._needs_whole_window = sees_whole_window(self.header.spec)
        self.model = self.hardware.place(weights.model.folded())
        self.overlap = min(math.ceil(self.header.largest_object) + SEAM_MARGIN, self.preprocessing.window // 2)

    @staticmethod
    def load(location: str | os.PathLike[str], hardware: Hardware | None = None) -> Predictor:
        """Loads a weights file, or that of a run's folder."""
        uri = weights_file(location)
        with validating(uri):
            return Predictor(load_weights(uri), hardware)

    @property
    def classes(self) -> list[str]:
        return self.header.classes

    def at_pixel_size(self, metres: float | None) -> Predictor:
        """The same model for scenes whose pixels have this size, whatever their files say."""
        if metres and not (self.preprocessing.imagery and self.preprocessing.imagery.finest):
            raise InputError("A pixel size has no effect: these weights don't know theirs. Train with data.pixel_size.")
        twin = copy.copy(self)
        twin.pixel_size = metres
        return twin

    def drawn(self, tiles: Tiles, overview: pictures.Overview | None) -> Tiles:
        """Passes the tiles on, and adds each to the overview."""
        for tile in tiles:
            if overview:
                overview.add(tile.in_scene, pictures.as_image(tile.pixels, self.preprocessing.stretch))
            yield tile

    def predict(self, scene: Scene, confidence: float | None = None) -> Detections:
        """Best first. The default confidence is the one that had the best F1 on validation."""
        [found] = self.stream([self.tiles(scene)], confidence)
        return found

    def tiles(self, scene: Scene, area: Window | None = None) -> Tiles:
        """Read one by one. Those with no valid pixel are left out."""
        view, preprocessing = self.preprocessing.comparable(scene, self.pixel_size)[0], self.preprocessing
        area = box_ops.move_window(area, scene.extent, view.extent) if area else view.extent
        if max(area.width, area.height) > preprocessing.window and not self._needs_whole_window:
            preprocessing = preprocessing.narrowed(snug_side(area, preprocessing.window, self.overlap))
        for window, pixels in self._in_range(view, tiles(area, preprocessing.window, self.overlap)):
            yield Tile(
                window, preprocessing.stretched(pixels, scene.uri), preprocessing.side, view.extent, scene.extent
            )

    def _in_range(self, scene: Scene, windows: Sequence[Window]) -> Iterator[tuple[Window, RawPixels]]:
        """Refuses a scene of which the stretch flattens every window.

        One of cloud or open water may well be flat.
        """
        stretch, held_back, flat = self.preprocessing.stretch, list[Window](), None
        proven = stretch.kind != "linear" or self.preprocessing.imagery is None
        for window in windows:
            if not (pixels := scene.read(window)).count():
                continue
            if not proven:
                self.preprocessing.require_kind(pixels, scene.uri)
                statistics = band_statistics(pixels, Truth.join([]))
                flat = statistics if stretch.flattens(statistics) else flat
                proven = flat is not statistics and bool((statistics[:, 1] > statistics[:, 0]).any())
            if proven:
                yield window, pixels
            else:
                held_back.append(window)
        if flat is not None and not proven:
            raise InputError(
                f"{scene.uri} has values from {np.nanmin(flat[:, 0]):.4g} to {np.nanmax(flat[:, 1]):.4g}, but the "
                f"model learned {min(stretch.low):.4g} to {max(stretch.high):.4g}, so it would see nothing. If those "
                "are other units, record the conversion in the file, as `gdal_edit -scale S -offset O` does."
            )
        yield from ((window, scene.read(window)) for window in held_back)

    def stream(self, scenes: Iterable[Tiles], confidence: float | None = None) -> Iterator[Detections]:
        """Each scene's detections, in order.

        A thread reads the next batch, only while the network runs.

        The network stays on the caller's thread: on another, it would get a second and slower team
        of OpenMP threads.
        """
        waiting: deque[list[Tile]] = deque()
        done: deque[Detections] = deque()
        with prefetching(self._batches(scenes, waiting)) as read_next:
            upcoming = read_next()
            while True:
                batch = upcoming.result()
                while waiting and len(waiting[0]) <= len(done):
                    yield self._merged(waiting.popleft(), done)
                if batch is None:
                    return
                upcoming = read_next()
                done.extend(self._detect(batch, confidence))

    def _merged(self, scene: Sequence[Tile], done: deque[Detections]) -> Detections:
        found = merge_tiles({tile.window: done.popleft() for tile in scene}, self.overlap)
        if scene and scene[0].grid != scene[0].extent:
            return Detections(box_ops.move(found.boxes, scene[0].grid, scene[0].extent), found.scores, found.labels)
        return found

    def _batches(self, scenes: Iterable[Tiles], read: deque[list[Tile]]) -> Generator[Framed]:
        """Yields batches, which may span scenes.

        A scene's tiles join `read`, without their pixels, after its last one.
        """
        batch: list[Tile] = []
        for scene in scenes:
            windows = []
            for tile in scene:
                full = (len(batch) + 1) * tile.side**2 > BATCH_PIXELS[self.hardware.kind]
                if batch and (full or tile.side != batch[0].side):
                    yield self._framed([each.pixels for each in batch], batch[0].side)
                    batch = []
                windows.append(tile._replace(pixels=np.zeros(0)))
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
