"""Finds held-out scenes that repeat a scene of an earlier split."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from PIL import Image
from pydantic import BaseModel

from data_io.scenes.base import RawPixels, Scene
from detectors.structures import Window

THUMBNAIL_SIDE = 24
SAME_PICTURE = 0.85
"""The correlation of two scenes' detail above which they show one picture, perhaps saved twice."""
MIN_DETAIL = 100
SHARED_GROUND = 0.1


class Likeness(BaseModel):
    """The fine detail of the scene's first chip, and its (west, south, east, north) if it is a map raster."""

    detail: list[int]
    bounds: tuple[float, float, float, float] | None


def likeness_of(scene: Scene, area: Window, chip: RawPixels) -> Likeness:
    band = np.clip(chip[0].filled(0), -1e30, 1e30).astype(np.float32)
    small = np.asarray(Image.fromarray(band).resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX), np.float64)
    # Signs of mixed differences: a city light, stripes or a slope cannot make two scenes look alike.
    detail = np.sign(np.diff(np.diff(small, axis=0), axis=1))
    # Granules of different nights cover the same ground and show different waves.
    corners = np.array([(x, y) for x in (area.left, area.right) for y in (area.top, area.bottom)])
    degrees = None if scene.night_band else scene.lon_lat(corners)
    known = degrees is not None and np.isfinite(degrees).all() and np.ptp(degrees[:, 0]) < 180
    return Likeness(
        detail=detail.astype(int).ravel().tolist(),
        bounds=(*degrees.min(axis=0), *degrees.max(axis=0)) if degrees is not None and known else None,
    )


def same_pictures(later: Sequence[Likeness], earlier: Sequence[Likeness]) -> dict[int, int]:
    """For each of `later` that repeats one of `earlier`, which."""

    def directions(scenes: Sequence[Likeness]) -> np.ndarray:
        values = np.array([scene.detail for scene in scenes], np.float32)
        return np.asarray(values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), MIN_DETAIL**0.5))

    found, known = {}, directions(earlier).T
    for start in range(0, len(later), 256):
        correlation = directions(later[start : start + 256]) @ known
        for row in np.flatnonzero(correlation.max(axis=1) > SAME_PICTURE):
            found[start + int(row)] = int(correlation[row].argmax())
    return found


def shared_ground(later: Sequence[Likeness], earlier: Sequence[Likeness]) -> dict[int, int]:
    """For each of `later` whose bounds overlap those of one of `earlier`, which."""
    mapped = [index for index, scene in enumerate(earlier) if scene.bounds]
    bounds, found = np.array([earlier[index].bounds for index in mapped]), {}
    for index, scene in enumerate(later):
        if scene.bounds and mapped:
            low, high = np.array(scene.bounds).reshape(2, 2)
            shared = (np.minimum(high, bounds[:, 2:]) - np.maximum(low, bounds[:, :2])).clip(0).prod(axis=1)
            if shared.max() > SHARED_GROUND * (high - low).prod():
                found[index] = mapped[shared.argmax()]
    return found
