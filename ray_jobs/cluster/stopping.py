"""Requests for a checkpoint at once, because the process or its node is about to end."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple

TERMINATED = 128 + signal.SIGTERM


class Request(NamedTuple):
    """Once the checkpoint is stored, the training calls `then`, which may raise to end it."""

    then: Callable[[], object]


requests: SimpleQueue[Request] = SimpleQueue()
"""Rank 0 answers these between two steps. A signal's handler may add to such a queue."""


def drop_requests() -> None:
    while not requests.empty():
        requests.get()


@contextmanager
def handling_sigterm(handle: Callable[[], object]) -> Iterator[None]:
    """Python lets only the main thread handle a signal, so on any other this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, lambda *_: handle())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


@contextmanager
def saving_on_sigterm() -> Iterator[None]:
    """For a training in this process: SIGTERM ends the process after a checkpoint."""
    try:
        with handling_sigterm(lambda: requests.put(Request(lambda: sys.exit(TERMINATED)))):
            yield
        if not requests.empty():  # it came after the last step
            sys.exit(TERMINATED)
    finally:
        drop_requests()
