"""The logs in a run's folder: one for each rank, and one for the driver."""

from __future__ import annotations

import logging
import socket
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from threading import Event

from data_io import storage
from detectors.errors import InputError, PreemptedError
from ray_jobs.background import PARTING_SECONDS, in_background
from ray_jobs.store.runs import Run
from ray_jobs.terminal import LOG_FORMAT, log, printable


class _StoredLog(logging.Handler):
    """Writes from a thread of its own, so that an outage of storage doesn't hold up training."""

    def __init__(self, uri: str) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(LOG_FORMAT))
        self._uri, self._lines, self._changed, self._ending = uri, list[str](), Event(), False
        self._writer = in_background(self._keep_writing)

    def filter(self, record: logging.LogRecord) -> bool:
        return record.name == log.name or record.levelno >= logging.WARNING

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(printable(self.format(record)) + "\n")
        self._changed.set()

    def finish(self) -> None:
        self._ending = True
        self._changed.set()
        wait([self._writer], PARTING_SECONDS)

    def _keep_writing(self) -> None:
        earlier, ending = storage.read_bytes(self._uri) if storage.exists(self._uri) else b"", False
        while not ending:
            self._changed.wait()
            self._changed.clear()
            ending = self._ending
            with suppress(InputError):  # the run itself reports what is wrong with storage
                storage.write_bytes(self._uri, earlier + "".join(self._lines).encode(errors="replace"))


@contextmanager
def logging_to(run: Run, writer: str) -> Iterator[None]:
    """Adds this process's log to the run's, with the traceback of whatever ends the block."""
    handler, loggers = _StoredLog(storage.join(run.logs, f"{writer}.log")), (log, logging.getLogger())
    for logger in loggers:
        logger.addHandler(handler)
    try:
        log.debug("Started on %s.", socket.gethostname())
        yield
    except BaseException as error:
        was_stopped = isinstance(error, KeyboardInterrupt | SystemExit | PreemptedError)
        log.debug("Stopped." if was_stopped else "Failed.", exc_info=True)
        raise
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.finish()


class LogFollower:
    """Reads what other processes add to a run's logs."""

    def __init__(self, run: Run) -> None:
        self._run, self._read = run, dict[str, int]()
        self.new_lines()

    def new_lines(self) -> list[str]:
        lines = []
        for uri in storage.children(self._run.logs):
            if storage.name(uri).startswith("rank-"):
                text = storage.read_bytes(uri).decode(errors="replace").splitlines()
                lines += [f"{storage.stem(uri)}: {line}" for line in text[self._read.get(uri, 0) :]]
                self._read[uri] = len(text)
        return lines
