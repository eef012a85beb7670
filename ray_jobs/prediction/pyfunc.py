"""What MLflow calls to load a run as a model."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas

from data_io import storage, writers
from data_io.findings import AIRGLOW_KM, listed
from detectors.errors import InputError
from ray_jobs.prediction.archive import wave_classes
from ray_jobs.prediction.predictor import load_weights
from ray_jobs.prediction.scenes import PredictionJob, PredictionSettings


class SceneModel:
    def __init__(self, path: str) -> None:
        weights = load_weights(path)
        self._classes = weights.header.classes
        waves = wave_classes(self._classes)
        self._job = PredictionJob(PredictionSettings(weights, None, waves, AIRGLOW_KM, dark_only=False, pictured={}))

    def predict(self, model_input: Any, params: None = None) -> pandas.DataFrame:
        """Takes scenes' locations, and returns a row for each detection
        with the columns of `predict`'s CSV.
        """
        rows = []
        for finding, objects, _ in self._job.search([storage.locate(str(each)) for each in np.ravel(model_input)]):
            if finding.problem:
                raise InputError(finding.problem)
            rows += [(finding.scene, found) for found in listed(objects, self._classes)]
        return writers.to_frame(rows)


def _load_pyfunc(path: str) -> SceneModel:
    return SceneModel(path)
