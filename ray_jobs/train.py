"""The driver of one training: prepares the data, names the run, starts its ranks and follows them."""

from __future__ import annotations

import os
import subprocess
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import torch
from pydantic import BaseModel

from data_io import storage
from detectors.errors import InputError
from detectors.evaluation.metrics import Metrics
from ray_jobs.datasets import dataset_for_training
from ray_jobs.experiment import Experiment
from ray_jobs.home import Home
from ray_jobs.machines import Machines, cluster_address
from ray_jobs.monitor import Monitor, TrackedRun
from ray_jobs.plan import Plan
from ray_jobs.runs import Description, Result, Run
from ray_jobs.terminal import say


class Outcome(BaseModel):
    """`metrics` are those of `weights`, which are from `epoch`, on `split`. `seconds` is this call's wall time."""

    run: str
    weights: str
    picture: str
    mlflow_run_id: str | None
    resumed_from_epoch: int
    seconds: float
    images_per_second: float
    epoch: int
    split: str
    metrics: Metrics


def train(
    experiment: Experiment,
    data: str | os.PathLike[str],
    home: str | os.PathLike[str] | None = None,
    *,
    in_process: bool = False,
    track: bool = True,
) -> Outcome:
    """Trains, resumes, or returns a finished run at once. `in_process` needs no Ray, and `track=False` no MLflow."""
    started, place = time.perf_counter(), Home.at(home)
    on_cluster = not in_process and cluster_address() is not None
    if in_process and (experiment.workers or 1) > 1:
        raise InputError(f"--in-process runs one worker. Leave it out to use workers={experiment.workers}.")
    with ExitStack() as stack:
        if on_cluster:
            from ray_jobs import cluster

            stack.enter_context(cluster.connection())
            cluster.require_shared(place.uri, storage.locate(data))
            machines = cluster.cluster_machines(experiment)
        else:
            machines = Machines.local(experiment)
        workers = 1 if in_process else machines.workers(experiment)
        dataset = dataset_for_training(os.fspath(data), experiment.data, place, on_cluster)
        preprocessing = dataset.preprocessing(experiment.data.resize)
        plan = Plan(
            experiment.model, experiment.recipe, dataset, preprocessing, experiment.seed, workers, machines.hardware
        )
        run = place.run(plan.name())
        if run.read(Description) is None:
            run.write(_describe(experiment, plan))
        tracked = TrackedRun(place, run) if track else None
        was_done = run.read(Result) is not None and storage.exists(run.weights)
        if was_done:
            say(f"Run {run.name} is already done.")
        else:
            say(f"Run {run.name}: {workers} {plan.hardware.kind} worker(s), {plan.hardware.precision}.")
            with Monitor(run, plan.recipe.epochs, tracked):
                _launch(plan, run, machines, on_cluster)
    if tracked:
        tracked.close()
    result = run.read(Result)
    assert result is not None
    return Outcome(
        run=run.uri,
        weights=run.weights,
        picture=run.picture,
        mlflow_run_id=tracked.run_id if tracked else None,
        resumed_from_epoch=plan.recipe.epochs if was_done else result.resumed_from_epoch,
        seconds=time.perf_counter() - started,
        **result.model_dump(include={"images_per_second", "epoch", "split", "metrics"}),
    )


def _launch(plan: Plan, run: Run, machines: Machines, on_cluster: bool) -> None:
    if plan.workers == 1 and not on_cluster:  # Ray would add nothing but its start-up time
        from ray_jobs.worker import train_rank

        train_rank(plan, run, min(machines.cores[0], torch.get_num_threads()))  # torch heeds OMP_NUM_THREADS
    else:
        from ray_jobs.distributed import train_on_ray

        train_on_ray(plan, run, machines.cores_per_worker(plan.workers))


def _describe(experiment: Experiment, plan: Plan) -> Description:
    return Description(
        token=uuid.uuid4().hex,
        title=f"{experiment.name} ({plan.model.scale}) seed {plan.seed}",
        started_at=time.time(),
        commit=_commit(),
        source=plan.dataset.manifest.source,
        images_per_epoch=plan.dataset.manifest.splits["train"].chips,
        parameters={
            "model": experiment.name,
            "recipe": experiment.recipe_name,
            "data.split_seed": plan.dataset.manifest.settings.split_seed,
            **plan.parameters(),
        },
    )


def _commit() -> str:
    """Of the checkout that this code runs from. An installed copy has none, whatever repository it lies in."""
    checkout = Path(__file__).parents[1]
    if not (checkout / ".git").exists():
        return "unknown"
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
