"""A sweep in MLflow: a parent run that holds the report, and a child for each variant and seed."""

from __future__ import annotations

from collections.abc import Container

from data_io import storage
from ray_jobs.store.runs import Folder, Progress
from ray_jobs.sweeps.definition import label
from ray_jobs.sweeps.records import SweepManifest, read_probes, run_of
from ray_jobs.sweeps.reports.files import FILES, report_text
from ray_jobs.tracking import Membership, Tracker


class SweepView:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._sent: dict[tuple[str, str], object] = {}

    def sync_running(self, tracker: Tracker, runs: Container[str]) -> None:
        """Sends those of these runs that have moved since they were last sent."""
        contents = self._folder.read(SweepManifest)
        if contents is None:
            return
        parent = self._parent(tracker, contents)
        if not self._sent:
            tracker.client.update_run(parent, "RUNNING")  # it may have ended once, with fewer seeds
        for variant in contents.variants:
            for run in (run_of(self._folder, trial.run) for trial in variant.trials if trial.run in runs):
                progress = run.read(Progress)
                state = run.is_done() or (progress and f"{progress.saved} saved")
                if state and state != self._sent.get((variant.name, run.name)):
                    tracker.sync(run, "RUNNING", Membership(parent, contents.name, variant.name))
                    self._sent[variant.name, run.name] = state

    def sync_all(self, tracker: Tracker, ended: bool = True) -> list[str]:
        """Sends everything, and returns the runs' names.

        If the sweep has `ended`, what is unfinished was stopped.
        """
        contents = self._folder.read(SweepManifest)
        if contents is None:
            return []
        parent = self._parent(tracker, contents)
        unfinished = "KILLED" if ended else None
        trials = [(variant.name, trial.run, trial.failure) for variant in contents.variants for trial in variant.trials]
        probes = [(f"probe {label(probe.settings)}", probe.run, None) for probe in read_probes(self._folder)]
        for variant, name, failure in trials + probes:
            membership = Membership(parent, contents.name, variant)
            tracker.sync(run_of(self._folder, name), "FAILED" if failure else unfinished, membership)
        whole = all(run_of(self._folder, name).is_done() for _, name, _ in trials)
        status = "FINISHED" if whole else "FAILED" if any(failure for *_, failure in trials) else unfinished
        files = [uri for name in FILES if storage.exists(uri := storage.join(self._folder.uri, name))]
        tracker.close_sweep(parent, status, report_text(self._folder) if files else None, files)
        return [name for _, name, _ in trials + probes]

    def _parent(self, tracker: Tracker, contents: SweepManifest) -> str:
        return tracker.open_sweep(contents.token, contents.name, contents.title, contents.started_at, self._folder.uri)
