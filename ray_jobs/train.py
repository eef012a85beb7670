"""The driver of one training: prepares the data, names the run,
starts its ranks and follows them.
"""

from __future__ import annotations

import os
import time
from dataclasses import replace
from functools import partial

import torch
from pydantic import BaseModel

from data_io import storage
from detectors.errors import InputError
from detectors.evaluation.metrics import Metrics
from ray_jobs.cluster.stopping import saving_on_sigterm
from ray_jobs.experiment import Experiment
from ray_jobs.store.lease import Lease
from ray_jobs.store.runs import Result
from ray_jobs.terminal import is_verbose, say
from ray_jobs.tracking import BackgroundTracker
from ray_jobs.training.planner import Planned, open_planner
from ray_jobs.training.profiling import Profile, profile_rank
from ray_jobs.training.progress import showing_progress
from ray_jobs.training.worker import RankTask, train_rank


class Outcome(BaseModel):
    """The outcome of `train`.

    `metrics` are those of `weights`, which are from `epoch`, on `split`. `seconds` is this call's
    wall time.
    """

    run: str
    weights: str
    picture: str
    mlflow_run_id: str | None
    resumed_from_epoch: int
    seconds: float
    images_per_second: float
    epoch: int
    split: str
    seen_scenes: int
    metrics: Metrics


def train(
    experiment: Experiment,
    data: str | os.PathLike[str],
    home: str | os.PathLike[str] | None = None,
    *,
    in_process: bool = False,
    track: bool = True,
    again: bool = False,
    resume: str | None = None,
    profile: bool = False,
) -> Outcome:
    """Trains, resumes, or returns a finished run at once.

    `in_process` needs no Ray, and `track=False` no MLflow.

    `again` trains anew beside a finished run. `resume` names a run of the home to continue,
    whatever code started it. `profile` first times a few steps.
    """
    started = time.perf_counter()
    if again and resume:
        raise InputError("--again starts a new run, and --resume continues one. Pass one of them.")
    if in_process:
        if (experiment.workers or 1) > 1:
            raise InputError(f"--in-process runs one worker. Leave it out to use workers={experiment.workers}.")
        experiment = experiment.model_copy(update={"workers": 1})
    with open_planner(data, home, in_process) as planner:
        planned = planner.plan(experiment)
        planned = replace(planned, options=(*planned.options, *["--in-process"] * in_process))
        planned = planned.continuing(planner.home.run(storage.name(resume))) if resume else planned.named(again)
        plan, run = planned.plan, planned.run
        planned.describe()
        if profile:
            _profile(planned, planner.on_cluster)
        tracker = BackgroundTracker(planner.home, enabled=track)
        if was_done := run.is_done():
            say(f"Run {run.name} is already done. --again trains it anew.")
        else:
            say(
                f"Run {run.name}: {plan.workers} {plan.hardware.kind} worker(s), {plan.hardware.precision}, "
                f"batch {plan.recipe.batch}, rate {plan.recipe.lr:g}."
            )
            with showing_progress(
                run, plan.recipe.epochs, tracker, is_verbose() and (planner.on_cluster or plan.workers > 1)
            ):
                Lease(run).run_until_done(
                    lambda token: _launch(planned, planner.on_cluster, partial(train_rank, token=token))
                )
    mlflow_run_id = tracker.close(lambda mlflow: mlflow.sync(run))
    result = run.read(Result)
    assert result is not None
    return Outcome(
        run=run.uri,
        weights=run.weights,
        picture=run.picture,
        mlflow_run_id=mlflow_run_id,
        resumed_from_epoch=plan.recipe.epochs if was_done else result.resumed_from_epoch,
        seconds=time.perf_counter() - started,
        **result.model_dump(include={"images_per_second", "epoch", "split", "seen_scenes", "metrics"}),
    )


def _profile(planned: Planned, on_cluster: bool) -> None:
    say("Profiling a few steps.")
    _launch(planned, on_cluster, profile_rank)
    profile = planned.run.read(Profile)
    assert profile is not None
    say("\n".join(profile.lines()))


def _launch(planned: Planned, on_cluster: bool, task: RankTask) -> None:
    plan, machines = planned.plan, planned.machines
    if plan.workers == 1 and not on_cluster:  # Ray would add nothing but its start-up time
        with saving_on_sigterm():
            task(plan, planned.run, min(machines.cores[0], torch.get_num_threads()))  # torch heeds OMP_NUM_THREADS
    else:
        from ray_jobs.training.ray_train import run_on_ray

        run_on_ray(plan, planned.run, task, machines.placement(plan.workers))
