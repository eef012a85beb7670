"""The commands `train`, `sweep`, `evaluate` and `runs` as functions."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ray_jobs.experiment import DATA_KEYS, KEYS, as_written, keys_named, load_data_settings, load_experiment
from ray_jobs.imports import import_files

if TYPE_CHECKING:
    from ray_jobs.prediction.evaluation import Evaluation
    from ray_jobs.store.listing import ListedRun
    from ray_jobs.sweeps.driver import SweepOutcome
    from ray_jobs.train import Outcome

type Location = str | os.PathLike[str]
type Settings = str | Mapping[str, object]
"""`"recipe.epochs=3"`, or `{"recipe.epochs": 3}`."""


def train(
    model: Location,
    data: Location,
    /,
    *settings: Settings,
    home: Location | None = None,
    in_process: bool = False,
    again: bool = False,
    resume: str | None = None,
    **keywords: object,
) -> Outcome:
    """Trains a bundled model or a YAML file's, resumes it, or returns the finished run at once.

    A keyword is a setting without its section: `epochs=3` is `recipe.epochs=3`.
    """
    experiment = load_experiment(os.fspath(model), _written(settings, keywords, KEYS))
    from ray_jobs.train import train

    return train(experiment, data, home, in_process=in_process, again=again, resume=resume)


def sweep(
    sweep: Location,
    data: Location,
    /,
    *settings: Settings,
    home: Location | None = None,
    dry_run: bool = False,
    **keywords: object,
) -> SweepOutcome:
    """Trains the missing trials of a bundled sweep or a YAML file's, and writes its report."""
    from ray_jobs.sweeps.definition import OWN_KEYS, load_sweep
    from ray_jobs.sweeps.driver import run_sweep

    definition = load_sweep(os.fspath(sweep), _written(settings, keywords, (*OWN_KEYS, *KEYS)))
    return run_sweep(definition, data, home, dry_run=dry_run)


def evaluate(
    weights: Location | Sequence[Location],
    data: Location,
    /,
    *settings: Settings,
    split: str | None = None,
    home: Location | None = None,
    out: Location | None = None,
    imports: Sequence[Location] = (),
    **keywords: object,
) -> Evaluation:
    """Scores one or more weights on whole scenes.

    The settings are `data.*`, and by default the weights' own.
    """
    from ray_jobs.prediction.evaluation import evaluate

    import_files(imports)
    written, several = (
        _written(settings, keywords, DATA_KEYS),
        [weights] if isinstance(weights, str | os.PathLike) else weights,
    )
    return evaluate(several, data, split, settings=load_data_settings(written) if written else None, home=home, out=out)


def runs(home: Location | None = None) -> list[ListedRun]:
    """The runs of a home, the oldest first."""
    from ray_jobs.store.home import Home
    from ray_jobs.store.listing import list_runs

    return list_runs(Home.at(home))


def _written(settings: Sequence[Settings], keywords: Mapping[str, object], known: Sequence[str]) -> list[str]:
    """As the command line takes them."""
    named = {key if key in known else next(iter(keys_named(key, known)), key): value for key, value in keywords.items()}
    return [
        text
        for each in (*settings, named)
        for text in ([each] if isinstance(each, str) else (f"{key}={as_written(value)}" for key, value in each.items()))
    ]
