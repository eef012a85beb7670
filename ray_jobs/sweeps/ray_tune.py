"""Runs trials on Ray Tune."""

from __future__ import annotations

import io
import logging
import os
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray_jobs.cluster.connection import announce_wait, set_up_worker  # isort: split

import ray
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray import tune

from data_io import storage
from detectors.errors import DeviceMemoryError, InputError, RunError
from ray_jobs.cluster.resources import Machines
from ray_jobs.store.home import Home
from ray_jobs.store.lease import Lease
from ray_jobs.sweeps import sharing
from ray_jobs.terminal import say
from ray_jobs.training.plan import Plan
from ray_jobs.training.planner import Planned
from ray_jobs.training.worker import train_rank

RETRIES = 2
DRIVER_BYTES = 2**20
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # storage and MLflow have the metrics
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would turn Ctrl-C into a normal return
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@dataclass(frozen=True)
class TrialResources:
    """What each of a group of trials takes, and how many of them fit at once."""

    workers: int
    cores: int
    gpus: float
    slots: int

    @staticmethod
    def of(planned: Planned, count: int, per_gpu: int) -> TrialResources:
        """Divides the machines between `count` trials.

        On CPUs, many one-core trials do more than a few wide ones, so a worker gets only the cores
        left over.
        """
        machines, workers = planned.machines, planned.plan.workers
        on_gpus = machines.hardware.kind == "cuda"
        if per_gpu > 1 and (workers > 1 or not on_gpus):
            raise InputError("per_gpu has no effect without one-worker trials on GPUs.")
        widest = machines.cores_per_worker(workers) // per_gpu
        cores = widest if on_gpus else max(min(widest, sum(machines.cores) // (count * workers)), 1)
        return TrialResources(
            workers, cores, 1 / per_gpu if on_gpus else 0, machines.slots(workers, cores, 1 / per_gpu)
        )

    def launch(self, planned: Planned, token: str) -> None:
        if self.workers == 1:
            train_rank(planned.plan, planned.run, max(self.cores, 1), token)
        else:
            from ray_jobs.training.ray_train import run_on_ray

            run_on_ray(planned.plan, planned.run, partial(train_rank, token=token), self.cores)


def measured_per_gpu(machines: Machines, trials: Iterable[Planned], count: int) -> int:
    """How many of `count` trials like these share a GPU.

    The heaviest is measured, unless the answer must be 1.
    """
    if machines.hardware.kind != "cuda" or (most := sharing.most_useful(machines, count)) == 1:
        return 1
    plans, cores = [planned.plan for planned in trials], machines.cores_per_worker(1)
    if any(plan.workers > 1 for plan in plans):
        return 1
    announce_wait({"CPU": cores, "GPU": 1})
    measuring = ray.remote(_fitting).options(num_cpus=cores, num_gpus=1).remote(sharing.heaviest(plans), cores)
    per_gpu: int = min(ray.get(measuring), most)
    say(f"{per_gpu} trial(s) will share each GPU.")
    return per_gpu


def _fitting(plan: Plan, cores: int) -> int:
    set_up_worker()
    return sharing.fitting(plan, cores)


def run_trials(
    everything: Sequence[Planned], pending: Sequence[Planned], home: Home, per_gpu: int | None
) -> dict[str, str]:
    """Returns the cause of each failure, by run.

    Threads change rounding, so they follow from all the trials.
    """
    kinds, errors = defaultdict(list), {}
    for planned in pending:
        kinds[TrialResources.of(planned, len(everything), 1)].append(planned)
    for alone, group in kinds.items():
        sharers = per_gpu or measured_per_gpu(group[0].machines, group, len(group))
        failed = _run_group(group, TrialResources.of(group[0], len(everything), sharers), home)
        crowded = [each for each in group if isinstance(failed.get(each.run.name), DeviceMemoryError)]
        if crowded and sharers > 1:
            say(f"{len(crowded)} trial(s) ran out of memory on a shared GPU, and go on with one each.")
            for each in crowded:
                del failed[each.run.name]
            failed |= _run_group(crowded, alone, home)
        errors.update(failed)
    return {each.run.name: _cause(errors[each.run.name]) for each in pending if each.run.name in errors}


def _run_group(group: Sequence[Planned], resources: TrialResources, home: Home) -> dict[str, BaseException]:
    """Returns each failure, by run."""

    def trial(config: dict[str, int], trials: Sequence[Planned]) -> None:
        set_up_worker()
        planned = trials[config["number"]]
        planned.describe()
        Lease(planned.run).run_until_done(lambda token: resources.launch(planned, token))

    space = {"number": tune.grid_search(range(len(group)))}
    grid = fit(tune.with_parameters(trial, trials=group), resources, home, space)
    return {
        group[result.config["number"]].run.name: getattr(result.error, "cause", None) or result.error
        for result in (grid[number] for number in range(len(grid)))
        if result.error and result.config
    }


def fit(
    trial: Callable[..., None],
    resources: TrialResources,
    home: Home,
    space: dict[str, Any],
    callbacks: Sequence[tune.Callback] = (),
    **options: Any,
) -> tune.ResultGrid:
    """Runs trials on Ray Tune.

    `options` are Tune's. Its own records are thrown away: runs resume from storage, by their names.
    """
    # A multi-worker trial only drives Ray Train. If it held a core, the trials could take all that
    # their workers need. It holds a little memory, which every node has, and `slots` bounds the
    # number of trials.
    bundle: dict[str, float] = (
        {"CPU": resources.cores, "GPU": resources.gpus} if resources.workers == 1 else {"memory": DRIVER_BYTES}
    )
    announce_wait({"CPU": resources.cores * resources.workers, "GPU": resources.gpus * resources.workers})
    os.environ.update(TUNE_ENVIRONMENT)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with _scratch(home) as place, redirect_stdout(io.StringIO()):
        return tune.Tuner(
            tune.with_resources(trial, tune.PlacementGroupFactory([bundle])),
            param_space=space,
            tune_config=tune.TuneConfig(max_concurrent_trials=resources.slots, reuse_actors=True, **options),
            run_config=tune.RunConfig(
                **place, verbose=0, callbacks=list(callbacks), failure_config=tune.FailureConfig(max_failures=RETRIES)
            ),
        ).fit()


@contextmanager
def _scratch(home: Home) -> Iterator[dict[str, Any]]:
    """Tune checks that every node sees its folder."""
    if storage.is_local(home.uri):
        with tempfile.TemporaryDirectory(prefix="satdet-", ignore_cleanup_errors=True) as folder:
            yield {"storage_path": folder}
        return
    uri = storage.join(home.uri, "scratch", uuid.uuid4().hex)
    filesystem, path = storage.filesystem(uri)
    try:
        yield {"storage_path": path, "storage_filesystem": PyFileSystem(FSSpecHandler(filesystem))}
    finally:
        storage.remove(uri)


def _cause(cause: BaseException) -> str:
    text = str(cause).strip().splitlines() or [""]
    return text[0] if isinstance(cause, InputError | RunError) else f"{type(cause).__name__}: {text[0]}"
