"""Runs a plan's ranks on Ray Train."""

from __future__ import annotations

import logging
import pickle
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING

from ray_jobs.cluster.connection import connection, is_private, set_up_worker  # isort: split

import ray
from ray.train import PreemptionError, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2.api.config import FailureConfig

from data_io import storage
from detectors.errors import InputError, PreemptedError, RunError, UnreachableError, WorkerError
from detectors.training.ranks import Ranks
from ray_jobs.background import in_background
from ray_jobs.cluster import preemption
from ray_jobs.cluster.capacity import announce_wait
from ray_jobs.cluster.ray_internals import OneMachineConfig, PrivateTrainer
from ray_jobs.cluster.resources import Placement
from ray_jobs.store.logs import logging_to
from ray_jobs.store.runs import Run
from ray_jobs.terminal import log, printable, say

if TYPE_CHECKING:
    from ray_jobs.training.plan import Plan
    from ray_jobs.training.worker import RankTask

RETRIES = 3


def run_on_ray(plan: Plan, run: Run, task: RankTask, placement: Placement) -> None:
    """Checkpoints go to the run's folder, not through Ray.

    Ray's own retries would also repeat a mistake or a NaN, and would count failures that are days
    apart.
    """
    failures, reached = 0, None
    with connection(), logging_to(run, "driver"):
        while True:
            try:
                announce_wait(placement)
                return run_ranks(run.name, _each_rank(plan, run, task, placement), placement)
            except TrainingFailedError as error:
                log.debug("%s", error)
                causes = failures_in(error)
                if isinstance(error, PreemptionError) or any(isinstance(each, PreemptedError) for each in causes):
                    say("A worker's node is being taken away. Going on elsewhere from the last checkpoint.")
                    continue
                for cause in causes:
                    if isinstance(cause, InputError | RunError) and not isinstance(
                        cause, UnreachableError | WorkerError
                    ):
                        raise type(cause)(*cause.args) from None
                saved = storage.existing([run.checkpoint])
                failures, reached = failures + 1 if saved == reached else 1, saved
                if failures > RETRIES:
                    unexplained = f"{last_line(error)} The log is in {run.logs}."
                    last = next((str(each) for each in causes if isinstance(each, WorkerError)), unexplained)
                    raise RunError(f"The workers failed {failures} times with no new checkpoint. {last}") from None
                say("A worker failed or was lost. Starting again from the last checkpoint.")


def failures_in(error: TrainingFailedError) -> list[BaseException]:
    return list(error.worker_failures.values()) if isinstance(error, WorkerGroupError) else []


def last_line(error: TrainingFailedError) -> str:
    """Ray's message is a traceback, which ends with the cause."""
    return printable(str(next(iter(failures_in(error)), error)).strip().rpartition("\n")[2])[:300]


def _each_rank(plan: Plan, run: Run, task: RankTask, placement: Placement) -> Callable[[], None]:
    # Packed, so that Ray's controller, which passes it on, need not import the models.
    name, packed = run.name, pickle.dumps(partial(task, plan, run, max(placement.cores, 1)))
    preemption.forget_notice(name)

    def each_rank() -> None:
        preemption.forward_sigterm(name)
        ranks, own = Ranks(), pickle.loads(packed)
        nodes = ranks.gather(ray.get_runtime_context().get_node_id())
        with preemption.watching(name, nodes, may_leave=True) if ranks.rank == 0 else nullcontext():
            own()

    return each_rank


def run_ranks(name: str, call: Callable[[], None], placement: Placement, timeout_s: int = 1800) -> None:
    """One attempt, with gloo on CPUs and NCCL on GPUs. `timeout_s` is for each exchange."""

    def each_rank() -> None:
        set_up_worker()
        call()

    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    backend = "nccl" if placement.gpus else "gloo"
    with tempfile.TemporaryDirectory(prefix="satdet-") as scratch:
        config = TorchConfig(backend, timeout_s=timeout_s)
        if ip_address(ray.util.get_node_ip_address()).is_loopback:  # so no other machine can have joined
            config = OneMachineConfig(backend, timeout_s=timeout_s, file=f"{scratch}/ranks")
        trainer = (PrivateTrainer if is_private() else TorchTrainer)(
            each_rank,
            torch_config=config,
            scaling_config=ScalingConfig(
                num_workers=placement.workers,
                use_gpu=bool(placement.gpus),
                resources_per_worker={"CPU": placement.cores},
                placement_strategy=placement.strategy,
            ),
            run_config=RunConfig(
                name=name, storage_path=scratch, failure_config=FailureConfig(max_preemption_failures=0)
            ),
        )
        # In the main thread, Ray would take over Ctrl-C and turn it into an exit code of 0.
        in_background(trainer.fit).result()
