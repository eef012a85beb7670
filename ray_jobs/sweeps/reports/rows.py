"""A sweep's figures: for each variant, the mean and spread over its seeds,
and its difference from the baseline.
"""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy import stats

from detectors.evaluation.metrics import Scores
from ray_jobs.store.runs import Cost, Folder, History, Result
from ray_jobs.sweeps.records import VariantRecord, read_sweep, run_of


class Spread(BaseModel):
    """A figure's mean over seeds.

    `std` is the sample's, and None for one value.
    """

    mean: float
    std: float | None
    n: int
    values: list[float]

    @staticmethod
    def of(values: Sequence[float]) -> Spread:
        std = statistics.stdev(values) if len(values) > 1 else None
        return Spread(mean=statistics.mean(values), std=std, n=len(values), values=list(values))


class Difference(BaseModel):
    """Welch's 95% interval, which needs two seeds on each side.

    Without one, a difference counts as noise.
    """

    mean: float
    low: float | None = None
    high: float | None = None
    within_noise: bool = True

    @staticmethod
    def of(own: Spread, baseline: Spread) -> Difference:
        mean = own.mean - baseline.mean
        if min(own.n, baseline.n) < 2:
            return Difference(mean=mean)
        with warnings.catch_warnings(action="ignore"):  # about samples with no spread
            interval = stats.ttest_ind(own.values, baseline.values, equal_var=False).confidence_interval(0.95)
        low, high = np.nan_to_num(interval, nan=mean)
        return Difference(mean=mean, low=low, high=high, within_noise=low <= 0 <= high)


class Row(BaseModel):
    """Figures are fractions, on `split`.

    `runs` are the folders of `seeds`. `missing` says why the others have none.

    Where `split` is the test split, `validation` has the same weights' figures on the validation
    split.
    """

    name: str
    settings: dict[str, object]
    seeds: list[int]
    runs: list[str]
    missing: dict[int, str]
    split: str | None
    metrics: dict[str, Spread]
    validation: dict[str, Spread]
    per_class: dict[str, dict[str, Spread]]
    difference: dict[str, Difference] = {}
    cost: Cost | None
    paper: dict[str, str]

    @property
    def fps(self) -> float | None:
        cost = self.cost
        return 1000 / (cost.preparing_ms + cost.inference_ms + cost.selecting_ms) if cost else None


def read_rows(folder: Folder) -> list[Row]:
    baseline, *others = rows = [_row(folder, variant) for variant in read_sweep(folder).variants]
    for row in others:
        row.difference = {
            key: Difference.of(own, baseline.metrics[key]) for key, own in row.metrics.items() if baseline.metrics
        }
    return rows


def _row(folder: Folder, variant: VariantRecord) -> Row:
    runs = {trial.seed: run_of(folder, trial.run) for trial in variant.trials}
    results = {seed: result for seed, run in runs.items() if (result := run.read(Result))}
    metrics = [result.metrics for result in results.values()]
    histories = ((result, runs[seed].read(History)) for seed, result in results.items() if result.split == "test")
    validation = [history.epochs[result.epoch - 1].metrics for result, history in histories if history]
    return Row(
        name=variant.name,
        settings=variant.settings,
        seeds=list(results),
        runs=[runs[seed].uri for seed in results],
        missing={
            trial.seed: trial.failure or "It has not finished." for trial in variant.trials if trial.seed not in results
        },
        split=next((result.split for result in results.values()), None),
        metrics=_spreads(metrics),
        validation=_spreads(validation),
        per_class={
            name: _spreads([each.per_class[name] for each in metrics])
            for name in (metrics[0].per_class if metrics else ())
        },
        cost=next(filter(None, (run.read(Cost) for run in runs.values())), None),
        paper=variant.paper,
    )


def _spreads(figures: Sequence[Scores]) -> dict[str, Spread]:
    return {key: Spread.of([getattr(each, key) for each in figures]) for key in Scores.model_fields if figures}
