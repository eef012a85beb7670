"""Finds out whether the nodes share a local path, as they do on NFS or Lustre."""

from __future__ import annotations

import os
import socket
import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from ray_jobs.cluster.capacity import answer_of, nodes_with, start_on  # isort: split

import ray

from data_io import storage
from data_io.access import access
from detectors.errors import InputError

MOST_PROBED = 20
"""Of many files, these few stand for the rest."""


def require_shared(read: Iterable[str] = (), written: Iterable[str] = ()) -> None:
    """Refuses a local path that a node with workers doesn't see as this one does.

    What is only `read` may be a copy. In a folder that is `written`, each must see a new file.
    """
    own = ray.get_runtime_context().get_node_id()
    others = [node for node in nodes_with("CPU") if node["NodeID"] != own]
    inputs = [path for path in read if storage.is_local(path) and os.path.exists(path)]
    inputs = inputs[:: len(inputs) // MOST_PROBED + 1]
    if others and inputs:
        _probe(others, {path: path for path in inputs})
    for folder in filter(storage.is_local, written if others else ()):
        with access("write", folder):
            Path(folder).mkdir(parents=True, exist_ok=True)
            marker = tempfile.NamedTemporaryFile(prefix=".probe-", dir=folder)  # noqa: SIM115
        with marker:
            _probe(others, {marker.name: folder})


def _probe(nodes: list[dict[str, object]], paths: Mapping[str, str]) -> None:
    expected, look = _sizes(list(paths)), partial(_sizes, list(paths))
    for node, task in [(node, start_on(node, look)) for node in nodes]:
        for path, size, own in zip(paths.values(), answer_of(node, task), expected, strict=True):
            if size != own:
                raise InputError(
                    f"{path} is on one node's disk: {node['NodeManagerHostname']} doesn't see what "
                    f"{socket.gethostname()} has there. Use an s3:// URI, or a folder that every node mounts."
                )


def _sizes(paths: list[str]) -> list[tuple[bool, int]]:
    """Whether each is there, and its size if it is a file."""
    return [(os.path.exists(path), os.path.getsize(path) if os.path.isfile(path) else 0) for path in paths]
