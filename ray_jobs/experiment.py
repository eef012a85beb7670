"""An experiment's settings: bundled or user YAML, with `key=value` on top."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from data_io import storage
from data_io.augment import Augmentation
from data_io.settings import CONFIGS, DataSettings
from data_io.yaml_text import parse_yaml, read_mapping
from detectors.errors import InputError, validating
from detectors.registry import Part, look_up
from detectors.spec import PART_FIELDS, ModelSpec
from detectors.training.settings import Auto, Optimisation
from ray_jobs.imports import import_files

MAX_BATCH = 65_536
BatchSize = Annotated[Annotated[int, Field(ge=1, le=MAX_BATCH)] | None, Auto]


class Recipe(Augmentation, Optimisation):
    """How a model is trained. The batches are totals over all workers."""

    batch: BatchSize
    full_size_batch: BatchSize

    def most_workers(self) -> int:
        """Each needs an image."""
        return min(self.batch or MAX_BATCH, self.full_size_batch or MAX_BATCH)


class IdleSettingError(InputError):
    """A key that has no effect beside the others."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(key, reason)
        self.key, self.reason = key, reason

    def __str__(self) -> str:
        return f"{self.key} has no effect {self.reason}."


def as_list(value: Any) -> Any:
    """Reads a single value as a list of one, so that `imports=mine.py` works."""
    return [value] if isinstance(value, str) else value or []


class Experiment(BaseModel):
    """The settings of one training. None means that a value is taken from the hardware.

    `name` is the user's name for the run. `model_name`, `recipe_name` and `variant` only label it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    name: str | None = Field(None, pattern=r"^\w[\w.-]{0,99}$")
    model_name: str
    recipe_name: str
    variant: str | None = None
    model: ModelSpec
    recipe: Recipe
    data: DataSettings = DataSettings()
    seed: int = Field(0, ge=0, lt=2**32)
    workers: int | None = Field(None, ge=1)
    device: Literal["cpu", "cuda"] | None = None
    precision: Literal["float32", "bfloat16", "float16"] | None = None
    sync_norm: bool = False
    compile: bool = False
    init: str | None = None
    imports: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()

    def parts(self) -> list[Part]:
        return [*self.model.parts(), *([Part("loss", self.recipe.loss)] if self.recipe.loss else [])]

    def idle_keys(self) -> dict[str, str]:
        return _idle_keys(self.model, self.recipe.crop)

    @model_validator(mode="after")
    def _give_every_worker_an_image(self) -> Self:
        for key, batch in self.recipe.model_dump(include={"batch", "full_size_batch"}).items():
            if batch and self.workers and self.workers > batch:
                raise ValueError(f"recipe.{key}={batch} is the total, and cannot feed {self.workers} workers")
        return self


_SECTION_KEYS: dict[str, type[BaseModel]] = {"model": ModelSpec, "recipe": Recipe, "data": DataSettings}
FILE_KEYS = ("model", "recipe", "data", "init")
"""Their values may be locations."""
DATA_KEYS = ("data", *(f"data.{key}" for key in DataSettings.model_fields))
KEYS = (
    *(key for key in Experiment.model_fields if key not in ("model_name", "recipe_name", "variant", "model")),
    *(f"{section}.{key}" for section, kind in _SECTION_KEYS.items() for key in kind.model_fields),
)


def bundled(folder: str) -> list[str]:
    return sorted(path.stem for path in (CONFIGS / folder).glob("*.yaml"))


def load_experiment(model: str, settings: Sequence[str] = ()) -> Experiment:
    """Reads and checks the settings of one training.

    `model` is a bundled name or a YAML file, and `settings` are `key=value` as on the command line.
    """
    return build_experiment(model, parse_settings(settings, KEYS))


def build_experiment(model: str, settings: Mapping[str, Any]) -> Experiment:
    """Builds an experiment from settings that are already parsed, by their dotted keys."""
    given = dict(settings)
    if scaled := re.fullmatch(r"(yolov[58])([nml])(\.pt)?", model):
        raise InputError(f"There is no model named {model!r}. Use {scaled[1]}s model.scale={scaled[2]}.")
    model_fields = read_config("models", "model", model)
    with validating(model):
        family = given.get("model.family", ModelSpec(**model_fields).family)
    recipe_name = str(given.pop("recipe", "fast"))
    values = flatten({"model": model_fields}) | _recipe(recipe_name, family) | _data(given) | given
    idle = _idle_keys(ModelSpec.model_construct(**_nest(values)["model"]), values["recipe.crop"])
    if unused := sorted(given.keys() & idle.keys()):
        raise IdleSettingError(unused[0], idle[unused[0]])
    with validating("Settings"):
        experiment = Experiment(model_name=storage.stem(model), recipe_name=storage.stem(recipe_name), **_nest(values))
    import_files(experiment.imports)
    # Looking a part up loads torch, which the bundled models' own parts needn't wait for.
    if (
        model not in bundled("models")
        or experiment.recipe.loss
        or given.keys() & {f"model.{key}" for key in PART_FIELDS}
    ):
        for part in experiment.parts():
            look_up(part)
    return experiment


def _idle_keys(spec: ModelSpec, crop: object) -> dict[str, str]:
    """The keys that have no effect beside the others, each with the reason."""
    idle = {f"model.{name}": f"without {needed}" for name, needed in spec.idle_fields().items()}
    if crop == "none":
        of_crops = "recipe.object_share", "recipe.full_size_share", "recipe.full_size_batch"
        idle |= dict.fromkeys(of_crops, "with recipe.crop=none")
    return idle | ({"recipe.loss": "without a YOLO family"} if spec.family == "rcnn" else {})


def load_data_settings(settings: Sequence[str]) -> DataSettings:
    given = parse_settings(settings, DATA_KEYS)
    with validating("Settings under data"):
        return DataSettings(**_nest(_data(given) | given)["data"])


def parse_settings(settings: Sequence[str], known: Sequence[str]) -> dict[str, Any]:
    values = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not text:
            raise InputError(f"Expected key=value, but found {setting!r}.")
        try:
            values[key] = text if key in FILE_KEYS else parse_yaml(text)
        except yaml.YAMLError:
            raise InputError(f"The value in {setting!r} is not valid YAML. Write a list as [2,3].") from None
    refuse_unknown(values, known, "")
    return values


def imported_files(settings: Sequence[str]) -> list[str]:
    """The files that `imports=...` names among these arguments."""
    given = parse_settings([each for each in settings if each.startswith("imports=")], ["imports"])
    return list(map(str, as_list(given.get("imports"))))


def as_written(value: Any) -> str:
    """A value as it follows `key=`.

    Text is quoted only where YAML would otherwise read it differently.
    """
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=_as_json)
    return text if isinstance(value, dict) else re.sub(r'"(?!null")([\w/][\w./-]*)"', r"\1", text)


def _as_json(value: Any) -> Any:
    return (
        value.tolist()
        if hasattr(value, "tolist")
        else os.fspath(value)
        if isinstance(value, os.PathLike)
        else list(value)
    )


def keys_named(name: str, known: Sequence[str]) -> list[str]:
    """The keys that end in `name`, so that `epochs` finds `recipe.epochs`."""
    return [key for key in known if key.rpartition(".")[2] == name]


def refuse_unknown(keys: Iterable[str], known: Sequence[str], where: str) -> None:
    for key in keys:
        if key not in known:
            close = keys_named(key, known) or difflib.get_close_matches(key, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are: {', '.join(known)}."
            raise InputError(f"{where}{key} is not a setting of this command. {hint}")


def read_config(folder: str, kind: str, name: str, extra_names: Sequence[str] = ()) -> dict[str, Any]:
    if name in bundled(folder):
        return read_mapping(str(CONFIGS / folder / f"{name}.yaml"))
    if storage.suffix(name) not in (".yaml", ".yml"):
        names = ", ".join(extra_names or bundled(folder))
        raise InputError(f"There is no {kind} named {name!r}. Use one of {names}, or a YAML file.")
    return read_mapping(storage.locate(name))


def _recipe(name: str, family: str) -> dict[str, Any]:
    """A user's recipe file states only what differs from `fast`."""
    if name == "paper":
        name = "paper_yolov5" if family == "yolov5" else "paper_yolov8"
    values = flatten(read_config("recipes", "recipe", name, ("fast", "paper")))
    refuse_unknown(values, [key for key in KEYS if key.startswith(("recipe.", "data."))], f"{name}: ")
    return values if name == "fast" else _recipe("fast", family) | values


def _data(given: dict[str, Any]) -> dict[str, Any]:
    """Takes `data=NAME` out of `given`, and returns the settings that it stands for."""
    name = given.pop("data", None)
    values = flatten({"data": read_config("datasets", "data configuration", str(name))}) if name else {}
    refuse_unknown(values, DATA_KEYS, f"{name}: ")
    return values


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for section, content in nested.items():
        own = (
            {f"{section}.{key}": value for key, value in content.items()}
            if isinstance(content, dict)
            else {section: content}
        )
        if twice := sorted(own.keys() & flat.keys()):
            raise InputError(f"{twice[0]} is written twice in one file. Keep one of them.")
        flat |= own
    return flat


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {section: {} for section in _SECTION_KEYS}
    for key, value in flat.items():
        section, _, field = key.rpartition(".")
        (nested[section] if section else nested)[field] = value
    return nested
