"""An open-ended search: Optuna proposes settings,
and ASHA stops the trials that lag on validation.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ray_jobs.cluster.connection import set_up_worker  # isort: split

import optuna
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from data_io import storage
from detectors.training.history import EpochRecord
from ray_jobs.background import in_background
from ray_jobs.store.lease import Lease
from ray_jobs.store.runs import Folder, History, Run
from ray_jobs.sweeps.definition import Choices, Range, Search, Sweep, label
from ray_jobs.sweeps.placing import trial_placement
from ray_jobs.sweeps.ray_tune import fit, launch_trial, measured_per_gpu
from ray_jobs.sweeps.records import Probe
from ray_jobs.terminal import say
from ray_jobs.training.planner import Planner

POLL_SECONDS = 0.5
FIRST_RUNG, REDUCTION = 0.2, 2
"""A trial is first judged at this share of its epochs,
and at each rung one in REDUCTION goes on.
"""
RANDOM_PROBES = 8


def run_probes(sweep: Sweep, search: Search, planner: Planner, folder: Folder, earlier: Sequence[Probe]) -> None:
    """Adds to the earlier probes until there are `search.trials`.

    Each leaves a record in the sweep's folder.
    """
    seed, space = max(sweep.file.seeds) + 1, search.space
    baseline = planner.plan(sweep.variants[0].experiment)
    extremes = (planner.plan(variant.experiment) for variant in sweep.extremes())
    per_gpu = sweep.file.per_gpu or measured_per_gpu(baseline.machines, chain([baseline], extremes), search.trials)
    placement = trial_placement(baseline, search.trials, per_gpu)

    def probe(point: dict[str, Any]) -> None:
        set_up_worker()
        variant = sweep.variant({key: _value(space[key], point[key]) for key in space})
        planned = planner.plan(variant.with_seed(seed))
        planned.describe()
        os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = "300"  # Tune would give a stopped trial 2 s to end
        lease, epochs = Lease(planned.run), planned.plan.recipe.epochs
        training = in_background(lambda: lease.run_until_done(lambda token: launch_trial(planned, placement, token)))
        try:
            for record in _epochs(planned.run, training):
                score, epoch = record.metrics.map50_95, record.epoch
                so_far = Probe(
                    point=point,
                    settings=variant.settings,
                    run=planned.run.name,
                    score=score,
                    epochs=epoch,
                    complete=epoch == epochs,
                )
                tune.report({"score": score, "share": 100 * epoch / epochs, "probe": so_far.model_dump_json()})
            training.result()
        finally:  # Tune stops a trial by raising from `report`
            lease.release()
            wait([training])

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    proposer = OptunaSearch(
        {key: _distribution(values) for key, values in space.items()},
        "score",
        "max",
        points_to_evaluate=[each.point for each in earlier] or None,
        evaluated_rewards=[each.score for each in earlier] or None,
        sampler=optuna.samplers.TPESampler(seed=(seed + len(earlier)) % 2**32, n_startup_trials=RANDOM_PROBES),
    )
    # Its clock is the share of a trial's epochs, and runs past their end so that a whole trial is
    # not cut off.
    stopper = ASHAScheduler("share", "score", "max", 101, round(100 * FIRST_RUNG), REDUCTION)
    count = search.trials - len(earlier)
    fit(
        probe,
        baseline.machines,
        placement,
        planner.home,
        {},
        proposer,
        [_ProbeWriter(folder, len(earlier), search.trials)],
        scheduler=stopper,
        num_samples=count,
    )


@dataclass(eq=False)
class _ProbeWriter(tune.Callback):
    """Stores each probe that has ended or been stopped."""

    folder: Folder
    count: int
    total: int

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        probe, self.count = Probe.model_validate_json(trial.last_result["probe"]), self.count + 1
        Folder(storage.join(self.folder.uri, "probes", uuid.uuid4().hex)).write(probe)
        say(f"{self.count:3}/{self.total}  mAP50:95 {probe.score:.3f} at epoch {probe.epochs}  {label(probe.settings)}")


def _epochs(run: Run, training: Future[None]) -> Iterator[EpochRecord]:
    """Each epoch as it reaches storage, until the training ends."""
    ended, seen = False, 0
    while not ended:
        ended = bool(wait([training], run.poll_seconds(POLL_SECONDS)).done)
        history = run.read(History)
        for record in history.epochs[seen:] if history else ():
            seen = record.epoch
            yield record


def _distribution(values: Choices | Range) -> optuna.distributions.BaseDistribution:
    """A choice is drawn by its number, since Optuna takes no lists as values."""
    if isinstance(values, Range):
        return optuna.distributions.FloatDistribution(*values.ends, log=values.log is not None)
    return optuna.distributions.CategoricalDistribution(range(len(values)))


def _value(values: Choices | Range, drawn: Any) -> Any:
    """The setting that Optuna drew.

    A number is rounded to three digits, so that the report shows the value used.
    """
    return float(f"{drawn:.3g}") if isinstance(values, Range) else values[drawn]
