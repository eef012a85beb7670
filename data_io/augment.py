"""Makes one training image out of chips. Every change is axis-aligned, so boxes stay exact."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from data_io.preprocessing import resample
from detectors import boxes as box_ops
from detectors.structures import COARSEST_STRIDE, Array, Truth, Window

Zoom = Annotated[float, Field(ge=0.1, le=10)]


class Augmentation(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    crop: Literal["auto", "none"] | Annotated[int, Field(ge=64, le=4096, multiple_of=COARSEST_STRIDE)]
    object_share: float = Field(ge=0, le=1)
    full_size_share: float = Field(gt=0, le=1)
    mosaic: bool
    zoom: tuple[Zoom, Zoom]
    shift: float = Field(ge=0, le=0.5)
    flips: Literal["none", "horizontal", "all"]
    brightness: float = Field(ge=0, lt=1)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.zoom[0] > self.zoom[1]:
            raise ValueError("zoom must be [smallest, largest]")
        if self.mosaic and self.crop != "none":
            raise ValueError("mosaic needs recipe.crop=none")
        return self


class Chip(NamedTuple):
    pixels: Array
    truth: Truth


def compose(
    canvas: Array,
    chips: Sequence[Chip],
    focus: Array | None,
    scale: float,
    settings: Augmentation,
    random: np.random.Generator,
) -> Truth:
    """Fills a blank (bands, side, side) canvas from one chip, or from four as a mosaic.

    `focus` is a point of the chip that must be in view, and `scale` the scaling before any zoom.
    """
    side = canvas.shape[1]
    zoom = scale * random.uniform(*settings.zoom)
    shift = random.uniform(-settings.shift, settings.shift, 2) * side
    sizes = [np.array(chip.pixels.shape[:0:-1]) * zoom for chip in chips]
    if settings.mosaic:
        meeting = np.clip(side / 2 + shift + random.uniform(-0.5, 0.5, 2) * side * zoom / scale, 0, side).round()
        x, y = map(int, meeting)
        quarters = [Window(0, 0, x, y), Window(x, 0, side, y), Window(0, y, x, side), Window(x, y, side, side)]
        origins = meeting - np.array([[1, 1], [0, 1], [1, 0], [0, 0]]) * sizes
        truth = Truth.join([_paste(canvas, *placing, zoom) for placing in zip(quarters, chips, origins, strict=True)])
    else:
        slack = side - sizes[0]
        if focus is not None:
            origin = np.clip(random.uniform(0, side, 2) - focus * zoom, np.minimum(slack, 0), np.maximum(slack, 0))
        else:
            origin = slack * random.random(2) if settings.zoom != (1, 1) or slack.min() < 0 else np.zeros(2)
        truth = _paste(canvas, Window(0, 0, side, side), chips[0], origin + shift, zoom)
    if settings.brightness:
        gain = np.float32(1 + random.uniform(-settings.brightness, settings.brightness))
        canvas[:] = np.minimum(canvas * gain + 0.5, 255) if canvas.dtype == np.uint8 else canvas * gain
    return Truth(_flip(canvas, truth.boxes, settings, random), truth.labels)


def _paste(canvas: Array, area: Window, chip: Chip, origin: Array, zoom: float) -> Truth:
    """Draws the part of the zoomed chip that falls in `area`, with the chip's corner at `origin`."""
    origin = origin.round()
    height, width = chip.pixels.shape[1:]
    left, top, right, bottom = ((np.array(area) - np.tile(origin, 2)) / zoom).tolist()
    source = Window(
        max(math.floor(left), 0), max(math.floor(top), 0), min(math.ceil(right), width), min(math.ceil(bottom), height)
    )
    target = Window(*(np.array(source) * zoom + np.tile(origin, 2)).round().astype(int).tolist())
    shown = Window(*np.maximum(target[:2], area[:2]).tolist(), *np.minimum(target[2:], area[2:]).tolist())
    if min(source.width, source.height, shown.width, shown.height) <= 0:
        return Truth.join([])
    within = Window(
        shown.left - target.left, shown.top - target.top, shown.right - target.left, shown.bottom - target.top
    )
    shown.of(canvas)[:] = within.of(resample(source.of(chip.pixels), target.width, target.height))
    if shown == source == Window.around(chip.pixels) == target:
        return chip.truth
    return box_ops.visible_in(Truth(box_ops.move(chip.truth.boxes, source, target), chip.truth.labels), shown)


def _flip(canvas: Array, boxes: Array, settings: Augmentation, random: np.random.Generator) -> Array:
    """`all` gives each of the square's eight flips and turns the same chance."""
    allowed = {"none": 0, "horizontal": 1, "all": 3}[settings.flips]
    mirror, overturn, transpose = (random.random(3) < 0.5) & (np.arange(3) < allowed)
    side, view, boxes = canvas.shape[1], canvas, boxes.copy()
    if mirror:
        view, boxes[:, [0, 2]] = view[:, :, ::-1], side - boxes[:, [2, 0]]
    if overturn:
        view, boxes[:, [1, 3]] = view[:, ::-1], side - boxes[:, [3, 1]]
    if transpose:
        view, boxes = view.transpose(0, 2, 1), boxes[:, [1, 0, 3, 2]]
    if view is not canvas:
        canvas[:] = view.copy()
    return boxes
