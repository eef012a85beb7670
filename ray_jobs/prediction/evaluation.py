"""The `evaluate` command: scores whole scenes by the path that `predict` takes."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from pydantic import BaseModel

from data_io import storage, thumbnails
from data_io.dataset import Dataset
from data_io.digests import digest
from data_io.labels.source import FRACTIONS, LabelledImage, Source, Tally, read_all
from data_io.ownership import is_own_picture, require_replaceable
from data_io.preparation.prepare import read_labelled
from data_io.preparation.truth import clean_boxes, labelled_area, settle_frames
from data_io.preprocessing import Preprocessing
from data_io.scenes.opening import open_scene
from data_io.settings import DataSettings
from detectors.boxes import move_window
from detectors.errors import InputError, validating
from detectors.evaluation import matching
from detectors.evaluation.metrics import Metrics, score_with_curves
from detectors.inference.detect import SCORING_CONFIDENCE
from detectors.structures import Array, Detections, Window
from detectors.threads import local_cores
from ray_jobs.datasets import find_or_prepare
from ray_jobs.prediction.pictures import FILES, LabelledScene, Scored, write_pictures
from ray_jobs.prediction.predictor import Predictor, Tiles, weights_file
from ray_jobs.store.home import Home
from ray_jobs.store.runs import Run
from ray_jobs.terminal import say, track

SHAPING_KEYS = ("classes", "max_side", "split_seed")
RECORD_BEGINNING = re.compile(rb'{\n "metrics": {\n  "map50": .*\n  "map75": ')


class Entry(BaseModel):
    name: str
    weights: str
    metrics: Metrics


class Evaluation(BaseModel):
    """The outcome of `evaluate`.

    `metrics` are the first weights'. `out` is the folder of the pictures.

    `seen` counts the scenes that were left out, because some of the weights were trained on them.
    """

    metrics: Metrics
    compared: list[Entry]
    split: str
    scenes: int
    seen: int
    out: str


def evaluate(
    weights: Sequence[str | os.PathLike[str]],
    data: str | os.PathLike[str],
    split: str | None = None,
    *,
    settings: DataSettings | None = None,
    home: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Scores weights on whole scenes, and draws the pictures.

    `split` is by default the test split if there is one, or else validation. `all` takes every
    scene.
    """
    files, place, uri = [weights_file(each) for each in weights], Home.at(home), storage.locate(data)
    predictors = [Predictor.load(file) for file in files]
    source, applied, split = _read_split(uri, settings or _training_settings(predictors), split, place)
    folder = storage.locate(out) if out else storage.join(place.uri, "evaluations", digest(files, uri, split))
    require_replaceable(record := storage.join(folder, "evaluation.json"), RECORD_BEGINNING.match)
    for name in FILES:  # beside satdet's record they are its own, though releases before 0.5.0 didn't mark them
        require_replaceable(storage.join(folder, name), lambda head: is_own_picture(head) or storage.exists(record))
    # The training split is asked for on purpose, to see how well it was learned.
    seen = [] if split == "train" else _seen(source, applied, files, predictors)
    if len(seen) == len(source.images):
        raise InputError(
            f"The weights were trained on every scene of the {split} split of {uri}. "
            "For a score on those, pass --split train."
        )
    if seen:
        first = source.images[seen[0]].file.uri
        say(f"Left out {len(seen):,} scene(s) that the weights were trained on. First: {first}")
        source.images = [source.images[number] for number in np.delete(np.arange(len(source.images)), seen)]
    classes = list(dict.fromkeys([*source.classes, *(name for each in predictors for name in each.classes)]))
    scored, scenes = [], list[LabelledScene]()
    for name, file, predictor in zip(titles(files), files, predictors, strict=True):
        if not set(predictor.classes) & set(source.classes):
            raise InputError(
                f"{file} finds {', '.join(predictor.classes)}, but the labels are {', '.join(source.classes)}."
            )
        scenes = []
        streams = (_tiles(predictor, image, classes, applied, scenes) for image in source.images)
        numbers = np.array([classes.index(each) for each in predictor.classes])
        found = [
            Detections(own.boxes, own.scores, numbers[own.labels])
            for own in track(predictor.stream(streams, SCORING_CONFIDENCE), name, len(source.images))
        ]
        if not any(len(scene.truth) for scene in scenes):
            raise InputError(f"The {split} split of {uri} has no box to score against.")
        confidence = predictor.header.confidence
        metrics, curves = score_with_curves([scene.truth for scene in scenes], found, classes, confidence)
        confident = (own[own.scores >= np.float64(confidence)] for own in found)
        counted = list(map(matching.scored, (scene.truth for scene in scenes), confident))
        scored.append(Scored(name, file, metrics, curves, counted))

    write_pictures(folder, scored, scenes, classes, predictors[0].preprocessing)
    entries = [Entry(name=each.name, weights=each.weights, metrics=each.metrics) for each in scored]
    evaluation = Evaluation(
        metrics=entries[0].metrics, compared=entries, split=split, scenes=len(scenes), seen=len(seen), out=folder
    )
    storage.write_bytes(record, evaluation.model_dump_json(indent=1).encode())
    return evaluation


def titles(files: Sequence[str]) -> list[str]:
    """A run's own title, or the file's stem. They are numbered if there are several."""
    names = [run.title if (run := Run.holding(file)) else storage.stem(file) for file in files]
    return [f"{number}: {name}" for number, name in enumerate(names, 1)] if len(files) > 1 else names


def _training_settings(predictors: Sequence[Predictor]) -> DataSettings:
    """The data settings that the weights were trained with,
    which decide the splits and the classes.
    """
    first, *others = (
        {key: value for key, value in each.header.data.items() if key in SHAPING_KEYS}
        | {"variable": each.preprocessing.variable}
        for each in predictors
    )
    if any(other != first for other in others):
        raise InputError("These weights were trained with different data settings. Pass the data.* to score them with.")
    with validating("The weights' data settings"):
        return DataSettings(**predictors[0].header.data | first)


def _read_split(uri: str, settings: DataSettings, split: str | None, home: Home) -> tuple[Source, DataSettings, str]:
    """The labels come from the source, whole.

    Which scenes are in a split comes from the prepared data set.
    """
    dataset = Dataset.find(uri) or (None if split == "all" else find_or_prepare(uri, settings, home, on_cluster=False))
    if dataset:
        uri, settings = dataset.manifest.source, dataset.manifest.settings
    source, applied = read_labelled(uri, settings)
    framed = [image for image in source.images if image.objects.frame not in (None, FRACTIONS)]
    settle_frames(framed, read_all(partial(_extent, applied.variable), [image.file.uri for image in framed]), applied)
    if dataset and split != "all":
        splits = dataset.manifest.splits
        split = split or ("test" if "test" in splits and splits["test"].boxes else "val")
        if split not in splits:
            raise InputError(f"{uri} has no split named {split}. Use one of {', '.join(splits)} or all.")
        names = set(dataset.index(split).scene.tolist())
        source.images = [image for image in source.images if source.name(image) in names]
    return source, applied, split or "all"


def _extent(variable: str | None, uri: str) -> Window:
    with open_scene(uri, variable) as scene:
        return scene.extent


def _seen(source: Source, settings: DataSettings, files: Sequence[str], predictors: Sequence[Predictor]) -> list[int]:
    """The numbers of the images that any of the weights were trained on,
    so that all are scored on the same ones.
    """
    seen, drawn = set[int](), dict[str, Array]()
    for file, predictor in zip(files, predictors, strict=True):
        if predictor.trained_on is None:
            say(f"{file} is from before weights recorded their scenes, so those that it learned cannot be left out.")
            continue
        preprocessing = predictor.preprocessing
        if (key := preprocessing.model_dump_json(include={"bands", "imagery"})) not in drawn:
            with ThreadPoolExecutor(min(local_cores(), 16)) as pool:
                drawn[key] = np.array(list(pool.map(partial(_thumbnail, preprocessing, settings), source.images)))
        seen |= thumbnails.copies(drawn[key], predictor.trained_on).keys()
    return sorted(seen)


def _thumbnail(preprocessing: Preprocessing, settings: DataSettings, image: LabelledImage) -> Array:
    with open_scene(image.file.uri, settings.variable) as scene:
        view = preprocessing.comparable(scene)[0]
        return thumbnails.thumbnail_of(view, move_window(labelled_area(scene.extent, image), scene.extent, view.extent))


def _tiles(
    predictor: Predictor,
    image: LabelledImage,
    classes: Sequence[str],
    settings: DataSettings,
    seen: list[LabelledScene],
) -> Tiles:
    with open_scene(image.file.uri, settings.variable) as scene:
        area = labelled_area(scene.extent, image)
        seen.append(LabelledScene(scene.uri, area, clean_boxes(image, area, classes, settings, Tally(), Tally())))
        yield from predictor.tiles(scene, area)
