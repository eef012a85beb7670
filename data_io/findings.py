"""A scene's detections with their places on the map and their waves:
what `predict` writes, in any format.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from data_io.geo import Ring
from data_io.scenes.base import Scene
from detectors.structures import Array, Detections

AIRGLOW_KM = 87.0
WAVE = ("wavelength_km", "wavelength_px", "orientation", "height_km")
ROWS_AT_ONCE = 8192
Place = tuple[float, float]
_CENTRE_AND_CORNERS = np.array([[0.5, 0.5], [0, 0], [0, 1], [1, 1], [1, 0]])


@dataclass(slots=True)
class Found:
    """One object. `box` is in the scene's pixels.

    `centre` and `corners` are (lon, lat) under `height_km`.
    """

    name: str
    label: int
    score: float
    box: tuple[float, float, float, float]
    centre: Place | None = None
    corners: list[Place] | None = None
    wavelength_km: float | None = None
    wavelength_px: float | None = None
    orientation: float | None = None
    height_km: float | None = None


class Finding(BaseModel):
    """What became of one scene.

    `problem` says why it could not be read, and `skipped` why it was not looked at.

    `changes` made it comparable with the training's imagery. `grounded` says that its waves are at
    ground level.
    """

    scene: str
    on_map: bool = False
    footprint: Ring | None = None
    changes: list[str] = []
    grounded: bool = False
    problem: str | None = None
    skipped: str | None = None


class Searched(NamedTuple):
    """A finding with its `object_table`, and with its PNG if it has one."""

    finding: Finding
    objects: Array
    picture: bytes = b""


def object_table(
    scene: Scene | None, found: Detections, waves: Sequence[int] = (), height_km: float = AIRGLOW_KM
) -> Array:
    """A structured array with a row for each detection.

    What is not known is NaN, or is left out if no row has it.

    Objects with the labels `waves` are measured, and in a granule placed at `height_km`. Others are
    on the ground.
    """
    is_wave = np.isin(found.labels, waves) & (scene is not None)
    columns: list[Any] = [("box", "f4", 4), ("score", "f4"), ("label", "i4")]
    columns += [("places", "f8", (5, 2))] * bool(scene and len(found) and scene.on_map)
    table = np.zeros(len(found), columns + [(name, "f8") for name in WAVE] * bool(is_wave.any()))
    table["box"], table["score"], table["label"] = found.boxes, found.scores, found.labels
    if scene is None:
        return table
    height_km = height_km if is_wave.any() and scene.has_view_angles else 0
    for rows, height in ((~is_wave, 0.0), (is_wave, height_km)) if _has(table, "places") else ():
        for part in np.array_split(np.flatnonzero(rows), 1 + len(table) // ROWS_AT_ONCE):
            if len(part):
                table["places"][part] = _places(scene, found.boxes[part], height)
    if is_wave.any():
        from data_io.waves import measure_wave  # slow to import

        for name in WAVE:
            table[name] = np.nan
        for row in np.flatnonzero(is_wave):
            wave = measure_wave(scene, found.boxes[row].astype(np.float64), height_km) or (None,) * 3
            placed = _has(table, "places") and np.isfinite(table["places"][row, 0]).all()
            for name, value in zip(WAVE, (*wave, height_km if placed else None), strict=True):
                table[name][row] = np.nan if value is None else value
    return table


def _places(scene: Scene, boxes: Array, height_km: float) -> Array:
    """(n, 5, 2): the centre, and then the corners."""
    boxes = boxes.astype(np.float64)[:, None]
    points = boxes[..., :2] + (boxes[..., 2:] - boxes[..., :2]) * _CENTRE_AND_CORNERS
    places = scene.lon_lat(points.reshape(-1, 2), height_km)
    return np.full(points.shape, np.nan) if places is None else places.reshape(points.shape)


def _has(table: Array, column: str) -> bool:
    return column in (table.dtype.names or ())


def listed(table: Array, classes: Sequence[str], left_out: Collection[int] = ()) -> Iterator[Found]:
    """An `object_table`'s rows, one at a time.

    A box on the Earth's edge may have a centre and no corners.
    """
    rows = np.delete(np.arange(len(table)), list(left_out))
    for start in range(0, len(rows), ROWS_AT_ONCE):
        part = table[rows[start : start + ROWS_AT_ONCE]]
        nothing = [None] * len(part)
        centres, corners, waves = nothing, nothing, [nothing] * len(WAVE)
        if _has(part, "places"):
            centres, corners = (
                _known(places, each) for places, each in ((part["places"][:, 0], tuple), (part["places"][:, 1:], _ring))
            )
        if _has(part, WAVE[0]):
            waves = [_known(part[name], float) for name in WAVE]
        labels, boxes = part["label"].tolist(), map(tuple, part["box"].tolist())
        yield from map(
            Found, map(classes.__getitem__, labels), labels, part["score"].tolist(), boxes, centres, corners, *waves
        )


def _known(values: Array, convert: Callable[[Any], Any]) -> list[Any]:
    finite = np.isfinite(values.reshape(len(values), -1)).all(axis=1).tolist()
    return [convert(value) if is_known else None for value, is_known in zip(values.tolist(), finite, strict=True)]


def _ring(corners: list[list[float]]) -> Ring:
    return [(lon, lat) for lon, lat in corners]


def describe(
    scene: Scene | None,
    found: Detections,
    classes: Sequence[str],
    waves: Container[str] = (),
    height_km: float = AIRGLOW_KM,
) -> list[Found]:
    """Objects of the `waves` classes are measured, and in a granule placed at `height_km`.

    Others are on the ground.
    """
    labels = [label for label, name in enumerate(classes) if name in waves]
    return list(listed(object_table(scene, found, labels, height_km), classes))
