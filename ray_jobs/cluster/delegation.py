"""Hands a job's whole command to a worker node, when the head is no place for it."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace

from ray_jobs.cluster.connection import connection, set_up_worker  # isort: split

import ray

from detectors.errors import InputError
from ray_jobs.cluster.capacity import announce_wait, any_device, cluster_machines, nodes_with
from ray_jobs.cluster.shared_paths import require_shared
from ray_jobs.terminal import say

MOST_CORES = 8


def delegate(read: Sequence[str], written: Sequence[str], needs_gpu: bool) -> int | None:
    """The command's exit code, or None if it should run here.

    It reads the locations `read`, and writes in the folders `written`.
    """
    with connection():
        each = cluster_machines(any_device() if needs_gpu else "cpu", None).placement(1)
        own = ray.get_runtime_context().get_node_id()
        if any(node["NodeID"] == own for node in nodes_with("GPU" if each.gpus else "CPU")):
            return None
        try:
            require_shared(read, written)
        except InputError as error:
            say(f"{error} Running on the head.")
            return None
        announce_wait(each := replace(each, cores=min(each.cores, MOST_CORES)))
        done = ray.get(ray.remote(num_cpus=each.cores, num_gpus=each.gpus)(_run).remote(sys.argv[1:]))
    print(done.stderr, end="", file=sys.stderr, flush=True)
    print(done.stdout, end="", flush=True)
    return int(done.returncode)


def _run(arguments: list[str]) -> subprocess.CompletedProcess[str]:
    set_up_worker()
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    command = [sys.executable, "-m", "ray_jobs", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
