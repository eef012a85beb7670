"""Writes a training's progress and checkpoints to storage, in the background."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event, Thread
from types import TracebackType
from typing import Self

from data_io import storage
from detectors.errors import InputError
from detectors.training.trainer import Trainer
from ray_jobs.store.lease import LeaseLostError, require_lease
from ray_jobs.store.runs import History, Progress, Run

PROGRESS_SECONDS = 1.0


class CheckpointWriter:
    """The history follows the checkpoint, so an epoch that anyone has seen is never trained again.

    Training never waits for storage: a checkpoint that has not left yet gives way to the next.
    """

    def __init__(self, run: Run, token: str, trainer: Trainer) -> None:
        self._run, self._token, self._trainer = run, token, trainer
        self._saved = len(trainer.history)
        self._uploader, self._stopped = ThreadPoolExecutor(1), Event()
        self._waiting: list[tuple[bytes | None, History]] = [(None, History(epochs=trainer.history))]
        self._uploader.submit(self._commit)
        Thread(target=self._report_progress, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._stopped.set()
        self._uploader.shutdown()
        if error is None and self._trainer.interruption:
            raise self._trainer.interruption

    def save(self) -> None:
        """Copies the state now."""
        self._waiting[:] = [(self._trainer.checkpoint().to_bytes(), History(epochs=self._trainer.history))]
        self._uploader.submit(self._commit)

    def _commit(self) -> None:
        if not self._waiting:
            return
        data, history = self._waiting.pop()
        try:
            require_lease(self._run, self._token)
            if data:
                if storage.exists(self._run.checkpoint):
                    storage.move(self._run.checkpoint, self._run.earlier_checkpoint)
                storage.write_bytes(self._run.checkpoint, data)
            self._run.write(history)
            self._saved = len(history.epochs)
        except Exception as error:
            self._trainer.interruption = error

    def _report_progress(self) -> None:
        while not self._stopped.wait(PROGRESS_SECONDS):
            try:
                with suppress(InputError):  # it only moves the bar
                    require_lease(self._run, self._token)
                    self._run.write(Progress(epochs=self._trainer.progress, saved=self._saved))
            except LeaseLostError as error:
                self._trainer.interruption = error
