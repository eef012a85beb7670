"""Detected objects as CSV, GeoJSON and COCO results, a few thousand at a time."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, chain
from typing import Any, NamedTuple

from data_io import geo, storage
from data_io.findings import ROWS_AT_ONCE, WAVE, Found

BOX = ("x_min", "y_min", "x_max", "y_max")
BEGINNINGS = {
    ".geojson": re.compile(
        rb'{"type": "FeatureCollection", "features": \[\n'
        rb'(\n?]}|{"type": "Feature", "geometry": .*, "properties": {"scene": )'
    ),
    ".csv": re.compile(rb"scene,class,score,x_min,y_min,x_max,y_max(,lon,lat)?(,%s)?\r\n" % ",".join(WAVE).encode()),
    ".json": re.compile(rb'\[\n(]|{"image_id": .*, "category_id": .*, "bbox": .*, "score": [-.\de]+}[,\n])'),
}
"""How each format starts when satdet writes it."""

type Objects = Iterable[tuple[str, Found]]
"""Each with its scene's location."""


class CocoIds(NamedTuple):
    """COCO's image ids by a scene's location, and its category ids by a class's name."""

    images: Mapping[str, int | str]
    categories: Mapping[str, int]


def properties(scene: str, found: Found) -> dict[str, Any]:
    values = {"scene": scene, "class": found.name, "score": round(found.score, 6)}
    values |= {key: round(value, 2) for key, value in zip(BOX, found.box, strict=True)}
    if found.centre:
        values |= {"lon": round(found.centre[0], geo.DIGITS), "lat": round(found.centre[1], geo.DIGITS)}
    return values | {key: round(value, 4) for key in WAVE if (value := getattr(found, key)) is not None}


def formatted(suffix: str, objects: Objects, ids: CocoIds, mapped: bool, waves: bool) -> Iterator[bytes]:
    """Yields a file in the format that `suffix` names.

    `mapped` and `waves` say which columns a CSV has.
    """
    if suffix == ".csv":
        return to_csv(objects, mapped, waves)
    return to_coco(objects, ids) if suffix == ".json" else to_geojson(objects)


def to_frame(objects: Objects) -> Any:
    """A pandas data frame with the CSV's columns."""
    import pandas  # slow to import

    rows = [properties(scene, found) for scene, found in objects]
    return pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=["scene", "class", "score", *BOX])


def to_csv(objects: Objects, mapped: bool, waves: bool) -> Iterator[bytes]:
    text = io.StringIO()
    writer = csv.DictWriter(text, ["scene", "class", "score", *BOX, *("lon", "lat") * mapped, *WAVE * waves])
    writer.writeheader()
    for batch in chain([()], batched(objects, ROWS_AT_ONCE)):
        writer.writerows(properties(as_text(scene), found) | {"class": as_text(found.name)} for scene, found in batch)
        yield text.getvalue().encode(errors="replace")
        text.seek(0)
        text.truncate()


def to_geojson(objects: Objects) -> Iterator[bytes]:
    """An object that is not on the map has a null geometry, as RFC 7946 provides."""
    features = (
        {
            "type": "Feature",
            "geometry": geo.polygon(found.corners) if found.corners else None,
            "properties": properties(scene, found),
        }
        for scene, found in objects
    )
    return _json_lines(b'{"type": "FeatureCollection", "features": [', features, b"]}")


def to_coco(objects: Objects, ids: CocoIds) -> Iterator[bytes]:
    """Classes that `ids` lacks are left out."""
    results = (
        {
            "image_id": ids.images[scene],
            "category_id": ids.categories[found.name],
            "bbox": [round(value, 3) for value in (left, top, right - left, bottom - top)],
            "score": round(found.score, 6),
        }
        for scene, found in objects
        if found.name in ids.categories
        for left, top, right, bottom in [found.box]
    )
    return _json_lines(b"[", results, b"]")


def _json_lines(opening: bytes, items: Iterable[object], closing: bytes) -> Iterator[bytes]:
    yield opening
    for number, batch in enumerate(batched(items, ROWS_AT_ONCE)):
        yield (b",\n" if number else b"\n") + ",\n".join(map(json.dumps, batch)).encode()
    yield b"\n" + closing + b"\n"


def own_ids(scenes: Sequence[str], classes: Sequence[str]) -> CocoIds:
    """An image's id is its stem, as a number if it is one, or its location if two share that.

    Classes count from 0.
    """
    stems = {uri: int(stem) if (stem := storage.stem(uri)).isdecimal() else stem for uri in scenes}
    counts = Counter(stems.values())
    images = {uri: stem if counts[stem] == 1 else uri for uri, stem in stems.items()}
    return CocoIds(images, {name: label for label, name in enumerate(classes)})


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
