"""Where a run goes: this machine, or the cluster that RAY_ADDRESS names. Nothing here needs Ray."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from data_io.settings import cache_folder
from detectors.errors import InputError
from detectors.threads import local_cores
from ray_jobs.experiment import Experiment

if TYPE_CHECKING:
    from detectors.hardware import Hardware

REAL_HOME = "SATDET_USER_HOME"


@dataclass(frozen=True)
class Placement:
    """What each worker of a run takes, and Ray's strategy for putting them on nodes."""

    workers: int
    cores: int
    gpus: float
    strategy: str = "PACK"

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cores, "GPU": self.gpus}

    def __str__(self) -> str:
        each = f"{self.gpus:.2g} GPU and {self.cores} core(s)" if self.gpus else f"{self.cores} core(s)"
        where = " on one node" * (self.strategy == "STRICT_PACK")
        return f"{self.workers} workers{where}, each with {each}" if self.workers > 1 else f"one worker with {each}"


@dataclass(frozen=True)
class Machines:
    """The nodes that can take workers: each one's cores and GPUs, and what they compute in.

    If the cluster `grows`, its autoscaler may start more like them.
    """

    cores: tuple[int, ...]
    gpus: tuple[int, ...]
    hardware: Hardware
    grows: bool = False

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
        if count > available and not self.grows:
            raise InputError(f"workers={count} needs a {unit} each, and there are {available}. Lower workers.")
        return count

    def slots(self, placement: Placement) -> int:
        """How many such runs fit at once."""
        if placement.gpus:
            seats = [round(gpus / placement.gpus) for gpus in self.gpus]
        else:
            seats = [cores // placement.cores for cores in self.cores]
        pools = seats if placement.strategy == "STRICT_PACK" else [sum(seats)]
        return max(sum(pool // placement.workers for pool in pools), 1)

    def placement(self, workers: int) -> Placement:
        """GPU workers that fit on one node wait for one, because an all-reduce between nodes is
        several times slower.
        """
        on_gpus = self.hardware.kind == "cuda"
        strategy = "STRICT_PACK" if on_gpus and workers <= max(self.gpus) else "PACK"
        return Placement(workers, self.cores_per_worker(workers), int(on_gpus), strategy)

    def with_more(self, nodes: int) -> Machines:
        """These machines and this many more, if the cluster grows."""
        more = nodes * self.grows
        return replace(self, cores=self.cores + self.cores[:1] * more, gpus=self.gpus + self.gpus[:1] * more)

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
