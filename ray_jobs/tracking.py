"""MLflow, as a view of what is in storage.

Only the driver talks to it, so it never slows a worker.
"""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from filelock import FileLock

from data_io import storage
from data_io.digests import digest
from detectors.errors import InputError
from detectors.evaluation.metrics import Metrics, Scores
from ray_jobs.store.home import Home
from ray_jobs.store.model_card import model_card, requirements
from ray_jobs.store.runs import Description, History, Result, Run
from ray_jobs.terminal import printable, say

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import DatasetInput
    from mlflow.entities import Run as MlflowRun


MAX_NOTE, MAX_NAME = 8000, 250
NOTE_TAG = "mlflow.note.content"
EXPERIMENT = "satdet"
STORE = "mlflow.db"
REFUSED_HOST = "Invalid Host header"
TOKEN_TAG = "satdet.token"
KIND = {"mlflow.experimentKind": "custom_model_development"}
"""Without this tag the UI opens on its pages for language models."""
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
    return os.environ.get("MLFLOW_TRACKING_URI") or _sqlite_uri(home.local_folder / STORE)


def _sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def _create_store(path: Path) -> None:
    """MLflow makes its tables one by one,
    and can never open a store that was interrupted in that.
    """
    from mlflow import MlflowClient

    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            MlflowClient(_sqlite_uri(Path(folder, STORE)))
            storage.write_bytes(str(path), Path(folder, STORE).read_bytes())


def has_server() -> bool:
    return not (os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:").startswith("sqlite:")


def where_to_compare() -> str:
    return "Compare runs in the MLflow server's UI." if has_server() else "Compare runs with `satdet ui`."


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


class Membership(NamedTuple):
    """A run's place in a sweep. `parent` is the sweep's id in MLflow."""

    parent: str
    sweep: str
    variant: str


class Tracker:
    def __init__(self, home: Home) -> None:
        from mlflow import MlflowClient  # it takes seconds, so the caller's thread pays for it

        home.local_folder.mkdir(parents=True, exist_ok=True)
        with FileLock(home.local_folder / ".mlflow.lock"):  # processes that create one SQLite store together crash
            if not os.environ.get("MLFLOW_TRACKING_URI"):
                _create_store(home.local_folder / STORE)
            self.client: MlflowClient = MlflowClient(store_uri(home))
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                self.experiment = self.client.create_experiment(name, None if has_server() else _artifacts(home), KIND)
            else:
                self.experiment = experiment.experiment_id
                if experiment.lifecycle_stage == "deleted":
                    self.client.restore_experiment(self.experiment)

    def sync(self, run: Run, status: str | None = None, membership: Membership | None = None) -> str | None:
        """Adds what MLflow lacks of a run, and returns its id there.

        A run with a result is FINISHED.

        An MLflow run has one parent, so a run that several sweeps share shows once under each.
        """
        from mlflow.entities import Metric, Param

        if (description := run.read(Description)) is None:
            return None
        client, tags, parameters = self.client, _tags(run, description), description.parameters
        if description.settings:
            parameters = {"model": parameters["model"], **description.settings}
        is_named = description.identity and not run.name.startswith(description.identity)
        token, title = description.token, run.name if is_named else description.title
        if membership:
            parent, sweep, variant = membership
            token, title = digest(token, parent, variant), f"{variant} seed {parameters['seed']}"
            tags |= {"mlflow.parentRunId": parent, "sweep": sweep, "variant": variant}
            parameters = parameters | {"variant": variant}
        view = self._view(token, title, description.started_at, tags)
        run_id: str = view.info.run_id
        if view.info.status == "FINISHED":
            return run_id
        if not view.data.params:
            client.log_batch(run_id, params=[Param(key, str(value)) for key, value in parameters.items()])
            client.log_inputs(run_id, [_data_set(description)])
        result, history = run.read(Result), run.read(History)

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
            values = {**_figures("result", result.metrics), "result/epoch": result.epoch}
            entries += [Metric(*item, ended, 0) for item in values.items()]  # at step 0, the UI compares them as bars
        if entries:
            client.log_batch(run_id, entries)
        if result:
            client.log_dict(run_id, model_card(run_id, run), "MLmodel")
            client.log_text(run_id, requirements(), "requirements.txt")
            self._log_files(run_id, run.weights, run.picture)
            client.set_terminated(run_id, "FINISHED", ended)
        elif status == "RUNNING":
            client.update_run(run_id, status)
        elif status:
            if status == "FAILED":
                self._log_files(run_id, *(uri for uri in storage.children(run.logs) if uri.endswith(".log")))
            client.set_terminated(run_id, status)
        return run_id

    def open_sweep(self, token: str, name: str, title: str, started_at: float, uri: str) -> str:
        """The id of a sweep's parent run."""
        return str(
            self._view(
                token, title, started_at, {"satdet.sweep": uri, "satdet.name": name, **_source("sweep")}
            ).info.run_id
        )

    def close_sweep(
        self, run_id: str, status: str | None, report: str | None = None, files: Sequence[str] = ()
    ) -> None:
        """Gives a sweep's parent run its report and its final status.

        `report` is plain text in columns. MLflow would not pad a Markdown table's cells.
        """
        if report:
            self.client.set_tag(run_id, NOTE_TAG, _code_block(report, "The rest is in report.md, under Artifacts."))
            self._log_files(run_id, *files)
        if status and status != self.client.get_run(run_id).info.status:  # or its end would move to now
            self.client.set_terminated(run_id, status)

    def _view(self, token: str, title: str, started_at: float, tags: Mapping[str, str]) -> MlflowRun:
        """The MLflow run with this token.

        If two commands made one at the same moment, both keep the same.
        """
        query = f"tags.`{TOKEN_TAG}` = '{token}'"
        if not (found := self.client.search_runs([self.experiment], query)):
            self.client.create_run(
                self.experiment, _milliseconds(started_at), {TOKEN_TAG: token, **tags}, title[:MAX_NAME]
            )
            found = self.client.search_runs([self.experiment], query)
        kept, *doubles = sorted(found, key=lambda view: (view.info.status != "FINISHED", view.info.run_id))
        for double in doubles:
            self.client.delete_run(double.info.run_id)
        return kept

    def _log_files(self, run_id: str, *uris: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for uri in uris:
                Path(folder, storage.name(uri)).write_bytes(storage.read_bytes(uri))
            self.client.log_artifacts(run_id, folder)


@contextmanager
def using_store(home: Home) -> Iterator[Tracker]:
    """Opens the embedded store for a command that needs it,
    and reports its failure as the user's to fix.
    """
    try:
        yield Tracker(home)
    except InputError:
        raise
    except Exception as error:  # whatever MLflow or its database raises
        fix = (
            "Check its folder's permissions and free space."
            if isinstance(error, OSError)
            else "If it is damaged, move it away, and the same command fills a new one from the runs."
        )
        raise InputError(f"Cannot use MLflow's store {store_uri(home)} ({_first_line(error)}). {fix}") from None


class BackgroundTracker:
    """Works on MLflow from a thread of its own.

    A failure there is reported once and stops nothing.
    """

    def __init__(self, home: Home, enabled: bool = True) -> None:
        self._home, self._enabled, self._warned = home, enabled, False
        self._tracker: Tracker | None = None
        self._thread = ThreadPoolExecutor(1)
        self._latest: Future[object] = Future()

    def update(self, work: Callable[[Tracker], object]) -> None:
        """Queues work on MLflow, in place of any that has not begun."""
        self._latest.cancel()
        self._latest = self._thread.submit(self._attempt, work)

    def close[Answer](self, work: Callable[[Tracker], Answer]) -> Answer | None:
        """Does the last piece of work, and waits for it."""
        self._thread.shutdown(cancel_futures=True)
        return self._attempt(work)

    def _attempt[Answer](self, work: Callable[[Tracker], Answer]) -> Answer | None:
        if not self._enabled:
            return None
        try:
            self._tracker = self._tracker or Tracker(self._home)
            return work(self._tracker)
        except Exception as error:  # whatever MLflow, its database or its HTTP client raises
            if not self._warned:
                fix = "Add its address to the server's --allowed-hosts. " * (REFUSED_HOST in str(error))
                say(f"MLflow is not recording ({_first_line(error)}). {fix}The same command fills it in later.")
            self._warned = True
            return None


def _first_line(error: Exception) -> str:
    return printable(error).partition("\n")[0][:300]


def _tags(run: Run, description: Description) -> dict[str, str]:
    tags = {"satdet.run": run.uri, "satdet.data": description.source, **_source("train")}
    tags |= {
        "satdet.fingerprint": description.parameters["data.fingerprint"],
        "mlflow.source.git.commit": description.commit,
    }
    if command := description.command:
        tags[NOTE_TAG] = _code_block(command, "The whole command is in the run's description.json.")
        tags |= {"satdet.command": command} if len(command) <= MAX_NOTE else {}
    return tags


def _source(command: str) -> dict[str, str]:
    return {"mlflow.source.name": f"satdet {command}", "mlflow.source.type": "LOCAL"}


def _data_set(description: Description) -> DatasetInput:
    from mlflow.entities import Dataset, DatasetInput

    source = description.source
    name = storage.name(storage.parent(source) if storage.suffix(source) in (".yaml", ".yml") else source)
    kind = "local" if storage.is_local(source) else source.partition(":")[0]
    return DatasetInput(
        Dataset(name[:MAX_NAME], description.parameters["data.fingerprint"], kind, json.dumps({"uri": source}))
    )


def _code_block(text: str, notice: str) -> str:
    """Markdown that shows the text as it is.

    If that is too long for MLflow, it ends with `notice`.
    """
    room = MAX_NOTE - len(notice) - 10
    block = "".join(f"    {line}\n" for line in printable(text).splitlines())
    return block if len(block) <= MAX_NOTE else f"{block[:room].rpartition(chr(10))[0] or block[:room]}\n\n{notice}"


def _figures(prefix: str, metrics: Metrics) -> Mapping[str, float]:
    values = {f"{prefix}/{key}": getattr(metrics, key) for key in (*Scores.model_fields, "confidence")}
    for number, (name, figures) in enumerate(metrics.per_class.items() if len(metrics.per_class) > 1 else ()):
        allowed = re.sub(r"[^\w\- ]", "_", name)[:100]  # the characters that MLflow takes in a name
        label = name if name and allowed == name else f"{allowed}.{number}"
        values |= {f"{prefix}_{key}/{label}": value for key, value in figures}
    return values


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
