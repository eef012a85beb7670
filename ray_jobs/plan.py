"""An experiment with nothing left open, and the name that its content gives it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from data_io.dataset import Dataset
from data_io.digests import code_digest, digest
from data_io.preprocessing import Preprocessing
from data_io.sampling import Amounts
from detectors.build import build_model
from detectors.hardware import Hardware
from detectors.spec import ModelSpec
from ray_jobs.experiment import Recipe

TRAINING_MODULES = ("data_io.loader", "detectors.training.trainer")


@dataclass(frozen=True)
class Start:
    """Weights to fine-tune."""

    uri: str
    sha256: str


@dataclass(frozen=True)
class Plan:
    """Everything that shapes a run's result."""

    model: ModelSpec
    recipe: Recipe
    dataset: Dataset
    preprocessing: Preprocessing
    seed: int
    workers: int
    hardware: Hardware
    sync_norm: bool = False
    start: Start | None = None
    compile: bool = False

    def amounts(self) -> Amounts:
        assert self.recipe.batch and self.recipe.full_size_batch, "the planner has settled them"
        return Amounts(self.recipe.epochs, self.recipe.batch, self.recipe.full_size_batch)

    def name(self) -> str:
        """Only the code that this model uses counts, so adding a model or a field renames no run.

        The builder and the spec's defaults count through the structure of the network that they give.
        """
        structure, layers = _structure(self.model, self.preprocessing.bands, len(self.dataset.manifest.classes))
        return digest(
            self.model.model_dump(exclude_defaults=True),
            structure,
            {key: value for key, value in self.parameters().items() if not key.startswith("model.")},
            code_digest(*TRAINING_MODULES, *layers),
            code_digest("detectors.transfer", follow_imports=False) if self.start else None,
            code_digest("ray_jobs.worker", follow_imports=False),  # it imports every model
        )

    def parameters(self) -> dict[str, Any]:
        return {
            **{f"model.{key}": value for key, value in self.model.model_dump(mode="json").items()},
            **{f"recipe.{key}": value for key, value in self.recipe.model_dump(mode="json").items()},
            "data.fingerprint": self.dataset.fingerprint,
            "data.tile": self.preprocessing.window,
            "data.resize": round(self.preprocessing.window * self.preprocessing.scale),
            "seed": self.seed,
            "workers": self.workers,
            "device": self.hardware.kind,
            "precision": self.hardware.precision,
            "sync_norm": self.sync_norm,
            "compile": self.compile,
            "init": self.start.sha256[:16] if self.start else None,
        }


@cache
def _structure(spec: ModelSpec, bands: int, classes: int) -> tuple[str, list[str]]:
    """The network as text, and the modules that its layers come from."""
    with torch.device("meta"):
        network = build_model(spec, bands, classes)
    return repr(network), sorted({type(layer).__module__ for layer in network.modules()})
