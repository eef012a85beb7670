"""Train and run object detectors for satellite imagery.

    import satdet

    run = satdet.train("dcff", "airports/data.yaml", epochs=30)
    found = satdet.load(run.weights).predict("scene.tif")

Each name is imported when it is first used, so importing this module loads no torch or Ray.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from detectors.errors import InputError, RunError
from detectors.registry import register

if TYPE_CHECKING:
    from satdet.detections import Detections
    from satdet.jobs import evaluate, runs, sweep, train
    from satdet.model import Model, load

__all__ = ["Detections", "InputError", "Model", "RunError", "evaluate", "load", "register", "runs", "sweep", "train"]

_MODULES = {"Detections": "detections", "Model": "model", "load": "model"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'satdet' has no attribute {name!r}")
    return getattr(import_module(f"satdet.{_MODULES.get(name, 'jobs')}"), name)


def __dir__() -> list[str]:
    return __all__
