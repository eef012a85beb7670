"""Compares rasters on the map, by their dates and by their pixels at the same places."""

from __future__ import annotations

import re

import numpy as np

from data_io import geo, storage
from data_io.scenes.base import Scene
from detectors.structures import Array, Window

SAME_PIXELS = 0.85
"""The correlation from which two textures are one picture, perhaps resampled or compressed."""
PATCH_SIDE, SPACING = 12, 2
"""A patch is this many samples a side, which lie this many of the coarser pixels apart."""
NEWTON_STEPS = 4

_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_:]?(0[1-9]|1[0-2])[-_:]?(0[1-9]|[12]\d|3[01])(?=\D|$|\d{4,6}(?!\d))")


def date_of(scene: Scene) -> tuple[str, ...] | None:
    """The day in its file's name, its metadata or its nearest folder's name."""
    texts = storage.name(scene.uri), scene.acquired, storage.name(storage.parent(scene.uri))
    return next((match.groups() for text in texts if (match := _DATE.search(text))), None)


def pixels_at(scene: Scene, places: Array) -> Array:
    """The inverse of `lon_lat`, by Newton's method with the slope at the scene's centre.

    The scene has a footprint.
    """

    def located(points: Array) -> Array:
        found = scene.lon_lat(points)
        assert found is not None
        return found

    centre = np.divide([scene.extent[2:]], 2)
    origin = located(centre)
    slope = geo.offsets_km(located(centre + np.eye(2)), origin, 0)
    wanted, points = geo.offsets_km(places, origin, 0), centre.repeat(len(places), axis=0)
    for _ in range(NEWTON_STEPS if len(places) else 0):
        points = points + np.nan_to_num(wanted - geo.offsets_km(located(points), origin, 0)) @ np.linalg.inv(slope)
    return points


def sample_places(outline: Array, metres: float) -> Array:
    """(patches, n, 2): square patches of places,
    at a convex outline's centre and part of the way to each corner.
    """
    middle = outline.mean(axis=0)
    centres = np.vstack([middle, *(middle + share * (outline - middle) for share in (0.35, 0.7))])
    steps = np.mgrid[:PATCH_SIDE, :PATCH_SIDE].reshape(2, -1).T - (PATCH_SIDE - 1) / 2
    degrees = np.degrees(SPACING * metres / (1000 * geo.MEAN_RADIUS_KM)) / np.array([np.cos(np.radians(middle[1])), 1])
    return np.asarray(centres[:, None] + steps * degrees)


def texture(scene: Scene, places: Array, metres: float) -> Array:
    """(patches, n): the bands' mean around each of the places,
    smoothed over `metres`, and NaN where there is none.
    """
    from scipy import ndimage  # slow to import

    assert scene.pixel_size is not None
    values, blur = np.full(places.shape[:2], np.nan), metres / max(scene.pixel_size)
    for own, points in zip(values, pixels_at(scene, places.reshape(-1, 2)).reshape(places.shape), strict=True):
        ends = np.clip([points.min(axis=0) - 4 * blur, points.max(axis=0) + 4 * blur], 0, scene.extent[2:]).astype(int)
        if (ends[1] > ends[0]).all():
            grey = scene.read(Window(*ends.ravel().tolist())).astype(np.float64).mean(axis=0).filled(np.nan)
            smooth = ndimage.gaussian_filter(grey, blur, mode="constant", cval=np.nan, truncate=2)
            own[:] = ndimage.map_coordinates(smooth, (points - ends[0] - 0.5).T[::-1], order=1, cval=np.nan)
    return values
