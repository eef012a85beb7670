"""Follows a run in storage, for the progress bar and for MLflow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from detectors.training.history import EpochRecord
from ray_jobs.background import polling
from ray_jobs.store.logs import LogFollower
from ray_jobs.store.runs import History, Progress, Run
from ray_jobs.terminal import messages, progress_bar, say
from ray_jobs.tracking import BackgroundTracker

POLL_SECONDS = 0.5


class CaptureNotice:
    """Says once that a GPU runs its steps eagerly."""

    def __init__(self) -> None:
        self._said = False

    def see(self, record: EpochRecord) -> None:
        if record.capture_failure and not self._said:
            self._said = True
            say(f"The step runs eagerly, which is as exact but slower. As a CUDA graph: {record.capture_failure}")


@contextmanager
def showing_progress(run: Run, epochs: int, tracker: BackgroundTracker, logs: bool) -> Iterator[None]:
    """While it is open: a bar with the time left, a line for each epoch, and updates to MLflow.

    With `logs`, it also shows what the ranks log.
    """
    earlier, bar = run.read(History), progress_bar()
    shown = len(earlier.epochs) if earlier else 0
    task, ending = bar.add_task("Starting", total=epochs, completed=shown), False
    notice, follower = CaptureNotice(), LogFollower(run) if logs else None

    def look() -> None:
        nonlocal shown
        for line in follower.new_lines() if follower else ():
            messages.print(line, soft_wrap=True)
        if progress := run.read(Progress):
            bar.update(task, completed=progress.epochs, description="Training")
        if (ending or (progress and progress.saved > shown)) and (history := run.read(History)):
            for record in history.epochs[shown:]:
                notice.see(record)
                say(_line(record, epochs))
                shown = record.epoch
            tracker.update(lambda mlflow: mlflow.sync(run, "RUNNING"))

    if shown:
        say(f"Resuming after epoch {shown}.")
    tracker.update(lambda mlflow: mlflow.sync(run, "RUNNING"))
    try:
        with bar, polling(look, run.poll_seconds(POLL_SECONDS)):
            try:
                yield
            finally:
                ending = True
    except BaseException as error:
        if stopped := isinstance(error, KeyboardInterrupt | SystemExit):  # Ray turns a job's stop into an exit
            say("Stopped. The same command resumes from the last checkpoint.")
        tracker.close(lambda mlflow: mlflow.sync(run, "KILLED" if stopped else "FAILED"))
        raise


def _line(record: EpochRecord, epochs: int) -> str:
    left = timedelta(seconds=round((record.train_seconds + record.validation_seconds) * (epochs - record.epoch)))
    return (
        f"epoch {record.epoch:3}/{epochs}  loss {sum(record.losses.values()):.3f}  "
        f"mAP50 {record.metrics.map50:.3f}  mAP50:95 {record.metrics.map50_95:.3f}  {left} left"
    )
