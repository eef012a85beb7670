"""A COCO truth file and a COCO results file, read for scoring."""

from __future__ import annotations

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, NotRequired

import numpy as np
from pydantic import BaseModel, FiniteFloat, TypeAdapter
from typing_extensions import TypedDict

from data_io import storage
from data_io.labels.source import by_id
from data_io.writers import CocoIds
from detectors.errors import InputError, validating
from detectors.structures import Array, Detections, Truth

MAX_BYTES = 2 * 2**30


class _Box(TypedDict):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: NotRequired[bool]


class _Guess(_Box):
    score: FiniteFloat


class _Image(TypedDict):
    id: int | str
    file_name: NotRequired[str]


class _Category(TypedDict):
    id: int
    name: NotRequired[str]


class _TruthFile(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Box]


class CocoPair(NamedTuple):
    """Boxes and scores stay float64, as pycocotools has them."""

    truths: list[Truth]
    found: list[Detections]
    classes: list[str]


def _read_truth(uri: str) -> _TruthFile:
    with validating(f"{uri} is not a COCO truth file"):
        truth = _TruthFile.model_validate_json(storage.read_text(uri, MAX_BYTES))
    by_id(uri, "image", ((image["id"], image.get("file_name")) for image in truth.images))
    by_id(uri, "category", ((category["id"], category.get("name")) for category in truth.categories))
    return truth


def read_ids(uri: str, scenes: Sequence[str], classes: Sequence[str]) -> CocoIds:
    """A truth file's ids for these scenes, by the longest end of their paths that it lists,
    and for these classes.
    """
    truth, images = _read_truth(uri), {}
    paths = {_plain(image.get("file_name", "")).replace("\\", "/"): image["id"] for image in truth.images}
    names = Counter(map(storage.name, paths))
    paths |= {storage.name(path): number for path, number in paths.items() if names[storage.name(path)] == 1}
    for scene in scenes:
        endings = (_plain(scene).split("/", start)[-1] for start in range(scene.count("/") + 1))
        if (listed := next((ending for ending in endings if ending in paths), None)) is None:
            raise InputError(f"{uri} does not list {storage.name(scene)}.")
        images[scene] = paths[listed]
    known = {_plain(each.get("name", "")): each["id"] for each in truth.categories}
    categories = {name: known[_plain(name)] for name in classes if _plain(name) in known}
    if not categories:
        raise InputError(f"{uri} lists none of the weights' classes ({', '.join(classes)}).")
    return CocoIds(images, categories)


def _plain(name: str) -> str:
    """macOS stores an accent apart from its letter,
    and training drops the spaces around a class's name.
    """
    return unicodedata.normalize("NFC", name).strip()


def read_pair(truth_uri: str, found_uri: str) -> CocoPair:
    truth = _read_truth(truth_uri)
    with validating(f"{found_uri} is not a COCO results list"):
        guesses = TypeAdapter(list[_Guess]).validate_json(storage.read_text(found_uri, MAX_BYTES))
    # Equal scores rank by image id.
    images = sorted({image["id"] for image in truth.images}, key=lambda image: (isinstance(image, str), image))
    names = {category["id"]: category.get("name", str(category["id"])) for category in truth.categories}
    labels, listed = {category: label for label, category in enumerate(names)}, list(names.values())
    classes = [name if listed.count(name) == 1 else f"{name} ({category})" for category, name in names.items()]

    def by_image(uri: str, items: list[_Box] | list[_Guess]) -> list[Array]:
        """Rows of x_min, y_min, x_max, y_max, label, and the score or the crowd flag."""
        rows = defaultdict(list)
        for item in items:
            if item["category_id"] not in labels:
                raise InputError(f"{uri} uses category_id {item['category_id']}, which {truth_uri} does not list.")
            x, y, width, height = item["bbox"]
            extra = item.get("score", 0) if uri == found_uri else item.get("iscrowd", False)
            rows[item["image_id"]].append((x, y, x + width, y + height, labels[item["category_id"]], extra))
        if unknown := rows.keys() - set(images):
            raise InputError(f"{uri} uses image_id {unknown.pop()!r}, which {truth_uri} does not list.")
        return [np.array(rows[image], np.float64).reshape(-1, 6) for image in images]

    truths = [
        Truth(rows[:, :4], rows[:, 4].astype(np.int64)).ignoring(rows[:, 5] > 0)
        for rows in by_image(truth_uri, truth.annotations)
    ]
    if not any(map(len, truths)):
        raise InputError(f"{truth_uri} has no boxes to score against.")
    return CocoPair(
        truths,
        [Detections(rows[:, :4], rows[:, 5], rows[:, 4].astype(np.int64)) for rows in by_image(found_uri, guesses)],
        classes,
    )
