"""An experiment with nothing left open, and the name that its content gives it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from data_io.dataset import Dataset
from data_io.digests import digest
from data_io.preprocessing import Preprocessing
from data_io.sampling import Amounts
from detectors.hardware import Hardware
from detectors.spec import ModelSpec
from detectors.user_parts import UserParts
from ray_jobs.experiment import Recipe
from ray_jobs.training.release import TRAINING_VERSION, edited_code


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
    parts: UserParts = field(default_factory=UserParts, compare=False)

    def amounts(self) -> Amounts:
        assert self.recipe.batch and self.recipe.full_size_batch, "the planner has settled them"
        return Amounts(self.recipe.epochs, self.recipe.batch, self.recipe.full_size_batch)

    def name(self) -> str:
        """A hash of the settings, the data, the user's parts,
        and the training's version or else its edited code.
        """
        settings = {key: value for key, value in self.parameters().items() if not key.startswith("model.")}
        # What is at its default is left out, so that a release that adds a setting renames no run.
        declared = (
            self.model.model_dump(exclude_defaults=True),
            {key: value for key, value in settings.items() if value},
        )
        return digest(declared, self.parts.digest, TRAINING_VERSION, edited_code())

    def parameters(self) -> dict[str, Any]:
        """The values that a resumed run must share with the run that it continues."""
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
