"""COCO JSON and xView GeoJSON. Both are streamed: memory follows the boxes, not the size of the file."""

from __future__ import annotations

import codecs
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import ijson

from data_io import storage
from data_io.labels.finder import ImageFinder
from data_io.labels.source import Objects, Source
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


class _Collected:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.corners = array("d")

    def add(self, name: str, left: float, top: float, right: float, bottom: float) -> None:
        self.corners.extend((left, top, right, bottom))
        self.names.append(sys.intern(name))


def read_xview(uri: str, source: Source, finder: ImageFinder) -> None:
    """A class is named by its `type_id`."""
    is_list = next(_stream(uri, ijson.parse))[1] == "start_array"
    by_image: defaultdict[str, _Collected] = defaultdict(_Collected)
    for number, feature in enumerate(_stream(uri, ijson.items, f"{'' if is_list else 'features.'}item.properties"), 1):
        try:
            left, top, right, bottom = map(float, feature["bounds_imcoords"].split(","))
            by_image[str(feature["image_id"])].add(str(int(feature["type_id"])), left, top, right, bottom)
        except (KeyError, TypeError, ValueError, AttributeError):
            source.dropped.add("unreadable features", f"{uri}, feature {number}")
    for image, found in by_image.items():
        finder.add(uri, [image], Objects.of(found.names, found.corners))


def read_coco(uri: str, source: Source, finder: ImageFinder) -> None:
    try:
        categories = {item["id"]: str(item["name"]).strip() for item in _stream(uri, ijson.items, "categories.item")}
        images = {
            item["id"]: (str(item["file_name"]), (float(item.get("width") or 0), float(item.get("height") or 0)))
            for item in _stream(uri, ijson.items, "images.item")
        }
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{uri}: a category needs `id` and `name`, an image `id` and `file_name` ({error}).") from None
    if not categories or not images:
        raise InputError(f"{uri} needs lists of `images` and `categories`.")
    by_image = {identifier: _Collected() for identifier in images}
    for number, item in enumerate(_stream(uri, ijson.items, "annotations.item"), 1):
        try:
            left, top, width, height = map(float, item["bbox"])
            if item.get("iscrowd"):
                source.dropped.add("crowd regions", f"{uri}, annotation {number}")
            else:
                by_image[item["image_id"]].add(categories[item["category_id"]], left, top, left + width, top + height)
        except (KeyError, TypeError, ValueError):
            source.dropped.add("annotations with no box, image or category", f"{uri}, annotation {number}")
    source.classes += [name for name in dict.fromkeys(categories.values()) if name not in source.classes]
    for identifier, (name, size) in images.items():
        found = by_image[identifier]
        finder.add(uri, [name], Objects.of(found.names, found.corners, size if min(size) > 0 else None))
