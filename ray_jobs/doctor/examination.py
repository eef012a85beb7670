"""Runs the checks here, or on every node of the cluster."""

from __future__ import annotations

import socket
import uuid
from contextlib import suppress
from functools import partial

from ray_jobs.cluster.connection import connection  # isort: split

import ray
from ray.train import TrainingFailedError

from data_io import storage
from detectors.errors import InputError, RunError
from ray_jobs.cluster.capacity import Node, answer_of, any_device, nodes_with, start_first_node, start_on
from ray_jobs.cluster.resources import Placement, cluster_address
from ray_jobs.doctor.checks import SAME_VERSIONS, Check, Unfit, all_reduce, check_mlflow, check_node, checked, versions
from ray_jobs.store.home import Home
from ray_jobs.training.ray_train import last_line, run_ranks

EXCHANGE_SECONDS = 60
NETWORK = (
    "Let the nodes reach each other on every port, and set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME on each "
    "to the interface that joins them."
)


def examine(home: Home, data: str | None) -> list[Check]:
    """A cluster with no worker up is asked to start one."""
    marker = storage.join(home.uri, "scratch", uuid.uuid4().hex, "driver")
    with suppress(InputError):  # the check of storage then says why
        storage.write_bytes(marker, b"")
    look = partial(check_node, versions(), marker=marker, data=data and storage.locate(data))
    try:
        checks = [*look(None), check_mlflow(home)]
        with connection():
            if cluster_address():
                checks += _check_workers(look)
            checks.append(checked("all-reduce", _all_reduce, NETWORK, "all"))
    finally:
        with suppress(InputError):
            storage.remove(storage.parent(marker))
    return checks


def _check_workers(look: partial[list[Check]]) -> list[Check]:
    checks = [
        checked("workers", lambda: f"{len(start_first_node(any_device())[1])} node(s)", "Start a worker node.", "all")
    ]
    own = ray.get_runtime_context().get_node_id()
    nodes = [node for node in nodes_with("CPU") if node["NodeID"] != own]
    tasks = [start_on(node, partial(look, int(node["Resources"].get("GPU", 0)))) for node in nodes]
    for number, (node, task) in enumerate(zip(nodes, tasks, strict=True), 1):
        name = node["NodeManagerHostname"]
        checks += _answers(node, task, f"{name} ({number})" if name == socket.gethostname() else name)
    return checks


def _answers(node: Node, task: object, name: str) -> list[Check]:
    try:
        return [check.model_copy(update={"node": name}) for check in answer_of(node, task)]
    except (InputError, RunError) as error:
        return [Check(node=name, check="start", passed=False, detail=str(error), fix=SAME_VERSIONS)]


def _all_reduce() -> str:
    """Over every GPU, or else one core of every node, by the same path as a training's."""
    gpus, nodes = int(ray.cluster_resources().get("GPU", 0)), len(nodes_with("CPU"))
    on_cpus = Placement(nodes, 1, 0, "STRICT_SPREAD") if nodes > 1 else Placement(2, 1, 0)
    placement, resource = (Placement(gpus, 0, 1), "GPU") if gpus else (on_cpus, "CPU")
    if placement.workers > ray.cluster_resources().get(resource, 0):
        return "not tried: there is no room for two workers"
    if ray.available_resources().get(resource, 0) < ray.cluster_resources()[resource]:
        return "not tried: the cluster is busy"
    try:
        run_ranks("doctor", partial(all_reduce, bool(gpus)), placement, EXCHANGE_SECONDS)
    except TrainingFailedError as error:
        raise Unfit(last_line(error), NETWORK) from None
    return f"{placement.workers} workers, with {'NCCL' if gpus else 'gloo'}"
