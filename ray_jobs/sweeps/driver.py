"""The driver of a sweep: plans every trial,
trains those that are missing, and writes the report.
"""

from __future__ import annotations

import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal

from pydantic import BaseModel

from data_io import storage
from data_io.digests import digest
from detectors.errors import RunError
from ray_jobs.background import polling
from ray_jobs.store.runs import Folder, History, Progress, Result
from ray_jobs.sweeps.definition import Search, Sweep, Variant
from ray_jobs.sweeps.mlflow_view import SweepView
from ray_jobs.sweeps.placing import describe_placement
from ray_jobs.sweeps.records import SweepManifest, Trial, VariantRecord, read_probes, run_of
from ray_jobs.sweeps.reports.cost import measure_costs
from ray_jobs.sweeps.reports.files import write_report
from ray_jobs.terminal import progress_bar, say
from ray_jobs.tracking import BackgroundTracker
from ray_jobs.training.planner import Planned, Planner, open_planner
from ray_jobs.training.progress import CaptureNotice

POLL_SECONDS, REMOTE_POLL_SECONDS = 2.0, 10.0

Grid = list[tuple[Variant, list[Planned]]]


class TrialStatus(BaseModel):
    name: str
    seed: int
    status: Literal["done", "failed", "started", "pending"]
    run: str
    failure: str | None


class SweepOutcome(BaseModel):
    """The outcome of `sweep`.

    `sweep` is the folder that holds the report. `placement` says, in a dry run, where the trials
    would go.
    """

    sweep: str
    trials: list[TrialStatus]
    placement: list[str] = []


def run_sweep(
    sweep: Sweep, data: str | os.PathLike[str], home: str | os.PathLike[str] | None = None, *, dry_run: bool = False
) -> SweepOutcome:
    """A trial that fails is in the outcome with its cause, and stops no other."""
    with open_planner(data, home) as planner, ExitStack() as ray:
        for variant in sweep.variants:
            planner.machines(variant.experiment)
        grid, folder = _plan(sweep, sweep.variants, planner), _folder(sweep, planner)
        search, failures = sweep.file.search, dict[str, str]()
        if dry_run:
            trials = _trials(grid)
            lines = describe_placement(trials, [each for each in trials if not each.run.is_done()], sweep.file.per_gpu)
            return _outcome(folder, grid, failures).model_copy(update={"placement": list(lines)})
        tracker, view = BackgroundTracker(planner.home), SweepView(folder)
        _record(sweep, planner, folder, grid, failures)
        try:
            if search:
                grid += _plan(sweep, _winners(sweep, search, planner, folder, ray), planner)
                _record(sweep, planner, folder, grid, failures)
            trials = _trials(grid)
            pending = [planned for planned in trials if not planned.run.is_done()]
            say(f"Sweep {folder.name}: {len(trials) - len(pending)} of {len(trials)} trials are done.")
            if pending:
                from ray_jobs.cluster.connection import connection
                from ray_jobs.sweeps.ray_tune import run_trials

                ray.enter_context(connection())
                with _following(grid, pending, tracker, view):
                    failures = run_trials(trials, pending, planner.home, sweep.file.per_gpu)
                failures = {
                    each.run.name: failures.get(each.run.name, "It ended without a result.")
                    for each in pending
                    if not each.run.is_done()
                }
                _record(sweep, planner, folder, grid, failures)
            ray.close()  # a private Ray's idle processes would disturb the timing
            measure_costs([own for _, own in grid], planner.on_cluster)
            write_report(folder)
        except KeyboardInterrupt:
            say("Stopped. The same command goes on from the trials' last checkpoints.")
            raise
        finally:
            tracker.close(view.sync_all)
        return _outcome(folder, grid, failures)


def _plan(sweep: Sweep, variants: Sequence[Variant], planner: Planner) -> Grid:
    return [(variant, [planner.plan(variant.with_seed(seed)) for seed in sweep.file.seeds]) for variant in variants]


def _trials(grid: Grid) -> list[Planned]:
    """Seed by seed, so that an unfinished sweep already has every row."""
    return list({each.run: each for row in zip(*(own for _, own in grid), strict=True) for each in row}.values())


def _folder(sweep: Sweep, planner: Planner) -> Folder:
    """Named by its variants' content, so more seeds extend a sweep
    and any other change starts another.
    """
    content = [(variant.name, planner.plan(variant.experiment).run.name) for variant in sweep.variants]
    space = sweep.file.search and sweep.file.search.model_dump(include={"space"})
    return planner.home.sweep(f"{re.sub(r'[^A-Za-z0-9_-]', '_', sweep.name)[:60]}-{digest(content, space)[:10]}")


def _winners(sweep: Sweep, search: Search, planner: Planner, folder: Folder, ray: ExitStack) -> list[Variant]:
    if len(probes := read_probes(folder)) < search.trials:
        from ray_jobs.cluster.connection import connection
        from ray_jobs.sweeps.search import run_probes

        say(f"Searching: {len(probes)} of {search.trials} probes are done.")
        ray.enter_context(connection())
        run_probes(sweep, search, planner, folder, probes)
        if not (probes := read_probes(folder)):
            raise RunError("Every probe of the search failed. Try its settings with `satdet train` to see why.")
    variants = {variant.name: variant for variant in (sweep.variant(probe.settings) for probe in probes)}
    return list(variants.values())[: search.winners]


def _record(sweep: Sweep, planner: Planner, folder: Folder, grid: Grid, failures: Mapping[str, str]) -> None:
    """Seeds that an earlier command trained stay in the sweep."""
    earlier, paper = folder.read(SweepManifest), sweep.file.paper
    storage.clear_leftovers(folder.uri)
    variants = [
        VariantRecord(
            name=variant.name,
            settings=variant.settings,
            trials=[Trial(seed=each.plan.seed, run=each.run.name, failure=failures.get(each.run.name)) for each in own],
            paper=paper.figures.get(variant.name, {}) if paper else {},
        )
        for variant, own in grid
    ]
    before = {variant.name: variant.trials for variant in earlier.variants} if earlier else {}
    for variant in variants:
        others = (trial for trial in before.get(variant.name, ()) if trial.seed not in sweep.file.seeds)
        variant.trials[:0] = [trial for trial in others if run_of(folder, trial.run).read(Result)]
    contents = SweepManifest(
        token=earlier.token if earlier else uuid.uuid4().hex,
        name=sweep.name,
        title=sweep.file.title or sweep.name,
        started_at=earlier.started_at if earlier else time.time(),
        source=planner.data,
        paper_source=paper.source if paper else None,
        variants=variants,
    )
    folder.write(contents)


@contextmanager
def _following(grid: Grid, pending: Sequence[Planned], tracker: BackgroundTracker, view: SweepView) -> Iterator[None]:
    """While it is open: a bar, a line for each trial that ends, and updates to MLflow."""
    names = {each.run.name: f"{variant.name} seed {each.plan.seed}" for variant, own in grid for each in own}
    bar, waiting, started = progress_bar(), list(pending), set[str]()
    task, notice = bar.add_task("Trials", total=len(pending)), CaptureNotice()

    def look() -> None:
        shares = 0.0
        for planned in list(waiting):
            if result := planned.run.read(Result):
                if history := planned.run.read(History):
                    notice.see(history.epochs[-1])
                waiting.remove(planned)
                started.add(planned.run.name)
                figures = f"mAP50 {result.metrics.map50:.3f}  mAP50:95 {result.metrics.map50_95:.3f}"
                say(f"{len(pending) - len(waiting):3}/{len(pending)}  {figures}  {names[planned.run.name]}")
            elif progress := planned.run.read(Progress):
                started.add(planned.run.name)
                shares += progress.epochs / planned.plan.recipe.epochs
        bar.update(task, completed=len(pending) - len(waiting) + shares)
        tracker.update(lambda mlflow: view.sync_running(mlflow, started))

    with bar, polling(look, POLL_SECONDS if storage.is_local(pending[0].run.uri) else REMOTE_POLL_SECONDS):
        yield


def _outcome(folder: Folder, grid: Grid, failures: Mapping[str, str]) -> SweepOutcome:
    def status(planned: Planned) -> Literal["done", "failed", "started", "pending"]:
        if planned.run.name in failures:
            return "failed"
        return "done" if planned.run.is_done() else "started" if planned.run.read(Progress) else "pending"

    trials = [
        TrialStatus(
            name=variant.name,
            seed=each.plan.seed,
            status=status(each),
            run=each.run.uri,
            failure=failures.get(each.run.name),
        )
        for variant, own in grid
        for each in own
    ]
    return SweepOutcome(sweep=folder.uri, trials=trials)
