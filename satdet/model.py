"""Trained weights, ready to predict."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from data_io import pictures, storage
from data_io.findings import object_table
from data_io.scenes.array import ArrayScene
from data_io.scenes.base import Scene
from data_io.scenes.opening import open_scene
from detectors.errors import InputError
from detectors.hardware import Hardware
from ray_jobs.imports import import_files
from ray_jobs.prediction.archive import PICTURE_SIDE, wave_classes
from ray_jobs.prediction.predictor import Predictor
from satdet.detections import Detections
from satdet.jobs import Location


def load(weights: Location, *, device: Literal["cpu", "cuda"] | None = None, imports: Sequence[Location] = ()) -> Model:
    """Loads a weights file, or that of a run's folder.

    `imports` are the files that register its own parts, if any.
    """
    import_files(imports)
    return Model(Predictor.load(weights, Hardware.detect(device)))


class Model:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    @property
    def classes(self) -> list[str]:
        return self._predictor.classes

    @property
    def confidence(self) -> float:
        """The score that had the best F1 on validation, which is the default for `predict`."""
        return self._predictor.header.confidence

    def predict(
        self, scene: Location | ArrayLike, *, confidence: float | None = None, pixel_size: float | None = None
    ) -> Detections:
        """Finds the objects in one scene of any size, the best first.

        An array is (height, width), with any bands first or last, in the training's order and
        units. `pixel_size` is in metres, for a scene that doesn't give its own.
        """
        if confidence is not None and not 0 <= confidence <= 1:
            raise InputError(f"confidence must be from 0 to 1, and not {confidence}.")
        predictor = self._predictor.at_pixel_size(pixel_size)
        preprocessing, classes = predictor.preprocessing, self.classes
        opening: AbstractContextManager[Scene]
        if not isinstance(scene, str | os.PathLike):
            opening = nullcontext(ArrayScene(np.asanyarray(scene), preprocessing.bands))
        elif storage.is_folder(storage.locate(scene)):
            raise InputError(f"{scene} is a folder. Pass one scene at a time, or use `satdet predict`.")
        else:
            opening = open_scene(scene, preprocessing.variable)
        with opening as opened:
            overview = pictures.Overview(opened.extent, PICTURE_SIDE)
            [found] = predictor.stream([predictor.drawn(predictor.tiles(opened), overview)], confidence)
            waves = [classes.index(name) for name in wave_classes(classes)]
            return Detections(opened.uri, classes, object_table(opened, found, waves), overview, opened.on_map)

    def __repr__(self) -> str:
        spec = self._predictor.header.spec
        return f"<satdet.Model: {spec.family} at scale {spec.scale}, for {', '.join(self.classes)}>"
