"""MLflow, as a view of what is in storage. Only the driver talks to it, so it never slows a worker."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock

from data_io import storage
from detectors.evaluation.metrics import Figures, Metrics
from ray_jobs.home import Home
from ray_jobs.runs import Description, History, Result, Run

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "satdet"
TOKEN_TAG = "satdet.token"
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow's own defaults block for four minutes when its server is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
}

for name, value in ENVIRONMENT.items():  # MLflow reads some of them as it is imported
    os.environ.setdefault(name, value)


def store_uri(home: Home) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quote(str(home.local_folder / 'mlflow.db'))}"


def has_server() -> bool:
    return not (os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:").startswith("sqlite:")


def serve_ui(home: Home, port: int) -> None:
    """Becomes MLflow's server for the home's store, on loopback."""
    address = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    store = [
        "--backend-store-uri",
        store_uri(home),
        "--no-serve-artifacts",
        "--default-artifact-root",
        _artifacts(home),
    ]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *address, *store])


def _artifacts(home: Home) -> str:
    return (home.local_folder / "mlflow-artifacts").as_uri()


class Tracker:
    def __init__(self, home: Home) -> None:
        from mlflow import MlflowClient  # it takes seconds, so the caller's thread pays for it

        home.local_folder.mkdir(parents=True, exist_ok=True)
        with FileLock(home.local_folder / ".mlflow.lock"):  # processes that create one SQLite store together crash
            self.client: MlflowClient = MlflowClient(store_uri(home))
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                self.experiment = self.client.create_experiment(name, None if has_server() else _artifacts(home))
            else:
                self.experiment = experiment.experiment_id
                if experiment.lifecycle_stage == "deleted":
                    self.client.restore_experiment(self.experiment)

    def sync(self, run: Run, status: str | None = None) -> str | None:
        """Adds what MLflow lacks of a run, and returns its id there. A run with a result is FINISHED."""
        from mlflow.entities import Metric, Param

        description, result, history = run.read(Description), run.read(Result), run.read(History)
        if description is None:
            return None
        client = self.client
        found = client.search_runs([self.experiment], f"tags.`{TOKEN_TAG}` = '{description.token}'", max_results=1)
        view = (
            found[0]
            if found
            else client.create_run(
                self.experiment, _milliseconds(description.started_at), _tags(run, description), description.title
            )
        )
        run_id: str = view.info.run_id
        if view.info.status == "FINISHED":
            return run_id
        if not view.data.params:
            client.log_batch(run_id, params=[Param(key, str(value)) for key, value in description.parameters.items()])

        # A repeated entry has the same time and value, and MLflow stores it once.
        epochs = history.epochs if history else []
        entries = []
        for record in epochs[int(view.data.metrics.get("epoch", 0)) :]:
            values = {
                **{f"loss/{name}": value for name, value in record.losses.items()},
                **_figures("val", record.metrics),
                "lr": record.lr,
                "images_per_second": description.images_per_epoch / record.train_seconds,
                "epoch": record.epoch,
            }
            entries += [Metric(*item, _milliseconds(record.finished_at), record.epoch) for item in values.items()]
        ended = _milliseconds(epochs[-1].finished_at) if epochs else None
        if result and ended:
            entries += [Metric(*item, ended, result.epoch) for item in _figures("result", result.metrics).items()]
        if entries:
            client.log_batch(run_id, entries)
        if result:
            self._log_files(run_id, run.weights, run.picture)
            client.set_terminated(run_id, "FINISHED", ended)
        elif status == "RUNNING":
            client.update_run(run_id, status)
        elif status:
            client.set_terminated(run_id, status)
        return run_id

    def _log_files(self, run_id: str, *uris: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for uri in uris:
                Path(folder, storage.name(uri)).write_bytes(storage.read_bytes(uri))
            self.client.log_artifacts(run_id, folder)


def _tags(run: Run, description: Description) -> dict[str, str]:
    return {
        TOKEN_TAG: description.token,
        "satdet.run": run.uri,
        "satdet.data": description.source,
        "mlflow.source.git.commit": description.commit,
    }


def _figures(prefix: str, metrics: Metrics) -> Mapping[str, float]:
    values = {f"{prefix}/{key}": getattr(metrics, key) for key in (*Figures.model_fields, "confidence")}
    for number, (name, figures) in enumerate(metrics.per_class.items() if len(metrics.per_class) > 1 else ()):
        allowed = re.sub(r"[^\w\- ]", "_", name)[:100]  # the characters that MLflow takes in a name
        label = name if name and allowed == name else f"{allowed}.{number}"
        values |= {f"{prefix}_{key}/{label}": value for key, value in figures}
    return values


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
