"""The dominant wave in a box, from its spectrum."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import fft

from data_io import geo
from data_io.scenes.base import Scene
from detectors import boxes as box_ops
from detectors.structures import Array, Window

MIN_SIDE, MAX_SIDE = 8, 2048
MIN_CYCLES = 1.5
"""Anything longer cannot be told from the background's slope."""
OUTLIER_DEVIATIONS = 4.5
MIN_COLUMNS_BESIDE = 32


class Wave(NamedTuple):
    """A measured wave.

    `orientation` is the wave vector's, in degrees clockwise from north (off the map: from up),
    modulo 180.
    """

    wavelength_km: float | None
    wavelength_px: float
    orientation: float


def measure_wave(scene: Scene, box: Array, height_km: float = 0) -> Wave | None:
    """None for a box that is too small, or blank. Of a very large one, the middle is used."""
    centre, size = box_ops.centres(box[None]), np.minimum(box_ops.sides(box[None]), MAX_SIDE)
    window = Window(*box_ops.clip(box_ops.from_centres(centre, size), scene.extent)[0].round().astype(int).tolist())
    if min(window.width, window.height) < MIN_SIDE:
        return None
    values, striped = _destriped(scene, window)
    vector = _peak(values, striped) if values.count() >= MIN_SIDE**2 else None
    if vector is None:
        return None
    pixels, reach = 1 / float(np.hypot(*vector)), size / 4
    places = scene.lon_lat(centre + reach * np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]]), height_km)
    if places is None or not np.isfinite(places).all():
        return Wave(None, pixels, _bearing(vector[0], -vector[1]))
    offsets = geo.offsets_km(places[1:], places[:1], height_km)
    km_per_pixel = (offsets[:2] - offsets[2:]) / (2 * reach.T)  # (x or y, east or north)
    east, north = np.linalg.lstsq(km_per_pixel, vector)[0]
    return Wave(1 / float(np.hypot(east, north)), pixels, _bearing(east, north))


def _bearing(east: float, north: float) -> float:
    return float(np.degrees(np.arctan2(east, north)) % 180)


def _destriped(scene: Scene, window: Window) -> tuple[np.ma.MaskedArray, bool]:
    """The bands' mean, and whether stripes are left in it.

    A stripe runs across the whole swath and a wave doesn't, so each row's level is taken from
    beside the box. That keeps a wave whose crests lie along the scans.
    """
    if not scene.night_band or scene.extent.width - window.width < MIN_COLUMNS_BESIDE:
        return scene.read(window).astype(np.float64).mean(axis=0), scene.night_band
    rows = scene.read(window._replace(left=0, right=scene.extent.right))[0].astype(np.float64)
    beside = np.ma.hstack([rows[:, : window.left], rows[:, window.right :]])
    return rows[:, window.left : window.right] - np.ma.median(beside, axis=1)[:, None], False


def _peak(values: np.ma.MaskedArray, striped: bool) -> Array | None:
    """The strongest wave vector, in cycles for each pixel to the right and down."""
    height, width = values.shape
    detail = _detail(values)
    if not detail.any():
        return None
    taper = np.outer(np.hanning(height + 2)[1:-1], np.hanning(width + 2)[1:-1])
    shape = [fft.next_fast_len(side * (4 if side <= 512 else 2)) for side in (height, width)]
    power = np.abs(fft.fft2((detail * taper).astype(np.float32), shape)) ** 2
    down, across = fft.fftfreq(shape[0])[:, None], fft.fftfreq(shape[1])
    allowed = np.hypot(down * height, across * width) >= MIN_CYCLES
    if striped:  # they lie on the axis along the track, where a wave then cannot be found either
        allowed &= np.abs(across * width) >= 2
    # Cloud and airglow have most of their power at long wavelengths. The weight only chooses the
    # peak.
    row, column = np.unravel_index((power * allowed * np.hypot(down, across)).argmax(), power.shape)
    around = np.log(np.roll(power, (1 - row, 1 - column), (0, 1))[:3, :3] + 1e-30)
    return np.array([across[column] + _vertex(*around[1]) / shape[1], down[row, 0] + _vertex(*around[:, 1]) / shape[0]])


def _detail(values: np.ma.MaskedArray) -> Array:
    """Less a quadratic background, with city lights cut down,
    at unit spread, and 0 where invalid.
    """
    valid = ~np.ma.getmaskarray(values)
    y, x = (axis[valid] for axis in np.meshgrid(*(np.linspace(-1, 1, side) for side in values.shape), indexing="ij"))
    known = values.data[valid] - np.median(values.data[valid])
    spread = np.median(np.abs(known)) or np.abs(known).mean()
    detail = np.zeros(values.shape)
    if spread:
        known = np.clip(known / spread, -OUTLIER_DEVIATIONS, OUTLIER_DEVIATIONS)
        terms = np.column_stack([np.ones_like(x), x, y, x * x, x * y, y * y])
        detail[valid] = known - terms @ np.linalg.lstsq(terms.T @ terms, terms.T @ known)[0]
    return detail


def _vertex(before: float, at: float, after: float) -> float:
    """Where the parabola through three points one step apart peaks, relative to the middle one."""
    bend = before - 2 * at + after
    return float(np.clip((before - after) / (2 * bend), -1, 1)) if bend < 0 else 0.0
