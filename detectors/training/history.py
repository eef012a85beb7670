"""What is kept about each epoch."""

from __future__ import annotations

from pydantic import BaseModel

from detectors.evaluation.metrics import Metrics


class EpochRecord(BaseModel):
    """Epochs count from 1. `metrics` are the averaged weights' on the validation split.

    `capture_failure` says why a GPU ran the steps eagerly, if it did.
    """

    epoch: int
    losses: dict[str, float]
    lr: float
    metrics: Metrics
    train_seconds: float
    validation_seconds: float
    finished_at: float
    capture_failure: str | None = None
