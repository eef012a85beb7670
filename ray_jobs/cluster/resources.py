"""Where a run goes: this machine, or the cluster that RAY_ADDRESS names. Nothing here needs Ray."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from data_io.settings import cache_folder
from detectors.errors import InputError
from ray_jobs.experiment import Experiment

if TYPE_CHECKING:
    from detectors.hardware import Hardware

REAL_HOME = "SATDET_USER_HOME"


@dataclass(frozen=True)
class Machines:
    """The nodes that can take workers: each one's cores and GPUs, and what they compute in."""

    cores: tuple[int, ...]
    gpus: tuple[int, ...]
    hardware: Hardware

    @staticmethod
    def local(experiment: Experiment) -> Machines:
        import torch  # `prepare` uses this module, and needs no torch

        from detectors.hardware import Hardware

        hardware = Hardware.detect(experiment.device, experiment.precision)
        return Machines((local_cores(),), (torch.cuda.device_count() if hardware.kind == "cuda" else 0,), hardware)

    def workers(self, experiment: Experiment) -> int:
        """The number of workers: by default every GPU of one node, or one on CPUs."""
        on_gpus = self.hardware.kind == "cuda"
        count = experiment.workers or (min(max(self.gpus), experiment.recipe.most_workers()) if on_gpus else 1)
        available, unit = (sum(self.gpus), "GPU") if on_gpus else (sum(self.cores), "core")
        if count > available:
            raise InputError(f"workers={count} needs a {unit} each, and there are {available}. Lower workers.")
        return count

    def slots(self, workers: int, cores: int, gpu_share: float = 1) -> int:
        """How many runs fit at once, if each worker takes these cores and this share of a GPU."""
        on_gpus = self.hardware.kind == "cuda"
        seats = (
            sum(round(gpus / gpu_share) for gpus in self.gpus) if on_gpus else sum(each // cores for each in self.cores)
        )
        return max(seats // workers, 1)

    def cores_per_worker(self, workers: int) -> int:
        """A GPU's worker gets its share of the node.

        CPU workers share the cores of one node, if they fit on it.
        """
        if self.hardware.kind == "cuda":
            return min(cores // gpus for cores, gpus in zip(self.cores, self.gpus, strict=True))
        return max(max(self.cores) // workers, 1)


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def private_environment(home: Path) -> dict[str, str]:
    """The environment of a Ray that stays on loopback and contacts nothing else.

    `home` becomes its HOME.
    """
    # Without this file in HOME, Ray asks three cloud metadata addresses where it is, even with
    # usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        REAL_HOME: os.path.expanduser("~"),
        "SATDET_CACHE": str(cache_folder()),  # workers have another working folder
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1)),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: the node's address is 127.0.0.1
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process, and nothing takes this machine away
        "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program starves the training
    }


def local_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
