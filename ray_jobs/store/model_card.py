"""The files that make a run's artifacts a model that MLflow can load."""

from __future__ import annotations

import json
import platform
from importlib.metadata import version

from data_io import storage
from data_io.writers import BOX
from ray_jobs.store.runs import Run

REQUIRED = ("mlflow", "torch", "torchvision", "numpy", "rasterio")
"""What decides a model's output. satdet itself is in no index, so it can't be listed."""


def requirements() -> str:
    return "".join(f"{name}=={version(name)}\n" for name in REQUIRED)


def model_card(run_id: str, run: Run) -> dict[str, object]:
    """The MLmodel file."""
    flavour = {"loader_module": "ray_jobs.prediction.pyfunc", "data": storage.name(run.weights)}
    flavours = {"python_function": {**flavour, "python_version": platform.python_version()}}
    columns = {"scene": "string", "class": "string", **dict.fromkeys(("score", *BOX), "double")}
    outputs = [{"type": kind, "name": name, "required": True} for name, kind in columns.items()]
    signature = {"inputs": json.dumps([{"type": "string", "required": True}]), "outputs": json.dumps(outputs)}
    return {"run_id": run_id, "flavors": flavours, "signature": signature}
