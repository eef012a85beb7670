"""Runs a plan's ranks on Ray Train."""

from __future__ import annotations

import logging
import os
import tempfile
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from ipaddress import ip_address
from threading import Thread
from typing import Any

from ray_jobs.cluster import connection  # isort: split

import ray
from ray.train import RunConfig, ScalingConfig, WorkerGroupError
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from torch import distributed

from detectors.errors import InputError, RunError
from ray_jobs.machines import cluster_address
from ray_jobs.plan import Plan
from ray_jobs.runs import Run
from ray_jobs.worker import train_rank


@dataclass
class _OneMachineConfig(TorchConfig):
    """The ranks meet through a file. Torch's usual meeting point listens on every interface."""

    file: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _OneMachineBackend


class _OneMachineBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size, timeout = len(worker_group), timedelta(seconds=backend_config.timeout_s)
        join = partial(distributed.init_process_group, backend_config.backend, f"file://{backend_config.file}")
        ray.get(
            [
                worker_group.execute_single_async(rank, lambda rank: join(timeout, size, rank), rank)
                for rank in range(size)
            ]
        )


def train_on_ray(plan: Plan, run: Run, cores: int) -> None:
    """Gloo on CPUs, and NCCL with one worker for each GPU. Checkpoints go to the run's folder, not through Ray."""
    on_gpus, private = plan.hardware.kind == "cuda", cluster_address() is None and not ray.is_initialized()
    backend, real_home = "nccl" if on_gpus else "gloo", os.path.expanduser("~")

    def each_rank() -> None:
        if private:
            os.environ["HOME"] = real_home  # for the cache and for credentials
        train_rank(plan, run, max(cores, 1))

    with tempfile.TemporaryDirectory(prefix="satdet-") as scratch, connection():
        logging.getLogger("ray.train").setLevel(logging.CRITICAL)
        on_loopback = ip_address(ray.util.get_node_ip_address()).is_loopback  # so no other machine can have joined
        trainer = TorchTrainer(
            each_rank,
            torch_config=_OneMachineConfig(backend, file=f"{scratch}/ranks") if on_loopback else TorchConfig(backend),
            scaling_config=ScalingConfig(
                num_workers=plan.workers, use_gpu=on_gpus, resources_per_worker={"CPU": cores}
            ),
            run_config=RunConfig(name=run.name, storage_path=scratch),
        )
        try:
            _fit(trainer)
        except WorkerGroupError as error:
            failures = list(error.worker_failures.values())
            for failure in failures:
                if isinstance(failure, InputError | RunError):
                    raise type(failure)(*failure.args) from None
            raise RunError(f"A worker failed. The same command resumes from the last checkpoint.\n{error}") from None


def _fit(trainer: TorchTrainer) -> None:
    """In the main thread, Ray would take over Ctrl-C and turn it into an exit code of 0."""
    outcome: Future[object] = Future()

    def fit() -> None:
        try:
            outcome.set_result(trainer.fit())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=fit, daemon=True).start()
    outcome.result()
