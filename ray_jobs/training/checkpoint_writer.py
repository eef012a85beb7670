"""Writes a training's progress and checkpoints to storage, in the background."""

from __future__ import annotations

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from threading import Event, Thread
from types import TracebackType
from typing import Self

from data_io import storage
from detectors.checkpoint import Checkpoint
from detectors.errors import InputError
from detectors.training.trainer import Trainer
from ray_jobs.cluster import stopping
from ray_jobs.store.lease import LeaseLostError, require_lease
from ray_jobs.store.runs import History, Progress, Run
from ray_jobs.terminal import log

PROGRESS_SECONDS = 1.0
CHECKPOINT_SECONDS = 300
"""A longer epoch is saved in its middle too, this often."""


class CheckpointWriter:
    """The history follows the checkpoint, so an epoch that anyone has seen is never trained again.

    Training never waits for storage: a checkpoint that has not left yet gives way to the next.
    """

    def __init__(self, run: Run, token: str, trainer: Trainer) -> None:
        self._run, self._token, self._trainer = run, token, trainer
        self._saved, self._saved_at = len(trainer.history), time.monotonic()
        trainer.between_steps = self._save_if_due
        self._uploader, self._stopped = ThreadPoolExecutor(1), Event()
        self._waiting: list[tuple[Checkpoint | None, History]] = [(None, History(epochs=trainer.history))]
        self._uploader.submit(self._commit)
        Thread(target=self._report_progress, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._stopped.set()
        self._trainer.between_steps = lambda: None
        self._uploader.shutdown()
        if error is None and self._trainer.interruption:
            raise self._trainer.interruption

    def save(self) -> Future[None]:
        """Copies the state now, and stores it later."""
        self._waiting[:] = [(self._trainer.checkpoint().on_host(), History(epochs=self._trainer.history))]
        self._saved_at = time.monotonic()
        return self._uploader.submit(self._commit)

    def _save_if_due(self) -> None:
        request = None if stopping.requests.empty() else stopping.requests.get()
        if not request and time.monotonic() < self._saved_at + CHECKPOINT_SECONDS:
            return
        if self._trainer.learner.is_finite():  # or it would replace the last good one
            stored = self.save()
            if request:
                stored.result()
                log.debug("Saved on notice, %.2f epochs in.", self._trainer.progress)
        if request:
            request.then()

    def _commit(self) -> None:
        if not self._waiting:
            return
        checkpoint, history = self._waiting.pop()
        try:
            data = checkpoint.to_bytes() if checkpoint else None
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
        while not self._stopped.wait(self._run.poll_seconds(PROGRESS_SECONDS)):
            try:
                with suppress(InputError):  # it only moves the bar
                    require_lease(self._run, self._token)
                    self._run.write(Progress(epochs=self._trainer.progress, saved=self._saved))
            except LeaseLostError as error:
                self._trainer.interruption = error
