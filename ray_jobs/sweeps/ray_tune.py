"""Runs trials on Ray Tune."""

from __future__ import annotations

import io
import logging
import os
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray_jobs.cluster.connection import is_private, set_up_worker, steady_working_folder  # isort: split

import ray
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray import tune
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Searcher

from data_io import storage
from detectors.errors import DeviceMemoryError, InputError, RunError
from ray_jobs.cluster import preemption
from ray_jobs.cluster.capacity import announce_wait, as_they_are_now
from ray_jobs.cluster.resources import Machines, Placement
from ray_jobs.store.home import Home
from ray_jobs.store.lease import Lease
from ray_jobs.sweeps import sharing
from ray_jobs.sweeps.placing import trial_placement
from ray_jobs.terminal import say
from ray_jobs.training.plan import Plan
from ray_jobs.training.planner import Planned
from ray_jobs.training.worker import train_rank

RETRIES = 2
NODES_AHEAD = 4
"""A sweep asks for this many more nodes at a time. Each waiting trial holds a process."""
POLL_SECONDS = 2.0
DRIVER_BYTES = 2**20
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # storage and MLflow have the metrics
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would turn Ctrl-C into a normal return
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def launch_trial(planned: Planned, placement: Placement, token: str) -> None:
    if placement.workers == 1:
        with preemption.watching(planned.run.name, [ray.get_runtime_context().get_node_id()], may_leave=False):
            train_rank(planned.plan, planned.run, max(placement.cores, 1), token)
    else:
        from ray_jobs.training.ray_train import run_on_ray

        run_on_ray(planned.plan, planned.run, partial(train_rank, token=token), placement)


def measured_per_gpu(machines: Machines, trials: Iterable[Planned], count: int) -> int:
    """How many of `count` trials like these share a GPU.

    The heaviest is measured, unless the answer must be 1.
    """
    if machines.hardware.kind != "cuda" or (most := sharing.most_useful(machines, count)) == 1:
        return 1
    plans, cores = [planned.plan for planned in trials], machines.cores_per_worker(1)
    if any(plan.workers > 1 for plan in plans):
        return 1
    announce_wait(machines.placement(1))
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
        kinds[trial_placement(planned, len(everything))].append(planned)
    for alone, group in kinds.items():
        sharers = per_gpu or measured_per_gpu(group[0].machines, group, len(group))
        failed = _run_group(group, trial_placement(group[0], len(everything), sharers), home)
        crowded = [each for each in group if isinstance(failed.get(each.run.name), DeviceMemoryError)]
        if crowded and sharers > 1:
            say(f"{len(crowded)} trial(s) ran out of memory on a shared GPU, and go on with one each.")
            for each in crowded:
                del failed[each.run.name]
            failed |= _run_group(crowded, alone, home)
        errors.update(failed)
    return {each.run.name: _cause(errors[each.run.name]) for each in pending if each.run.name in errors}


def _run_group(group: Sequence[Planned], placement: Placement, home: Home) -> dict[str, BaseException]:
    """Returns each failure, by run."""

    def trial(config: dict[str, int], trials: Sequence[Planned]) -> None:
        set_up_worker()
        planned = trials[config["number"]]
        planned.describe()
        Lease(planned.run).run_until_done(partial(launch_trial, planned, placement))

    space = {"number": tune.grid_search(range(len(group)))}
    grid = fit(tune.with_parameters(trial, trials=group), group[0].machines, placement, home, space)
    return {
        group[result.config["number"]].run.name: getattr(result.error, "cause", None) or result.error
        for result in (grid[number] for number in range(len(grid)))
        if result.error and result.config
    }


def fit(
    trial: Callable[..., None],
    machines: Machines,
    placement: Placement,
    home: Home,
    space: dict[str, Any],
    searcher: Searcher | None = None,
    callbacks: Sequence[tune.Callback] = (),
    **options: Any,
) -> tune.ResultGrid:
    """Runs trials on Ray Tune: the grid of `space`, or those that `searcher` proposes.

    `options` are Tune's. Its own records are thrown away: runs resume from storage, by their names.
    """
    # A multi-worker trial only drives Ray Train. If it held a core, the trials could take all that
    # their workers need. It holds a little memory, which every node has, and `_Admission` bounds
    # the number of trials.
    bundle: dict[str, float] = placement.bundle if placement.workers == 1 else {"memory": DRIVER_BYTES}
    slots = machines.with_more(NODES_AHEAD).slots(placement)
    source = ConcurrencyLimiter(searcher, slots) if searcher else BasicVariantGenerator(max_concurrent=slots)
    announce_wait(placement)
    os.environ.update(TUNE_ENVIRONMENT)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with steady_working_folder(), _scratch(home) as place, redirect_stdout(io.StringIO()):
        return tune.Tuner(
            tune.with_resources(trial, tune.PlacementGroupFactory([bundle])),
            param_space=space,
            tune_config=tune.TuneConfig(search_alg=source, reuse_actors=True, **options),
            run_config=tune.RunConfig(
                **place,
                verbose=0,
                callbacks=[_Admission(source, machines, placement), *callbacks],
                failure_config=tune.FailureConfig(max_failures=RETRIES),
            ),
        ).fit()


@dataclass(eq=False)
class _Admission(tune.Callback):
    """Lets as many trials start as the nodes that are up now hold, and in a cluster that grows a
    few more. Their requests are what makes it grow.
    """

    source: BasicVariantGenerator | ConcurrencyLimiter
    machines: Machines
    placement: Placement
    looked_at: float = 0

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if time.monotonic() > self.looked_at + POLL_SECONDS:
            self.looked_at = time.monotonic()
            self.source.max_concurrent = as_they_are_now(self.machines).with_more(NODES_AHEAD).slots(self.placement)


class _ObjectStore(FSSpecHandler):  # type: ignore[misc]
    def create_dir(self, path: str, recursive: bool) -> None:
        """There are no folders to make. s3fs would try to create the bucket."""


@contextmanager
def _scratch(home: Home) -> Iterator[dict[str, Any]]:
    """Tune checks that every node sees its folder."""
    if is_private():
        with tempfile.TemporaryDirectory(prefix="satdet-", ignore_cleanup_errors=True) as folder:
            yield {"storage_path": folder}
        return
    uri = storage.join(home.uri, "scratch", uuid.uuid4().hex)
    filesystem, path = storage.filesystem(uri)
    try:
        remote = {} if storage.is_local(uri) else {"storage_filesystem": PyFileSystem(_ObjectStore(filesystem))}
        yield {"storage_path": path, **remote}
    finally:
        with suppress(InputError):  # the trials' results matter more than what is left here
            storage.remove(uri)


def _cause(cause: BaseException) -> str:
    text = str(cause).strip().splitlines() or [""]
    return text[0] if isinstance(cause, InputError | RunError) else f"{type(cause).__name__}: {text[0]}"
