"""Runs a plan's ranks on Ray Train."""

from __future__ import annotations

import logging
import pickle
import tempfile
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING

from ray_jobs.cluster.connection import announce_wait, connection, is_private, set_up_worker  # isort: split

import ray
from ray.train import RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.torch import TorchConfig, TorchTrainer

from detectors.errors import InputError, RunError, UnreachableError, WorkerError
from ray_jobs.background import in_background
from ray_jobs.cluster.ray_internals import OneMachineConfig, PrivateTrainer
from ray_jobs.store.logs import logging_to
from ray_jobs.store.runs import History, Run
from ray_jobs.terminal import log, say

if TYPE_CHECKING:
    from ray_jobs.training.plan import Plan
    from ray_jobs.training.worker import RankTask

RETRIES = 3


def run_on_ray(plan: Plan, run: Run, task: RankTask, cores: int) -> None:
    """Gloo on CPUs, and NCCL with one worker for each GPU.

    Checkpoints go to the run's folder, not through Ray.

    Ray's own retries would also repeat a mistake or a NaN, and would count failures that are days
    apart.
    """
    failures, reached = 0, None
    with connection(), logging_to(run, "driver"):
        logging.getLogger("ray.train").setLevel(logging.CRITICAL)
        while True:
            try:
                return _attempt(plan, run, task, cores)
            except TrainingFailedError as error:
                causes = error.worker_failures.values() if isinstance(error, WorkerGroupError) else ()
                for cause in causes:
                    if isinstance(cause, InputError | RunError) and not isinstance(
                        cause, UnreachableError | WorkerError
                    ):
                        raise type(cause)(*cause.args) from None
                log.debug("%s", error)
                history = run.read(History)
                failures, reached = failures + 1 if history == reached else 1, history
                if failures > RETRIES:
                    last = next(
                        (str(each) for each in causes if isinstance(each, WorkerError)), f"The log is in {run.logs}."
                    )
                    raise RunError(f"The workers failed {failures} times in one epoch. {last}") from None
                say("A worker failed or was lost. Starting again from the last checkpoint.")


def _attempt(plan: Plan, run: Run, task: RankTask, cores: int) -> None:
    on_gpus = plan.hardware.kind == "cuda"
    backend = "nccl" if on_gpus else "gloo"
    # Packed, so that Ray's controller, which passes it on, need not import the models.
    packed = pickle.dumps(partial(task, plan, run, max(cores, 1)))

    def each_rank() -> None:
        set_up_worker()
        pickle.loads(packed)()

    announce_wait({"CPU": cores * plan.workers, "GPU": on_gpus * plan.workers})
    with tempfile.TemporaryDirectory(prefix="satdet-") as scratch:
        on_loopback = ip_address(ray.util.get_node_ip_address()).is_loopback  # so no other machine can have joined
        trainer = (PrivateTrainer if is_private() else TorchTrainer)(
            each_rank,
            torch_config=OneMachineConfig(backend, file=f"{scratch}/ranks") if on_loopback else TorchConfig(backend),
            scaling_config=ScalingConfig(
                num_workers=plan.workers,
                use_gpu=on_gpus,
                resources_per_worker={"CPU": cores},
                placement_strategy="PACK",
            ),
            run_config=RunConfig(name=run.name, storage_path=scratch),
        )
        # In the main thread, Ray would take over Ctrl-C and turn it into an exit code of 0.
        in_background(trainer.fit).result()
