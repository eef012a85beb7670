"""Plans training images from chips, many at once.

Every change is axis-aligned, so boxes stay exact.
"""

from __future__ import annotations

import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from data_io.dataset import ChipIndex
from detectors import boxes as box_ops
from detectors.samples import Canvas, Samples, Views
from detectors.structures import COARSEST_STRIDE, Array, Truth, enumerate_groups

DRAWS = 9
"""The random numbers that an image takes."""
MOSAIC = np.array([[-1, -1], [0, -1], [-1, 0], [0, 0]])
"""The corners of four chips that meet at the origin, in units of their own sides."""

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


class Composer:
    """Plans where each training image's pixels and boxes come from.

    `scale` applies before any zoom.
    """

    def __init__(self, index: ChipIndex, scale: float, settings: Augmentation) -> None:
        self._index, self._scale, self._settings = index, scale, settings
        self._sizes = index.sizes()
        self._centres = np.vstack([box_ops.centres(index.boxes), (0, 0)])  # the last is for a focus of -1
        # Boxes are sorted from the top, with all the chips in one column. A crop then finds its few
        # among thousands.
        owners = np.concatenate([index.owners(), enumerate_groups(np.diff(index.first_ignored))[0]])
        self._boxes, self._spacing = np.vstack([index.boxes, index.ignored[:, :4]]), 2 * int(self._sizes.max())
        tops = owners * self._spacing + self._boxes[:, 1]
        self._by_top = tops.argsort(kind="stable")
        self._tops, self._tallest = tops[self._by_top], np.zeros(len(index))
        np.maximum.at(self._tallest, owners, box_ops.sides(self._boxes)[:, 1])

    def canvas(self, side: int) -> Canvas:
        settings = self._settings
        exact = self._scale == 1 and settings.zoom == (1, 1)
        widest_pitch = 1 / (self._scale * settings.zoom[0])
        reach = 0 if exact else max(widest_pitch, 1)
        window = min(math.ceil(side * widest_pitch + 2 * reach), int(self._sizes.max()) * (1 + settings.mosaic))
        return Canvas(side, window, max(math.ceil(2 * reach), 1), settings.flips == "all")

    def compose(self, side: int, chips: Array, focus: Array, draws: Array, batch: int) -> Samples:
        """Image i shows `chips[i]`, and box `focus[i]` unless that is -1.

        `draws` are (images, DRAWS), from 0 to 1.
        """
        settings, canvas, sizes = self._settings, self.canvas(side), self._sizes[chips]
        zoom_draw, shift_draws, place_draws, gain_draw, flip_draws = np.split(draws, [1, 3, 5, 6], axis=1)
        zoom = self._scale * (settings.zoom[0] + zoom_draw * (settings.zoom[1] - settings.zoom[0]))
        shift = (2 * shift_draws - 1) * settings.shift * side
        # The chips lie on a plane, at `corners`. `origin` is where the canvas shows the origin of
        # that plane.
        if settings.mosaic:
            corners = MOSAIC * sizes
            origin = np.clip(side / 2 + shift + (place_draws - 0.5) * side * zoom / self._scale, 0, side).round()
        else:
            corners = np.zeros_like(sizes)
            origin = (self._place(side, sizes[:, 0], focus, zoom, place_draws) + shift).round()
        # With all three, each of the square's eight flips and turns has the same chance.
        allowed = {"none": 0, "horizontal": 1, "all": 3}[settings.flips]
        flips = (flip_draws < 0.5) & (np.arange(3) < allowed)

        # The window starts with the first pixel that the image needs, and that a chip has.
        needed = np.floor((0.5 - origin) / zoom - 0.5 - np.maximum(1 / zoom, 1)).astype(np.int64) + 1
        start = np.maximum(needed, corners.min(axis=1))
        in_window = corners - start[:, None]
        views = Views(
            chips=chips,
            corners=in_window,
            shown=np.concatenate([in_window, in_window + sizes], axis=2).clip(0, canvas.window),
            first=(np.where(flips[:, :2], side - 0.5, 0.5) - origin) / zoom - 0.5 - start,
            pitch=np.where(flips[:, :2], -1, 1) / zoom,
            gain=1 + (2 * gain_draw[:, 0] - 1) * settings.brightness,
            turned=flips[:, 2],
        )
        truth, owners = self._objects(side, chips, origin[:, None] + corners * zoom[:, None], zoom[:, 0], flips)
        by_step = Views(*(column.reshape(-1, batch, *column.shape[1:]) for column in views))
        return Samples(canvas, by_step, truth, owners)

    def _place(self, side: int, sizes: Array, focus: Array, zoom: Array, draws: Array) -> Array:
        """Where each lone chip's corner goes on the canvas.

        The canvas stays within the chip, or the chip within it.
        """
        slack = side - sizes * zoom
        moves = (self._settings.zoom != (1, 1)) | (slack.min(axis=1, keepdims=True) < 0)
        on_object = draws * side - self._centres[focus] * zoom
        on_object = on_object.clip(np.minimum(slack, 0), np.maximum(slack, 0))
        return np.asarray(np.where(focus[:, None] >= 0, on_object, slack * draws * moves))

    def _objects(self, side: int, chips: Array, corners: Array, zoom: Array, flips: Array) -> tuple[Truth, Array]:
        """The boxes in view, and each one's image.

        `corners` (images, parts, 2) are the chips' on the canvas.
        """
        image = np.repeat(np.arange(len(chips)), chips.shape[1])
        chips, corners, zoom = chips.ravel(), corners.reshape(-1, 2), zoom[image]
        frames = np.hstack([corners, corners + self._sizes[chips] * zoom[:, None]]).clip(0, side)
        rows = np.stack([-corners[:, 1] / zoom - self._tallest[chips], (side - corners[:, 1]) / zoom])
        first, stop = np.searchsorted(self._tops, chips * self._spacing + rows.clip(-1, self._sizes[chips, 1]))
        part, place = enumerate_groups(stop - first)
        box = self._by_top[first[part] + place]
        moved = self._boxes[box] * zoom[part, None] + np.tile(corners, 2)[part]
        clipped, visible = box_ops.cut_by(moved, frames[part])
        visible &= box < len(self._index.boxes)
        ignored, clipped = box_ops.has_area(clipped) & ~visible, _flip(clipped, flips[image[part]], side)
        regions = np.column_stack([clipped[ignored], image[part[ignored]]])
        return Truth(clipped[visible], self._index.labels[box[visible]], regions), image[part[visible]]


def _flip(boxes: Array, flips: Array, side: int) -> Array:
    """Mirrors and transposes boxes within a square.

    `flips` (n, 3) say whether to mirror x, whether to mirror y, and whether then to exchange them.
    """
    boxes = np.where(flips[:, [0, 1, 0, 1]], side - boxes[:, [2, 3, 0, 1]], boxes)
    return np.where(flips[:, 2:], boxes[:, [1, 0, 3, 2]], boxes)
