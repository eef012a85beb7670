"""Follows a run in storage, for the progress bar and for MLflow."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from threading import Event, Thread
from types import TracebackType
from typing import Self

from rich import progress as bars

from detectors.errors import InputError
from ray_jobs.home import Home
from ray_jobs.runs import History, Progress, Run
from ray_jobs.terminal import messages, say
from ray_jobs.tracking import Tracker

POLL_SECONDS = 0.5


class TrackedRun:
    """Keeps MLflow in step with a run from a thread of its own. A failure there is reported once and stops nothing."""

    def __init__(self, home: Home, run: Run) -> None:
        self._home, self._run = home, run
        self._tracker: Tracker | None = None
        self._thread, self._warned = ThreadPoolExecutor(1), False
        self._latest = self._thread.submit(lambda: None)
        self.run_id: str | None = None

    def update(self) -> None:
        self._latest.cancel()  # an update that has not begun would send the same as this one
        self._latest = self._thread.submit(self._sync, "RUNNING")

    def close(self, status: str | None = None) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._sync(status)

    def _sync(self, status: str | None) -> None:
        try:
            self._tracker = self._tracker or Tracker(self._home)
            self.run_id = self._tracker.sync(self._run, status)
        except Exception as error:  # whatever MLflow, its database or its HTTP client raises
            if not self._warned:
                say(f"MLflow is not recording ({str(error)[:300]}). The same command fills it in later.")
            self._warned = True


class Monitor:
    """While it is open: a bar with the time left, a line for each epoch, and updates to MLflow."""

    def __init__(self, run: Run, epochs: int, tracked: TrackedRun | None) -> None:
        self._run, self._epochs, self._tracked = run, epochs, tracked
        history = run.read(History)
        self._shown = len(history.epochs) if history else 0
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("left"),
            console=messages,
            transient=True,
            disable=not messages.is_terminal,
            refresh_per_second=2,
            speed_estimate_period=300,
        )
        self._task = self._bar.add_task("Starting", total=epochs, completed=self._shown)
        self._stopped, self._thread = Event(), Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        if self._shown:
            say(f"Resuming after epoch {self._shown}.")
        if self._tracked:
            self._tracked.update()
        self._bar.start()
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._stopped.set()
        self._thread.join()
        self._bar.stop()
        with suppress(InputError):
            self._show_new_epochs()
        if isinstance(error, KeyboardInterrupt):
            say("Stopped. The same command resumes from the last checkpoint.")
        if self._tracked and error is not None:
            self._tracked.close("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")

    def _follow(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            with suppress(InputError):  # if storage stays away, the workers will say so
                if progress := self._run.read(Progress):
                    self._bar.update(self._task, completed=progress.epochs, description="Training")
                    if progress.saved > self._shown:
                        self._show_new_epochs()
                        if self._tracked:
                            self._tracked.update()

    def _show_new_epochs(self) -> None:
        history = self._run.read(History)
        for record in history.epochs[self._shown :] if history else ():
            left = timedelta(
                seconds=round((record.train_seconds + record.validation_seconds) * (self._epochs - record.epoch))
            )
            say(
                f"epoch {record.epoch:3}/{self._epochs}  loss {sum(record.losses.values()):.3f}  "
                f"mAP50 {record.metrics.map50:.3f}  mAP50:95 {record.metrics.map50_95:.3f}  {left} left"
            )
            self._shown = record.epoch
