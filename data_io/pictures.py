"""Pictures of imagery with boxes on it."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from data_io.dataset import Dataset
from data_io.ownership import SOFTWARE
from data_io.shards import read_chips
from data_io.stretch import Stretch
from detectors import boxes as box_ops
from detectors.structures import Array, Detections, Truth, Window

COLOURS = ("#ffd21f", "#1fd7ff", "#ff5ca8", "#6dff5c", "#ff8a1f", "#b48cff", "#ffffff", "#ff4040")
PANEL_SIDE = 640
SHEET_CHIPS = 9


def as_image(stretched: Array, stretch: Stretch) -> Image.Image:
    """The first three bands as colour, or the first as grey."""
    pixels = stretch.for_display(stretched)
    return Image.fromarray(pixels[:3].transpose(1, 2, 0) if len(pixels) >= 3 else pixels[0])


def panel(
    image: Image.Image,
    objects: Truth | Detections,
    title: str,
    side: int = PANEL_SIDE,
    colours: Sequence[str] = COLOURS,
) -> Image.Image:
    """The image scaled to `side` on its longer edge, with each box in its class's colour."""
    scale = side / max(image.size)
    picture = image.convert("RGB").resize([max(round(length * scale), 1) for length in image.size])
    draw = ImageDraw.Draw(picture)
    for box, label in zip(objects.boxes * scale, objects.labels, strict=True):
        draw.rectangle(
            box.tolist(), outline=colours[label % len(colours)], width=2 if min(box[2:] - box[:2]) > 12 else 1
        )
    draw.text((6, 4), title, "white", _font(), stroke_width=2, stroke_fill="black")
    return picture


class Overview:
    """A scene, shrunk window by window so that memory stays small."""

    def __init__(self, extent: Window, side: int) -> None:
        scale = min(side / max(extent.width, extent.height), 1)
        self._extent, self._side = extent, side
        self._whole = Window(0, 0, *(max(round(length * scale), 1) for length in extent[2:]))
        self.image = Image.new("RGB", self._whole[2:])

    def place(self, window: Window) -> Window:
        """Where a window of the scene lies in the picture."""
        return box_ops.move_window(window, self._extent, self._whole)

    def add(self, window: Window, image: Image.Image) -> None:
        place = self.place(window)
        self.image.paste(image.resize((place.width, place.height), Image.Resampling.BOX, reducing_gap=1), place[:2])

    def panel(self, found: Detections, title: str) -> Image.Image:
        return panel(
            self.image, Truth(box_ops.move(found.boxes, self._extent, self._whole), found.labels), title, self._side
        )


def sheet(
    panels: Sequence[Image.Image], classes: Sequence[str], colours: Sequence[str] = COLOURS, columns: int | None = None
) -> bytes:
    """A PNG of the panels in a grid, over a key to the colours."""
    columns, gap, line = columns or math.ceil(math.sqrt(len(panels))), 4, 24
    width, height = (max(image.size[axis] for image in panels) + gap for axis in (0, 1))
    font, places = _font(), []
    x, y = 6.0, math.ceil(len(panels) / columns) * height + 2
    for name in classes[: 8 * len(COLOURS)]:
        length = font.getlength(name) + 20
        if x > 6 and x + length > columns * width:
            x, y = 6, y + line
        places.append((x, y))
        x += length
    picture = Image.new("RGB", (columns * width - gap, y + line * bool(classes)), "#181818")
    for number, image in enumerate(panels):
        picture.paste(image, (number % columns * width, number // columns * height))
    for label, place in enumerate(places):
        ImageDraw.Draw(picture).text(place, classes[label], colours[label % len(colours)], font)
    return png(picture, SOFTWARE)


def png(image: Image.Image, software: str | None = None) -> bytes:
    buffer, texts = io.BytesIO(), PngImagePlugin.PngInfo()
    if software:
        texts.add_text("Software", software)
    image.save(buffer, "PNG", compress_level=1, pnginfo=texts)
    return buffer.getvalue()


def contact_sheet(dataset: Dataset) -> bytes:
    """Training chips with their labels, as the model will see them.

    They come from at most three shards.
    """
    index, manifest = dataset.index("train"), dataset.manifest
    labelled = np.flatnonzero(np.diff(index.first_box))
    shards = spread(np.unique(index.shard[labelled]), 3)
    chosen = spread(labelled[np.isin(index.shard[labelled], shards)], SHEET_CHIPS) if len(labelled) else np.arange(1)
    panels = []
    for shard in np.unique(index.shard[chosen]):
        chips = chosen[index.shard[chosen] == shard]
        with manifest.splits["train"].shards[shard].open(dataset.uri) as file:
            for chip, pixels in zip(chips, read_chips(file, index.place[chips]), strict=True):
                name = index.scene[chip].decode()
                panels.append(
                    panel(
                        as_image(manifest.preprocessing.stretched(pixels, name), manifest.preprocessing.stretch),
                        index.truth(chip),
                        name,
                        480,
                    )
                )
    return sheet(panels, manifest.classes)


def spread(values: Array, count: int) -> Array:
    """Up to `count` of the values, evenly spaced."""
    return np.asarray(values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)])


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(15)
