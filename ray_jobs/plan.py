"""An experiment with nothing left open, and the name that its content gives it."""

from __future__ import annotations

import ast
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from data_io.dataset import Dataset
from data_io.preprocessing import Preprocessing
from detectors.build import build_model
from detectors.hardware import Hardware
from detectors.spec import ModelSpec
from ray_jobs.experiment import Recipe
from ray_jobs.home import digest

PACKAGES = ("data_io", "detectors", "ray_jobs")
TRAINING_MODULES = ("data_io.loader", "detectors.training.trainer")
UNFOLLOWED_MODULES = ("ray_jobs.worker",)
"""Hashed without what they import, which includes every model."""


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

    def name(self) -> str:
        """Only the code that this model uses counts, so adding a model or a field renames no run.

        The builder and the spec's defaults count through the structure of the network that they give.
        """
        with torch.device("meta"):
            network = build_model(self.model, self.preprocessing.bands, len(self.dataset.manifest.classes))
        modules = _with_imports({*TRAINING_MODULES, *(type(layer).__module__ for layer in network.modules())})
        return digest(
            self.model.model_dump(exclude_defaults=True),
            repr(network),
            {key: value for key, value in self.parameters().items() if not key.startswith("model.")},
            {module: ast.unparse(_syntax(module)) for module in (*modules, *UNFOLLOWED_MODULES)},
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
        }


def _with_imports(modules: Iterable[str]) -> set[str]:
    """Those of the modules that are satdet's, and all of satdet's that they import."""
    found, waiting = set[str](), list(modules)
    while waiting:
        module = waiting.pop()
        if module in found or _path(module) is None:
            continue
        found.add(module)
        for node in ast.walk(_syntax(module)):
            if isinstance(node, ast.Import):
                waiting += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module:
                waiting += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return found


def _path(module: str) -> Path | None:
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package) if package in PACKAGES else None
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).parent.joinpath(*parts).with_suffix(".py")
    return path if path.is_file() else None


@cache
def _syntax(module: str) -> ast.Module:
    """Without comments or formatting, which change no result."""
    path = _path(module)
    assert path is not None
    return ast.parse(path.read_bytes())
