"""Settles what an experiment leaves open: the hardware, the workers and the prepared data."""

from __future__ import annotations

import hashlib
import os
import shlex
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

from data_io import storage
from data_io.dataset import FIRST_MANIFEST, Dataset
from detectors.errors import InputError
from detectors.structures import Array
from detectors.user_parts import UserParts
from detectors.weights import Weights
from ray_jobs.cluster.resources import Machines, cluster_address
from ray_jobs.datasets import dataset_for_training
from ray_jobs.experiment import Experiment, Recipe, as_written
from ray_jobs.prediction.predictor import read_weights, weights_file
from ray_jobs.store.home import Home
from ray_jobs.store.provenance import commit
from ray_jobs.store.runs import Description, Run
from ray_jobs.terminal import say
from ray_jobs.training.batching import settled
from ray_jobs.training.plan import Plan, Start
from ray_jobs.training.repeating import repeating_arguments, used_settings
from ray_jobs.training.trying import try_out


@dataclass(frozen=True)
class Planned:
    """A plan with its run's folder and its machines.

    `options` are those of the command that belong with its settings: the data, the home, and
    perhaps more.
    """

    experiment: Experiment
    plan: Plan
    run: Run
    machines: Machines
    options: tuple[str, ...] = ()

    def describe(self) -> None:
        """Writes the run's description and a copy of the user's code, unless it has them."""
        storage.clear_leftovers(self.run.uri)
        if self.run.read(Description) is not None:
            return
        experiment, plan, manifest = self.experiment, self.plan, self.plan.dataset.manifest
        imports = [storage.join(self.run.uri, "imports", name) for name in plan.parts.files]
        for uri, text in zip(imports, plan.parts.files.values(), strict=True):
            storage.write_bytes(uri, text.encode())
        if plan.start:
            experiment = experiment.model_copy(update={"init": plan.start.uri})
        if "--in-process" in self.options:
            experiment = experiment.model_copy(update={"workers": None})
        labels = {"model": experiment.model_name, "recipe": experiment.recipe_name}
        model = f"{experiment.variant} on {experiment.model_name}" if experiment.variant else experiment.model_name
        description = Description(
            token=uuid.uuid4().hex,
            title=f"{model} ({plan.model.scale}) seed {plan.seed}",
            started_at=time.time(),
            commit=commit(),
            source=manifest.source,
            example=manifest.example,
            images_per_epoch=manifest.splits["train"].chips,
            parameters={**labels, "data.split_seed": manifest.settings.split_seed, **plan.parameters()},
            identity=plan.name(),
            arguments=[*repeating_arguments(experiment, imports), *self.options],
            settings=used_settings(experiment, plan, imports),
        )
        self.run.write(description, replace=False)

    def named(self, again: bool) -> Planned:
        """The same plan in the folder of the user's `name`, if there is one.

        With `again`, that is the first of NAME, NAME-2 and so on that holds no finished run and no
        other one.
        """
        first = self.experiment.name or self.run.name
        for number in count(1):
            run = Run(storage.join(storage.parent(self.run.uri), f"{first}-{number}" if number > 1 else first))
            description = run.read(Description)
            is_other = description is not None and (description.identity or run.name) != self.plan.name()
            if is_other and not again:
                raise InputError(
                    f"The run named {first} has other settings, data or code. Choose another name, or add --again "
                    f"to train this beside it. To finish that run, pass --resume {first}."
                )
            if not again or not (is_other or run.is_done()):
                break
        return replace(self, run=run)

    def continuing(self, run: Run) -> Planned:
        """The same plan in the folder of a run that has the same settings, but another name."""
        if (description := run.read(Description)) is None:
            raise InputError(f"There is no run {run.uri}. Give --resume the name of a run, and --home its home.")
        # Runs that record one batch used it for whole chips too.
        recorded = {"recipe.full_size_batch": description.parameters["recipe.batch"], **description.parameters}
        plan, first = self.plan, Dataset.find(self.plan.dataset.uri, FIRST_MANIFEST)
        if first and first.fingerprint == recorded["data.fingerprint"]:  # it has since been prepared in a newer format
            plan = replace(plan, dataset=first, preprocessing=first.preprocessing(self.experiment.data.resize))
        differing = {key: recorded.get(key) for key, value in plan.parameters().items() if recorded.get(key) != value}
        if "data.fingerprint" in differing:
            raise InputError(
                f"Run {run.name} learned from other data: {description.source}, as it was then. "
                "Pass the same data settings, or its prepared data set from the home's datasets folder."
            )
        if "init" in differing:
            raise InputError(f"Run {run.name} started from other weights. Pass the same init, or none if it had none.")
        if differing:
            settings = (f"{key}={as_written(value)}" for key, value in differing.items())
            raise InputError(f"Run {run.name} has other settings. To resume it, add {shlex.join(settings)}")
        return replace(self, plan=plan, run=run)


class Planner:
    """Remembers what it has found, so that a sweep's many experiments cost little more than one."""

    def __init__(self, data: str, home: Home, on_cluster: bool) -> None:
        self.data, self.home, self.on_cluster = data, home, on_cluster
        self._machines: dict[object, Machines] = {}
        self._datasets: dict[str, Dataset] = {}
        self._recipes: dict[object, Recipe] = {}
        self._checked: set[object] = set()

    def machines(self, experiment: Experiment) -> Machines:
        """Refuses what these machines can never give."""
        key = experiment.device, experiment.precision
        if key not in self._machines and self.on_cluster:
            from ray_jobs.cluster.capacity import cluster_machines
            from ray_jobs.cluster.shared_paths import require_shared

            self._machines[key] = cluster_machines(*key)
            require_shared([self.data], [self.home.uri])
        machines = self._machines[key] = self._machines.get(key) or Machines.local(experiment)
        if experiment.sync_norm and (machines.workers(experiment) == 1 or machines.hardware.kind != "cuda"):
            raise InputError("sync_norm has no effect without several workers on GPUs.")
        placement = machines.placement(machines.workers(experiment))
        if machines.grows and placement not in self._checked:
            from ray_jobs.cluster.capacity import require_room

            require_room(placement)
            self._checked.add(placement)
        return machines

    def plan(self, experiment: Experiment) -> Planned:
        machines, (start, seen) = self.machines(experiment), self._start(experiment)
        key = experiment.data.model_dump_json(exclude_unset=True, exclude={"resize"})
        if key not in self._datasets:
            self._datasets[key] = dataset_for_training(self.data, experiment.data, self.home, self.on_cluster)
        dataset, workers = self._datasets[key], machines.workers(experiment)
        if start and (key, start) not in self._checked:
            _require_unseen_scenes(dataset, start, seen)
            self._checked.add((key, start))
        preprocessing = dataset.preprocessing(experiment.data.resize)
        choice = key, experiment.recipe, preprocessing.scale, workers, machines.hardware.kind
        if choice not in self._recipes:
            self._recipes[choice] = settled(
                experiment.recipe, dataset.index("train"), preprocessing, workers, choice[-1]
            )
        plan = Plan(
            experiment.model,
            self._recipes[choice],
            dataset,
            preprocessing,
            experiment.seed,
            workers,
            machines.hardware,
            experiment.sync_norm,
            start,
            experiment.compile,
            UserParts(experiment.parts()),
        )
        if plan.parts.names and (plan.model, plan.recipe.loss, key) not in self._checked:
            try_out(plan)
            self._checked.add((plan.model, plan.recipe.loss, key))
        return Planned(
            experiment, plan, self.home.run(plan.name()), machines, ("--data", self.data, "--home", self.home.uri)
        )

    def _start(self, experiment: Experiment) -> tuple[Start | None, Array | None]:
        """The weights that `init` names,
        and the thumbnails of the scenes that they were trained on.
        """
        if experiment.init is None:
            return None, None
        uri = weights_file(experiment.init)
        if self.on_cluster and uri not in self._checked:
            from ray_jobs.cluster.shared_paths import require_shared

            require_shared([uri])
            self._checked.add(uri)
        data = read_weights(uri)
        weights = Weights.from_bytes(data, uri)
        wanted, held = (
            spec.model_dump(mode="json", exclude={"anchors"}) for spec in (experiment.model, weights.header.spec)
        )
        if differing := [f"model.{key}={value}" for key, value in held.items() if wanted[key] != value]:
            raise InputError(f"{uri} is another architecture. To fine-tune it, pass {' '.join(differing)}.")
        return Start(uri, hashlib.sha256(data).hexdigest()), weights.scenes


def _require_unseen_scenes(dataset: Dataset, start: Start, seen: Array | None) -> None:
    if seen is None:
        say(f"{start.uri} is from before weights recorded their scenes, so those that it learned cannot be left out.")
    for split in sorted(dataset.manifest.splits.keys() - {"train"}) if seen is not None else ():
        index = dataset.index(split)
        unseen = index.chips_not_in(seen)
        if split == "val" and not len(index.with_objects(unseen)):
            raise InputError(
                f"{start.uri} was trained on every labelled validation scene, so none is left to score. "
                "Label new scenes for validation, or use the splits that those weights were trained with."
            )
        if left_out := index.scenes_outside(unseen):
            say(f"Left out of the score: {left_out:,} {split} scene(s) that {start.uri} was trained on.")


@contextmanager
def open_planner(
    data: str | os.PathLike[str], home: str | os.PathLike[str] | None, in_process: bool = False
) -> Iterator[Planner]:
    """Connected to the cluster that RAY_ADDRESS names, if there is one."""
    place, source = Home.at(home), storage.locate(data)
    storage.require_store(source)
    if in_process or cluster_address() is None:
        yield Planner(source, place, on_cluster=False)
        return
    from ray_jobs.cluster.connection import connection

    with connection():
        yield Planner(source, place, on_cluster=True)
