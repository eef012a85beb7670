"""COCO JSON and xView GeoJSON.

Both are streamed: memory follows the boxes, not the size of the file.
"""

from __future__ import annotations

import codecs
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ijson
import numpy as np

from data_io import storage
from data_io.labels.finder import ImageFinder
from data_io.labels.source import Collected, Source, by_id, hull, is_set, plain_id, rotated_hull
from data_io.settings import LabelFormat
from detectors.errors import InputError


def _stream(uri: str, parse: Callable[..., Iterator[Any]], *arguments: str) -> Iterator[Any]:
    with storage.open_binary(uri) as stream:
        stream.seek(len(codecs.BOM_UTF8) if stream.read(3) == codecs.BOM_UTF8 else 0)
        try:
            yield from parse(stream, *arguments, use_float=True)
        except (ijson.JSONError, UnicodeDecodeError) as error:
            raise InputError(f"{uri} is cut off, or is not valid JSON: {str(error).splitlines()[0]}") from None


def json_format(uri: str) -> LabelFormat | None:
    """Reads only as far as the first key that tells."""
    for prefix, _, _ in _stream(uri, ijson.parse):
        if prefix.endswith("properties.bounds_imcoords"):
            return "xview"
        if prefix in ("annotations", "images.item.file_name", "categories.item.name"):
            return "coco"
    return None


def read_xview(uri: str, source: Source, finder: ImageFinder) -> None:
    """A class is named by its `type_id`."""
    is_list = next(_stream(uri, ijson.parse))[1] == "start_array"
    by_image: defaultdict[str, Collected] = defaultdict(lambda: Collected(source.dropped))
    for number, feature in enumerate(_stream(uri, ijson.items, f"{'' if is_list else 'features.'}item.properties"), 1):
        where = f"{uri}, feature {number}"
        if not isinstance(feature, dict) or not feature.get("image_id"):
            raise InputError(f"{where} has no image_id. Add it, or remove the feature.")
        found = by_image[str(feature["image_id"])]
        try:
            left, top, right, bottom = map(float, feature["bounds_imcoords"].split(","))
            found.add(str(int(feature["type_id"])), (left, top, right, bottom), where)
        except (KeyError, TypeError, ValueError, AttributeError):
            found.lose("unreadable features", where)
    for image, found in by_image.items():
        finder.add(uri, [image], found.objects())


def read_coco(uri: str, source: Source, finder: ImageFinder) -> None:
    try:
        listed = _stream(uri, ijson.items, "categories.item")
        categories = by_id(uri, "category", map(_category, listed))
        images = by_id(uri, "image", map(_image, _stream(uri, ijson.items, "images.item")))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{uri}: a category needs `id` and `name`, an image `id` and `file_name` ({error}).") from None
    if not categories or not images:
        raise InputError(f"{uri} needs lists of `images` and `categories`.")
    by_image = {identifier: Collected(source.dropped) for identifier in images}
    for number, item in enumerate(_stream(uri, ijson.items, "annotations.item"), 1):
        where = f"{uri}, annotation {number}"
        if not isinstance(item, dict) or item.get("image_id") is None:
            raise InputError(f"{where} has no image_id. Add it, or remove the annotation.")
        if (found := by_image.get(plain_id(item["image_id"]))) is None:
            source.dropped.add("annotations of an image that is not listed", where)
            continue
        name = categories.get(plain_id(item.get("category_id")), "")
        try:
            found.add(name, _box(item), where, _why_ignored(item) if name else "boxes of an unknown class")
        except (KeyError, TypeError, ValueError):
            found.lose("annotations with no readable box or outline", where)
    source.classes += [name for name in dict.fromkeys(categories.values()) if name not in source.classes]
    for identifier, (name, size) in images.items():
        finder.add(uri, [name], by_image[identifier].objects(size if min(size) > 0 else None))


def _category(item: dict[str, Any]) -> tuple[object, str]:
    if item["name"] is None or not (name := str(item["name"]).strip()):
        raise ValueError(f"the name of category {item['id']} is empty")
    return item["id"], name


def _image(item: dict[str, Any]) -> tuple[object, tuple[str, tuple[float, float]]]:
    return item["id"], (str(item["file_name"]), (float(item.get("width") or 0), float(item.get("height") or 0)))


def _box(item: dict[str, Any]) -> Sequence[float]:
    """An annotation's upright box: from `bbox` and CVAT's `rotation`,
    or else from its polygons or mask.
    """
    box, outline, turn = list(map(float, item.get("bbox") or ())), item.get("segmentation"), 0.0
    if any(box) or not outline:
        attributes = item["attributes"] if isinstance(item.get("attributes"), dict) else {}
        turn = float(attributes.get("rotation") or item.get("rotation") or 0)
    elif isinstance(outline, dict):
        from hotcoco import mask

        runs = mask.frPyObjects(outline, *outline["size"]) if isinstance(outline["counts"], list) else outline
        box = np.ravel(mask.toBbox(runs)).tolist()
    else:
        return hull([float(value) for part in outline for value in np.ravel(part)])
    left, top, width, height = box
    corners = left, top, left + width, top + height
    return rotated_hull(corners, math.radians(turn)) if turn else corners


def _why_ignored(item: dict[str, Any]) -> str | None:
    attributes = item["attributes"] if isinstance(item.get("attributes"), dict) else {}
    # CVAT sets `iscrowd` on every object that was painted with its brush, and gives each the
    # attribute `occluded`.
    painted = "occluded" in attributes and isinstance(item.get("segmentation"), dict)
    if is_set(item.get("iscrowd")) and not painted:
        return "crowd regions"
    flags = item.get("ignore"), item.get("difficult"), attributes.get("difficult")
    return "difficult objects" if any(map(is_set, flags)) else None
