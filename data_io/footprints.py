"""Which scenes overlap on the map."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from data_io.geo import Ring
from data_io.scenes.base import Scene


def footprint(scene: Scene) -> Ring | None:
    """The corners of a scene of the ground, if each has a place.

    Longitudes run on past 180 degrees.
    """
    if not scene.shows_ground or scene.pixel_size is None:
        return None
    places = scene.lon_lat(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * scene.extent[2:])
    if places is None or not np.isfinite(places).all():
        return None
    longitudes = np.unwrap(places[:, 0], period=360)
    longitudes += 360 * (longitudes.min() < -180)
    return list(zip(longitudes.round(9).tolist(), places[:, 1].round(9).tolist(), strict=True))


def overlaps(footprints: Sequence[Sequence[tuple[float, float]]], least_share: float) -> Iterator[tuple[int, int, Any]]:
    """Each pair that shares more than this much of the smaller one, with the shared polygon."""
    if len(footprints) < 2:
        return
    import shapely  # most data sets are not on the map

    shapes: Any = shapely.convex_hull(shapely.multipoints(np.array(footprints)))
    tree = shapely.STRtree(shapes)
    for turn in (0, -360):
        for first, shape in enumerate(shapely.transform(shapes, lambda points: points + np.array([turn, 0]))):  # noqa: B023
            others = np.array([other for other in tree.query(shape) if turn or other > first], int)
            shared = shapely.intersection(shape, shapes[others])
            enough = shapely.area(shared) > least_share * np.minimum(shape.area, shapely.area(shapes[others]))
            yield from ((first, int(other), part) for other, part in zip(others[enough], shared[enough], strict=True))


def by_footprint(footprints: Sequence[Ring | None]) -> dict[tuple[tuple[float, float], ...], list[int]]:
    """The scenes on each footprint.

    Comparing footprints, and not scenes, keeps a long time series cheap.
    """
    groups: dict[tuple[tuple[float, float], ...], list[int]] = {}
    for number, ring in enumerate(footprints):
        if ring:
            groups.setdefault(tuple(ring), []).append(number)
    return groups
