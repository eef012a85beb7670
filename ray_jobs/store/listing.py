"""The runs of a home, as `satdet runs` lists them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from pydantic import BaseModel

from detectors.evaluation.metrics import Metrics
from ray_jobs.store.home import Home
from ray_jobs.store.lease import is_held
from ray_jobs.store.runs import Description, Failure, History, Result, Run


class ListedRun(BaseModel):
    """One row of `satdet runs`. Until the run is done, `metrics` are those of its latest epoch."""

    name: str
    model: str
    data: str
    state: Literal["done", "running", "failed", "stopped"]
    epochs: int
    metrics: Metrics | None
    started_at: float
    run: str
    command: str | None
    failure: str | None


def list_runs(home: Home) -> list[ListedRun]:
    """The oldest first."""
    with ThreadPoolExecutor(32) as pool:
        return sorted(filter(None, pool.map(_listed, home.runs())), key=lambda each: each.started_at)


def _listed(run: Run) -> ListedRun | None:
    if (description := run.read(Description)) is None:
        return None
    result, history = run.read(Result), run.read(History)
    epochs, failure = history.epochs if history else [], None if result else run.read(Failure)
    return ListedRun(
        name=run.name,
        model=description.title,
        data=description.source,
        state="done" if result else "running" if is_held(run) else "failed" if failure else "stopped",
        epochs=len(epochs),
        metrics=result.metrics if result else epochs[-1].metrics if epochs else None,
        started_at=description.started_at,
        run=run.uri,
        command=description.command,
        failure=failure.message if failure else None,
    )
