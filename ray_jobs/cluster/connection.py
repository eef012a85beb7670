"""Connects to a Ray cluster, or starts a private one that stays on loopback."""

from __future__ import annotations

import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detectors.errors import InputError, RunError
from detectors.threads import local_cores
from ray_jobs.cluster.resources import REAL_HOME, cluster_address, private_environment
from ray_jobs.cluster.stopping import handling_sigterm
from ray_jobs.gc import raise_gc_threshold
from ray_jobs.store.home import inside_job

# Ray reads these as it is imported, so this module comes before any other import of it.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.25")
if cluster_address() is None:
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name: the node's address is 127.0.0.1

import ray

from ray_jobs.cluster.preemption import save_and_exit

_JOB_FOLDER = os.getcwd() if inside_job() else None
UNPACKING_SECONDS = 30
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
            with handling_sigterm(save_and_exit):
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
    wait_for_unpacking()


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


def wait_for_unpacking() -> None:
    """Each node on the driver's own machine deletes the job's folder and unpacks it anew.

    This waits until they have, and then enters the new folder.
    """
    if _JOB_FOLDER is None:
        return
    here = [node for node in ray.nodes() if node["Alive"] and node["NodeManagerHostname"] == socket.gethostname()]
    if len(here) > 1:
        task = ray.remote(num_cpus=0)(lambda: None)
        tasks = [task.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote() for node in here]
        ray.wait(tasks, num_returns=len(tasks), timeout=UNPACKING_SECONDS)
        os.chdir(_JOB_FOLDER)


@contextmanager
def steady_working_folder() -> Iterator[None]:
    """For a time in which nodes may join. Ray Tune fails in a working folder that was deleted."""
    if _JOB_FOLDER is None:
        yield
        return
    os.chdir(tempfile.gettempdir())
    try:
        yield
    finally:
        os.chdir(_JOB_FOLDER)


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
