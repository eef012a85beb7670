"""Geometry on the globe. Places are (n, 2) longitudes and latitudes in degrees, on WGS 84."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from detectors.structures import Array

MEAN_RADIUS_KM, EQUATOR_RADIUS_KM, ECCENTRICITY_SQUARED = 6371.0, 6378.137, 6.69438e-3
DIGITS = 8

Ring = list[tuple[float, float]]


def axes(places: Array) -> tuple[Array, Array, Array]:
    """Unit vectors (n, 3) to the east, the north and up."""
    lon, lat = np.radians(places).T
    east = np.stack([-np.sin(lon), np.cos(lon), np.zeros_like(lon)], 1)
    up = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], 1)
    return east, np.cross(up, east), up


def places_under(vectors: Array) -> Array:
    x, y, z = vectors.T
    return np.column_stack([np.degrees(np.arctan2(y, x)), np.degrees(np.arctan2(z, np.hypot(x, y)))])


def towards_satellite(places: Array, zenith: Array, azimuth: Array, height_km: float) -> Array:
    """Where the line from the ground to the satellite passes a layer.

    The angles are the satellite's, in degrees.
    """
    zenith, azimuth = np.radians(zenith)[:, None], np.radians(azimuth)[:, None]
    arc = zenith - np.arcsin(np.sin(zenith) * MEAN_RADIUS_KM / (MEAN_RADIUS_KM + height_km))
    east, north, up = axes(places)
    return places_under(np.cos(arc) * up + np.sin(arc) * (np.sin(azimuth) * east + np.cos(azimuth) * north))


def offsets_km(places: Array, origin: Array, height_km: float) -> Array:
    """(n, 2): how far east and north of `origin` (1, 2) nearby places are,
    along a layer at this height.
    """
    east, north, _ = axes(origin)
    flattening = 1 - ECCENTRICITY_SQUARED * np.sin(np.radians(origin[0, 1])) ** 2
    radii = EQUATOR_RADIUS_KM / np.sqrt(flattening) * np.array([1, (1 - ECCENTRICITY_SQUARED) / flattening])
    return np.asarray(axes(places)[2] @ np.concatenate([east, north]).T * (radii + height_km))


def distances_km(first: Array, second: Array) -> Array:
    """The distance between each pair of nearby places, on a sphere."""
    return np.asarray(MEAN_RADIUS_KM * np.linalg.norm(axes(first)[2] - axes(second)[2], axis=1))


def polygon(corners: Ring) -> dict[str, Any]:
    """An RFC 7946 geometry: anticlockwise, cut at the antimeridian,
    and closed over a pole that it surrounds.
    """
    ring = [corners[0]]
    for lon, lat in (*corners[1:], corners[0]):
        ring.append((lon + 360 * round((ring[-1][0] - lon) / 360), lat))
    if ring[-1] != ring[0]:
        pole = 90.0 if ring[0][1] > 0 else -90.0
        ring += [(ring[-1][0], pole), (ring[0][0], pole), ring[0]]
    if _area(ring) < 0:
        ring.reverse()
    parts = [ring]
    if any(abs(lon) > 180 for lon, _ in ring):
        parts = [_within(_within([(lon + turn, lat) for lon, lat in ring], 1), -1) for turn in (0, -360, 360)]
        parts = [part for part in parts if _area(part) > 0]
    rings = [[[[round(lon, DIGITS), round(lat, DIGITS)] for lon, lat in part]] for part in parts]
    return (
        {"type": "Polygon", "coordinates": rings[0]}
        if len(rings) == 1
        else {"type": "MultiPolygon", "coordinates": rings}
    )


def _area(ring: Ring) -> float:
    """Twice the signed area, about the first point so that a car's is not lost in rounding."""
    x, y = ring[0] if ring else (0, 0)
    return sum((x0 - x) * (y1 - y) - (x1 - x) * (y0 - y) for (x0, y0), (x1, y1) in pairwise(ring))


def _within(ring: Ring, side: int) -> Ring:
    """The part of a closed ring that is not beyond longitude 180 (side 1) or -180 (side -1)."""
    kept, edge = [], 180.0 * side
    for (x0, y0), (x1, y1) in pairwise(ring):
        if x0 * side <= 180:
            kept.append((x0, y0))
        if (x0 - edge) * (x1 - edge) < 0:
            kept.append((edge, y0 + (y1 - y0) * (edge - x0) / (x1 - x0)))
    return kept + kept[:1]
