"""Carries the notices of an end to a training's rank 0, through Ray's key-value store.

A notice is a draining node, or SIGTERM to one of the training's workers or to the job's driver.
"""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Collection, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial

import ray
from ray.experimental import internal_kv

from detectors.errors import PreemptedError
from ray_jobs.background import in_background, polling
from ray_jobs.cluster import stopping

POLL_SECONDS = 0.5
SAVING_SECONDS = 20
"""The driver waits this long for the checkpoints. Slurm and Kubernetes allow 30 s by default."""
DRAINING_SECONDS = 10
"""A training that stays on a draining node writes a checkpoint this often."""


def _key(*parts: str) -> bytes:
    return "/".join(["satdet", ray.get_runtime_context().get_job_id(), *parts]).encode()


def save_and_exit() -> None:
    """The driver's answer to SIGTERM: every training of its job writes a checkpoint first."""

    def save() -> None:
        internal_kv._internal_kv_put(_key("ending"), b"1")
        while internal_kv._internal_kv_list(_key("unsaved")):
            time.sleep(POLL_SECONDS)

    wait([in_background(save)], SAVING_SECONDS)
    sys.exit(stopping.TERMINATED)


def forward_sigterm(run: str) -> None:
    """Called by a Ray Train worker. Its actor's main thread sets the handler."""
    key = _key("leaving", run)

    def set_handler(_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: in_background(partial(internal_kv._internal_kv_put, key, b"1")))

    ray.get(ray.get_runtime_context().current_actor.__ray_call__.remote(set_handler))


def forget_notice(run: str) -> None:
    internal_kv._internal_kv_del(_key("leaving", run))


@contextmanager
def watching(run: str, nodes: Collection[str], may_leave: bool) -> Iterator[None]:
    """Rank 0 trains within this, on `nodes`.

    If it `may_leave`, a notice ends the training with a PreemptedError. Otherwise it goes on until
    its node is taken, which is the only end that Ray Tune doesn't count as a failure.
    """
    unsaved, ending, leaving = _key("unsaved", run), _key("ending"), _key("leaving", run)
    asked_at, is_ending = -float("inf"), False

    def mark_saved() -> None:
        internal_kv._internal_kv_del(unsaved)

    def after_notice() -> None:
        if may_leave:
            raise PreemptedError("A worker's node is about to be taken away.")

    def look() -> None:
        nonlocal asked_at, is_ending
        if not is_ending and internal_kv._internal_kv_exists(ending):
            is_ending = True
            stopping.requests.put(stopping.Request(mark_saved))
        is_draining = any(node in nodes for node in ray._private.state.state.get_draining_nodes())
        if (is_draining or internal_kv._internal_kv_exists(leaving)) and time.monotonic() > asked_at + DRAINING_SECONDS:
            asked_at = time.monotonic()
            stopping.requests.put(stopping.Request(after_notice))

    internal_kv._internal_kv_put(unsaved, b"1")
    try:
        with polling(look, POLL_SECONDS):
            yield
    finally:
        stopping.drop_requests()
        mark_saved()
