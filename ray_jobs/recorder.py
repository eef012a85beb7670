"""Writes a training's progress and checkpoints to storage, in the background."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from threading import Event
from types import TracebackType
from typing import Self

from data_io import storage
from detectors.errors import InputError
from detectors.training.trainer import Trainer
from ray_jobs.runs import History, Progress, Run

PROGRESS_SECONDS = 1.0


class Recorder:
    """The history follows the checkpoint, so an epoch that anyone has seen is never trained again."""

    def __init__(self, run: Run, trainer: Trainer) -> None:
        self._run, self._trainer = run, trainer
        self._saved = len(trainer.history)
        self._threads, self._stopped = ThreadPoolExecutor(2), Event()
        self._upload: Future[None] = self._threads.submit(run.write, History(epochs=trainer.history))
        self._threads.submit(self._report_progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._stopped.set()
        self._threads.shutdown()
        if error is None:
            self._upload.result()

    def save(self) -> None:
        """Copies the state now, and waits only if the previous checkpoint is still on its way."""
        data, history = self._trainer.checkpoint().to_bytes(), History(epochs=self._trainer.history)
        self._upload.result()
        self._upload = self._threads.submit(self._commit, data, history)

    def _commit(self, data: bytes, history: History) -> None:
        storage.write_bytes(self._run.checkpoint, data)
        self._run.write(history)
        self._saved = len(history.epochs)

    def _report_progress(self) -> None:
        while not self._stopped.wait(PROGRESS_SECONDS):
            with suppress(InputError):  # it only moves the bar
                self._run.write(Progress(epochs=self._trainer.progress, saved=self._saved))
