"""Finds the detections that show one object twice, in rasters that overlap on the map.

Rasters of one place at different times are not merged. Their dates or their pixels tell them apart.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from data_io.findings import Finding
from data_io.footprints import by_footprint, overlaps
from data_io.scenes.base import Scene
from data_io.scenes.comparison import SAME_PIXELS, date_of, pixels_at, sample_places, texture
from data_io.scenes.opening import open_scene
from detectors import boxes as box_ops
from detectors.inference.seams import EDGE_PIXELS, FAR, pair_off
from detectors.structures import Array

LEAST_SHARE = 1e-4


class _Side(NamedTuple):
    """One of two overlapping scenes, with its `object_table`."""

    scene: Scene
    objects: Array


def repeated_objects(
    findings: Sequence[Finding], objects: Callable[[str], Array], variable: str | None
) -> dict[str, set[int]]:
    """The rows of each scene's `objects` that another scene shows better."""
    repeats, opened = defaultdict[str, set[int]](set), partial(open_scene, variable=variable)
    for one, other in _same_acquisitions(findings, opened):
        tables = objects(one), objects(other)
        if all(map(len, tables)):
            with opened(one) as first, opened(other) as second:
                losers = _losers(_Side(first, tables[0]), _Side(second, tables[1]))
            for uri, rows in zip((one, other), losers, strict=True):
                repeats[uri].update(rows.tolist())
    return repeats


def _same_acquisitions(findings: Sequence[Finding], opened: Callable[[str], Any]) -> Iterator[tuple[str, str]]:
    grounds = by_footprint([finding.footprint for finding in findings])
    rings, members = list(grounds), [[findings[number].scene for number in own] for own in grounds.values()]
    shared = [(number, number, rings[number]) for number, own in enumerate(members) if len(own) > 1]
    shared += [(one, other, part.exterior.coords[:-1]) for one, other, part in overlaps(rings, LEAST_SHARE)]
    for one, other, outline in shared:
        uris, sizes, dates, textures = list(dict.fromkeys(members[one] + members[other])), [], [], []
        for uri in uris:
            with opened(uri) as scene:
                sizes.append(max(scene.pixel_size))
                dates.append(date_of(scene))
        places = sample_places(np.array(outline), max(sizes))
        for uri in uris:
            with opened(uri) as scene:
                textures.append(texture(scene, places, max(sizes)))
        alike = _correlations(np.array(textures))[: len(members[one])] >= SAME_PIXELS
        for first, second in np.argwhere(np.triu(alike, 1)):
            across = one == other or second >= len(members[one])
            if across and (None in (dates[first], dates[second]) or dates[first] == dates[second]):
                yield uris[first], uris[second]


def _correlations(textures: Array) -> Array:
    """The correlation between each two textures (scenes, patches, n), where both are valid.

    Two blank ones count as equal.
    """
    values = np.ma.masked_invalid(textures)
    # Each patch counts the same. Otherwise a few bold structures, which never move, would decide.
    spread = np.ma.masked_less_equal(values.std(axis=2, keepdims=True), 1e-9 * np.abs(values.filled(0)).max())
    detail = ((values - values.mean(axis=2, keepdims=True)) / spread).filled(0).reshape(len(values), -1)
    power = detail**2 @ np.isfinite(textures).reshape(len(values), -1).T
    scale = np.sqrt(power * power.T)
    return np.asarray(np.divide(detail @ detail.T, scale, out=1.0 * (power == power.T), where=scale > 0))


def _losers(first: _Side, second: _Side) -> tuple[Array, Array]:
    """The rows to drop from each scene.

    A box that its scene's edge cuts gives way, and otherwise the lower score does.

    Boxes are compared in the first scene's pixels, by the part that both scenes can see.
    """
    corners = second.objects["places"][:, 1:]
    near = np.flatnonzero(np.isfinite(corners).all(axis=(1, 2)))
    moved = pixels_at(first.scene, corners[near].reshape(-1, 2)).reshape(-1, 4, 2)
    theirs = np.hstack([moved.min(axis=1), moved.max(axis=1)])
    ring = second.scene.lon_lat(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * second.scene.extent[2:])
    assert ring is not None, "it has a footprint"
    outline = pixels_at(first.scene, ring)
    low, high = np.maximum(outline.min(axis=0), 0), np.minimum(outline.max(axis=0), first.scene.extent[2:])
    rows, parts = [], []
    for side, numbers, boxes in ((first, np.arange(len(first.objects)), first.objects["box"]), (second, near, theirs)):
        clipped = np.clip(boxes, np.tile(low, 2), np.tile(high, 2))
        rows.append(numbers[seen := box_ops.has_area(clipped)])
        parts.append(np.column_stack([clipped[seen], side.objects["label"][rows[-1]] * FAR]))
    left, right = (numbers[paired] for numbers, paired in zip(rows, pair_off(*parts), strict=True))
    first_wins = _merit(first, left) >= _merit(second, right)
    return left[~first_wins], right[first_wins]


def _merit(side: _Side, rows: Array) -> Array:
    is_cut = (np.abs(side.objects["box"][rows] - side.scene.extent) <= EDGE_PIXELS).any(axis=1)
    return np.asarray(side.objects["score"][rows] - is_cut)
