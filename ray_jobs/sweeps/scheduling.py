"""Runs trials on Ray Tune."""

from __future__ import annotations

import io
import logging
import os
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

from ray_jobs.cluster import announce_wait, set_up_worker  # isort: split

from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray import tune

from data_io import storage
from detectors.errors import InputError, RunError
from ray_jobs.claim import Claim
from ray_jobs.home import Home
from ray_jobs.planner import Planned
from ray_jobs.worker import train_rank

RETRIES = 2
DRIVER_BYTES = 2**20
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # storage and MLflow have the metrics
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would turn Ctrl-C into a normal return
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@dataclass(frozen=True)
class Shape:
    """What each of a group of trials takes, and how many of them fit at once."""

    workers: int
    cores: int
    gpus: float
    slots: int

    @staticmethod
    def of(planned: Planned, count: int, per_gpu: int) -> Shape:
        """On CPUs, many one-core trials do more than a few wide ones, so a worker gets only the cores left over."""
        machines, workers = planned.machines, planned.plan.workers
        on_gpus = machines.hardware.kind == "cuda"
        if per_gpu > 1 and (workers > 1 or not on_gpus):
            raise InputError("per_gpu has no effect without one-worker trials on GPUs.")
        widest = machines.cores_per_worker(workers) // per_gpu
        cores = widest if on_gpus else max(min(widest, sum(machines.cores) // (count * workers)), 1)
        return Shape(workers, cores, on_gpus / per_gpu, machines.slots(workers, cores, 1 / per_gpu))

    def launch(self, planned: Planned, token: str) -> None:
        if self.workers == 1:
            train_rank(planned.plan, planned.run, token, max(self.cores, 1))
        else:
            from ray_jobs.distributed import train_on_ray

            train_on_ray(planned.plan, planned.run, token, self.cores)


def run_trials(everything: Sequence[Planned], pending: Sequence[Planned], home: Home, per_gpu: int) -> dict[str, str]:
    """Returns the cause of each failure, by run. Threads change rounding, so they follow from all the trials."""
    groups, failures = defaultdict(list), {}
    for planned in pending:
        groups[Shape.of(planned, len(everything), per_gpu)].append(planned)
    for shape, group in groups.items():

        def trial(config: dict[str, int], trials: Sequence[Planned], shape: Shape = shape) -> None:
            set_up_worker()
            planned = trials[config["number"]]
            planned.describe()
            Claim(planned.run).see_through(lambda token: shape.launch(planned, token))

        space = {"number": tune.grid_search(range(len(group)))}
        results = fit(tune.with_parameters(trial, trials=group), shape, home, space)
        for result in (results[number] for number in range(len(results))):
            if result.error and result.config:
                failures[group[result.config["number"]].run.name] = _cause(result.error)
    return failures


def fit(
    trial: Callable[..., None],
    shape: Shape,
    home: Home,
    space: dict[str, Any],
    callbacks: Sequence[tune.Callback] = (),
    **options: Any,
) -> tune.ResultGrid:
    """`options` are Tune's. Its own records are thrown away: runs resume from storage, by their names."""
    # A multi-worker trial only drives Ray Train. If it held a core, the trials could take all that their workers
    # need. It holds a little memory, which every node has, and `slots` bounds the number of trials.
    bundle: dict[str, float] = (
        {"CPU": shape.cores, "GPU": shape.gpus} if shape.workers == 1 else {"memory": DRIVER_BYTES}
    )
    announce_wait({"CPU": shape.cores * shape.workers, "GPU": shape.gpus * shape.workers})
    os.environ.update(TUNE_ENVIRONMENT)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with _scratch(home) as place, redirect_stdout(io.StringIO()):
        return tune.Tuner(
            tune.with_resources(trial, tune.PlacementGroupFactory([bundle])),
            param_space=space,
            tune_config=tune.TuneConfig(max_concurrent_trials=shape.slots, reuse_actors=True, **options),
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


def _cause(error: BaseException) -> str:
    cause = getattr(error, "cause", None) or error
    text = str(cause).strip().splitlines() or [""]
    return text[0] if isinstance(cause, InputError | RunError) else f"{type(cause).__name__}: {text[0]}"
