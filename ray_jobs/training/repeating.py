"""The command that repeats a run, and the run's settings as that command line takes them."""

from __future__ import annotations

from typing import Any

from data_io.settings import DataSettings
from ray_jobs.experiment import Experiment, as_written, build_experiment, bundled, flatten
from ray_jobs.training.plan import Plan

BASELINES = {"yolov5": "yolov5s", "yolov8": "yolov8s", "yolox": "yolox", "rcnn": "mask_rcnn"}
LABELS = {"name", "model_name", "recipe_name", "variant"}


def repeating_arguments(experiment: Experiment, imports: list[str]) -> list[str]:
    """A bundled model, and the settings that differ from it.

    They need none of the user's YAML files.
    """
    model, family = experiment.model_name, experiment.model.family
    if model not in bundled("models") or build_experiment(model, {}).model.family != family:
        model = BASELINES[family]
    is_bundled = experiment.recipe_name in ("paper", *bundled("recipes"))
    recipe = {"recipe": experiment.recipe_name} if is_bundled and experiment.recipe_name != "fast" else {}
    usual, own = (_values(each) for each in (build_experiment(model, recipe), experiment))
    chosen = {key: value for key, value in own.items() if key not in experiment.idle_keys() and value != usual[key]}
    chosen |= {key: value for key, value in (("imports", imports), ("name", experiment.name)) if value}
    return [model, *(f"{key}={as_written(value)}" for key, value in (recipe | chosen).items())]


def used_settings(experiment: Experiment, plan: Plan, imports: list[str]) -> dict[str, str]:
    """Every setting that has an effect,
    with the values that were chosen for this data and these machines.
    """
    data = DataSettings(**plan.dataset.manifest.settings.given(), resize=experiment.data.resize)
    update = {"recipe": plan.recipe, "data": data, "workers": plan.workers}
    update |= {"device": plan.hardware.kind, "precision": plan.hardware.precision}
    values = _values(experiment.model_copy(update=update)) | {"imports": imports}
    left_out = {*experiment.idle_keys(), *(key for key in ("init", "imports") if not values[key])}
    return {key: as_written(value) for key, value in values.items() if key not in left_out}


def _values(experiment: Experiment) -> dict[str, Any]:
    return flatten(experiment.model_dump(mode="json", exclude={*LABELS, "imports"}))
