"""Calls on threads that do not keep the process alive, so that Ctrl-C ends it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from queue import SimpleQueue
from threading import Event, Thread

from detectors.errors import InputError

PARTING_SECONDS = 10


def in_background[Answer](call: Callable[[], Answer]) -> Future[Answer]:
    outcome: Future[Answer] = Future()
    Thread(target=copy_context().run, args=(_settle, outcome, call), daemon=True).start()
    return outcome


def _settle[Answer](outcome: Future[Answer], call: Callable[[], Answer]) -> None:
    try:
        outcome.set_result(call())
    except BaseException as error:
        outcome.set_exception(error)


@contextmanager
def prefetching[Answer](items: Generator[Answer]) -> Iterator[Callable[[], Future[Answer | None]]]:
    """Gives a function that starts on the next item, or on None after the last.

    One thread makes them all, because rasterio's files must close on the thread that opened them.
    """
    wanted: SimpleQueue[Future[Answer | None] | None] = SimpleQueue()

    def serve() -> None:
        with closing(items):
            while outcome := wanted.get():
                _settle(outcome, lambda: next(items, None))

    def start_next() -> Future[Answer | None]:
        wanted.put(outcome := Future[Answer | None]())
        return outcome

    server = in_background(serve)
    try:
        yield start_next
    finally:
        wanted.put(None)
        wait([server], PARTING_SECONDS)


@contextmanager
def polling(look: Callable[[], object], seconds: float) -> Iterator[None]:
    """Calls `look` at this interval while it is open, and once at the end."""
    stopped = Event()

    def keep_looking() -> None:
        ending = False
        while not ending:
            ending = stopped.wait(seconds)
            with suppress(InputError):  # if storage stays away, whoever works on it will say so
                look()

    looker = in_background(keep_looking)
    try:
        yield
    finally:
        stopped.set()
        wait([looker], PARTING_SECONDS)
