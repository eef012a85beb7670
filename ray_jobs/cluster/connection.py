"""Connects to a Ray cluster, or starts a private one that stays on loopback."""

from __future__ import annotations

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from data_io import storage
from data_io.preparation.records import Job, run_job
from detectors.errors import InputError, RunError
from detectors.hardware import DeviceKind, Hardware, Precision
from ray_jobs.cluster.resources import REAL_HOME, Machines, cluster_address, local_cores, private_environment
from ray_jobs.gc import raise_gc_threshold
from ray_jobs.terminal import say

# Ray reads these as it is imported, so this module comes before any other import of it.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.25")
if cluster_address() is None:
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name: the node's address is 127.0.0.1

import ray

MAX_NODES = 1000
PRIVATE = "satdet_private"
OBJECT_STORE_BYTES = 256 * 2**20
"""Data does not pass through Ray's object store,
which would otherwise take a third of the memory.
"""


@contextmanager
def connection() -> Iterator[None]:
    """Ray, for as long as this is open.

    A connection that the caller already has is used and left open.
    """
    if ray.is_initialized():
        yield
        return
    with tempfile.TemporaryDirectory(prefix="satdet-") as private_home:
        try:
            _connect() if cluster_address() else _start(Path(private_home))
            yield
        finally:
            ray.shutdown()


def _connect() -> None:
    try:
        ray.init(cluster_address(), log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(
            f"Cannot reach Ray at RAY_ADDRESS={cluster_address()}: {error} Unset it to run here."
        ) from None


def _start(private_home: Path) -> None:
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with _environment(private_environment(private_home)):
        try:
            ray.init(
                "local",
                num_cpus=local_cores(),
                object_store_memory=OBJECT_STORE_BYTES,
                resources={PRIVATE: 1},
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        except Exception as error:  # Ray raises that very class
            raise RunError(
                f"Ray did not start here: {error}\nIt needs free space in {tempfile.gettempdir()}, and a short path "
                "to it. Set TMPDIR to another folder."
            ) from None


def is_private() -> bool:
    """Whether a command started this Ray for itself. Its workers can ask too."""
    return PRIVATE in ray.cluster_resources()


def set_up_worker() -> None:
    """A Ray worker calls this first."""
    raise_gc_threshold()
    if REAL_HOME in os.environ:  # where a private Ray's worker finds the user's cache and credentials
        os.environ["HOME"] = os.environ[REAL_HOME]


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def require_shared(*uris: str) -> None:
    if (local := next(filter(storage.is_local, uris), None)) and len(_nodes()) > 1:
        raise InputError(f"{local} is on one node's disk, and the cluster has several. Use an s3:// URI.")


def require_shared_tracking() -> None:
    if os.environ.get("MLFLOW_TRACKING_URI", "").startswith("sqlite:") and len(_nodes()) > 1:
        raise InputError(
            "MLFLOW_TRACKING_URI is a SQLite file on one node, and the cluster has several. Name a server."
        )


def announce_wait(wanted: Mapping[str, float]) -> None:
    """Says what a request will wait for, if the cluster doesn't have it now."""
    present = ray.cluster_resources()
    if missing := [f"{count:g} {name}(s)" for name, count in wanted.items() if count > present.get(name, 0)]:
        say(f"Waiting for the cluster to have {' and '.join(missing)}.")


def cluster_machines(device: DeviceKind | None, precision: Precision | None) -> Machines:
    """The driver's node may have no GPU, so a worker node is asked what it does well."""
    on_gpus = device != "cpu" and any(node.get("GPU") for node in _nodes())
    if device == "cuda" and not on_gpus:
        raise InputError("device=cuda, but no node of the cluster has a GPU.")
    nodes = [node for node in _nodes() if node.get("GPU" if on_gpus else "CPU")]
    if not nodes:
        raise InputError("No node of the cluster offers a CPU. Start a worker node.")
    kind: DeviceKind = "cuda" if on_gpus else "cpu"
    probe = ray.remote(lambda: Hardware.detect(kind, precision))
    needed = "GPU" if on_gpus else "CPU"
    announce_wait({needed: 1})
    if alive := [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get(needed)]:
        # Asking for the node and for no resource gets an answer from a busy cluster too.
        visible = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}} if on_gpus else None
        options = probe.options(num_cpus=0, label_selector={"ray.io/node-id": alive[0]}, runtime_env=visible)
    else:
        options = probe.options(num_cpus=int(not on_gpus), num_gpus=int(on_gpus))
    hardware = ray.get(options.remote())
    cores, gpus = (tuple(int(node.get(resource, 0)) for node in nodes) for resource in ("CPU", "GPU"))
    return Machines(cores, gpus, hardware)


def run_on_cluster(jobs: Sequence[Job]) -> Iterator[None]:
    """Preparation's jobs, as Ray tasks."""
    with connection():
        require_shared(jobs[0].out, jobs[0].images[0].file.uri)
        task = ray.remote(run_job)
        pending = [task.remote(job) for job in jobs]
        while pending:
            [done], pending = ray.wait(pending)
            try:
                yield ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise (error.cause if isinstance(error.cause, InputError) else error) from None


def _nodes() -> list[Mapping[str, float]]:
    """The resources of each node that the cluster has, or that its autoscaler may start."""
    scalable = ray._private.state.state.get_cluster_config()  # what Ray Train and Ray Data ask too
    if scalable and scalable.node_group_configs:
        return [
            dict(group.resources)
            for group in scalable.node_group_configs
            for _ in range(MAX_NODES if group.max_count < 0 else min(group.max_count, MAX_NODES))
        ]
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
