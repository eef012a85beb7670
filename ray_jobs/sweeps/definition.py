"""A sweep's YAML file and `key=value` settings, expanded into checked experiments."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, field_validator, model_validator

from data_io import storage
from detectors.errors import InputError, validating
from detectors.training.settings import Auto
from ray_jobs.experiment import (
    FILE_KEYS,
    KEYS,
    Experiment,
    IdleSettingError,
    as_list,
    as_written,
    build_experiment,
    flatten,
    parse_settings,
    read_config,
    refuse_unknown,
)

MAX_TRIALS = 10_000
VARIED_KEYS = ("model", *(key for key in KEYS if key not in ("seed", "name")))
OWN_KEYS = ("seeds", "variants", "per_gpu", "search.trials", "search.winners")

Settings = dict[str, Any]
Choices = Annotated[list[Any], Field(min_length=1)]


def _dotted(section: object) -> object:
    """Turns `recipe: {epochs: 3}` into `recipe.epochs: 3`."""
    if not isinstance(section, dict):
        return section
    nested = {key: value for key, value in section.items() if key in FILE_KEYS and isinstance(value, dict)}
    plain = {key: value for key, value in section.items() if key not in nested}
    if twice := sorted(plain.keys() & flatten(nested).keys()):
        raise ValueError(f"{twice[0]} is written twice")
    return plain | flatten(nested)


Dotted = BeforeValidator(_dotted)


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Range(_Strict):
    uniform: tuple[float, float] | None = None
    log: tuple[PositiveFloat, PositiveFloat] | None = None

    @property
    def ends(self) -> tuple[float, float]:
        return self.uniform or self.log or (0, 0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.uniform and self.log) or self.ends[0] >= self.ends[1]:
            raise ValueError("write {uniform: [low, high]} or {log: [low, high]}")
        return self


class Search(_Strict):
    space: Annotated[dict[str, Choices | Range], Dotted] = Field(min_length=1)
    trials: int = Field(20, ge=1, le=MAX_TRIALS)
    winners: int = Field(3, ge=1)


class Paper(_Strict):
    """Figures are text, as the paper prints them, by variant and then by heading."""

    source: str
    figures: dict[str, dict[str, str]]


class SweepFile(_Strict):
    title: str | None = None
    model: str | None = None
    imports: Annotated[list[str], BeforeValidator(as_list)] = []
    settings: Annotated[Settings, Dotted] = {}
    variants: dict[str, Annotated[Settings | None, Dotted]] = {}
    grid: Annotated[dict[str, Choices], Dotted] = {}
    seeds: list[Annotated[int, Field(ge=0, lt=2**32 - 1)]] = Field([0, 1, 2, 3, 4], min_length=1)
    per_gpu: Annotated[Annotated[int, Field(ge=1, le=16)] | None, Auto] = None
    search: Search | None = None
    paper: Paper | None = None

    @field_validator("seeds", mode="after")
    @classmethod
    def _refuse_repeats(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is given twice")
        return seeds


@dataclass(frozen=True)
class Variant:
    """One row of a sweep.

    `settings` are those that set it apart. The experiment's seed is 0.
    """

    name: str
    settings: Settings
    experiment: Experiment

    def with_seed(self, seed: int) -> Experiment:
        return self.experiment.model_copy(update={"seed": seed, "variant": self.name})


@dataclass
class Sweep:
    """The first variant is the baseline.

    `files` are the locations that the sweep's own file names, as written.
    """

    name: str
    file: SweepFile
    folder: str
    fixed: Settings = field(default_factory=dict)
    variants: list[Variant] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    _effective: set[str] = field(default_factory=set)

    def variant(self, own: Mapping[str, Any], name: str | None = None) -> Variant:
        """A key that has no effect in this cell is left out of it, and out of its name."""
        settings = {**({"workers": 1} if self.file.per_gpu else {}), **self.fixed, **self.resolved(own)}
        model = settings.pop("model", None)
        if not isinstance(model, str):
            raise InputError(f"{self.name} names no model. Add `model: dcat`, or another name or file.")
        while True:
            try:
                experiment = build_experiment(model, settings)
                break
            except IdleSettingError as idle:
                del settings[idle.key]
            except InputError as error:
                raise InputError(f"{self.name}, {name or label(own) or 'baseline'}: {error}") from None
        self._effective |= {"model", *settings}
        kept = {key: value for key, value in own.items() if key in settings or key == "model"}
        return Variant(name or label(kept) or "baseline", kept, experiment)

    def extremes(self) -> list[Variant]:
        """The variants that take one key of a search to one of its choices,
        or to an end of its range.
        """
        space = self.file.search.space if self.file.search else {}
        return [
            self.variant({key: value})
            for key, values in space.items()
            for value in (values.ends if isinstance(values, Range) else values)
        ]

    def resolved(self, settings: Mapping[str, Any]) -> Settings:
        """Locations in a sweep's file are relative to that file."""
        result = dict(settings)
        for key in FILE_KEYS:
            written = result.get(key)
            if isinstance(written, str) and (key == "init" or storage.suffix(written) in (".yaml", ".yml")):
                result[key] = self._located(written)
        if "imports" in result:
            result["imports"] = [self._located(str(written)) for written in as_list(result["imports"])]
        return result

    def _located(self, written: str) -> str:
        relative = storage.is_local(written) and not os.path.isabs(os.path.expanduser(written))
        self.files[written] = storage.join(self.folder, written) if relative else written
        return self.files[written]


def label(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key.rpartition('.')[2]}={as_written(value)}" for key, value in settings.items())


def load_sweep(sweep: str, settings: Sequence[str] = ()) -> Sweep:
    """Reads a sweep, and expands it into its variants.

    `sweep` is a bundled name or a YAML file. Every cell is checked, and cells that come to the same
    are one.
    """
    given = parse_settings(settings, (*OWN_KEYS, *VARIED_KEYS))
    chosen = given.pop("variants", None)
    if "imports" in given:  # a search reads them again on its workers, which have another working folder
        given["imports"] = [storage.locate(str(each)) for each in as_list(given["imports"])]
    content = read_config("sweeps", "sweep", sweep)
    for key in given.keys() & OWN_KEYS:
        section, _, name = key.rpartition(".")
        if section and not isinstance(content.get(section), dict):
            raise InputError(f"{key} has no effect: {sweep} is not a search.")
        (content[section] if section else content)[name] = given.pop(key)
    with validating(sweep):
        file = SweepFile(**content)
    result = Sweep(storage.stem(sweep), file, storage.parent(storage.locate(sweep)))

    space = file.search.space if file.search else {}
    varied = {*file.grid, *space, *(key for own in file.variants.values() for key in own or ())}
    refuse_unknown([*varied, *file.settings], VARIED_KEYS, f"{sweep}: ")
    for key in space:
        if not key.startswith(("model", "recipe", "data.resize")):
            raise InputError(f"{sweep}: a search varies the model, the recipe and data.resize. Put {key} in a grid.")
    if file.search and (file.grid or file.variants):
        raise InputError(f"{sweep} has a search, and a grid or variants too. Keep one of them.")
    for row, values in file.variants.items():
        if both := sorted(file.grid.keys() & (values or {}).keys()):
            raise InputError(f"{sweep}: {both[0]} is in the grid, and the variant {row} sets it too. Keep one of them.")
    if key := min(varied & given.keys(), default=""):
        raise InputError(f"{key} is what {result.name} varies. Pick rows with variants=[...], or write a sweep file.")
    cells = max(len(file.variants), 1) * math.prod(map(len, file.grid.values()))
    if cells * len(file.seeds) > MAX_TRIALS:
        raise InputError(f"{sweep} has {cells * len(file.seeds):,} trials, and the limit is {MAX_TRIALS:,}.")
    own = {key: value for key, value in file.model_dump(include={"model", "imports"}).items() if value}
    result.fixed = result.resolved(own | file.settings) | given

    _expand(result)
    result.extremes()
    if key := min({*varied, *result.fixed} - result._effective, default=""):
        raise InputError(f"{key} has no effect on any variant of {result.name}.")
    if chosen is not None:
        _choose(result, chosen if isinstance(chosen, list) else [chosen])
    return result


def _expand(sweep: Sweep) -> None:
    file, distinct = sweep.file, dict[str, Variant]()
    for row, own in file.variants.items() or [("", {})]:
        for values in product(*file.grid.values()):
            cell = dict(zip(file.grid, values, strict=True))
            variant = sweep.variant({**(own or {}), **cell})
            if row:
                rest = label({key: value for key, value in variant.settings.items() if key in cell})
                variant = Variant(f"{row} {rest}".strip(), variant.settings, variant.experiment)
            distinct.setdefault(variant.name, variant)
    sweep.variants = list(distinct.values())


def _choose(sweep: Sweep, names: Sequence[Any]) -> None:
    known = {variant.name: variant for variant in sweep.variants}
    for name in names or ["(none)"]:
        if str(name) not in known:
            raise InputError(f"{sweep.name} has no variant {name}. It has: {', '.join(known)}.")
    sweep.variants = [known[name] for name in dict.fromkeys(names)]
