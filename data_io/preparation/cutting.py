"""Cuts scenes into chips, and writes them as shards. A job takes a few scenes of one split."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from data_io.digests import DATA_CODE, code_digest, digest
from data_io.imagery import Adjustment
from data_io.labels.source import LabelledImage, Source, Tally
from data_io.preparation.inspection import Agreement
from data_io.preparation.records import JobRunner, Numbers, Records, Stock, in_jobs
from data_io.preparation.truth import clean_boxes, labelled_area
from data_io.scenes.adjusted import adjusted
from data_io.scenes.base import Alpha, Scene
from data_io.scenes.opening import open_scene
from data_io.settings import DataSettings
from data_io.shards import ShardWriter, StoredFile
from data_io.stretch import band_statistics
from data_io.thumbnails import Thumbnail
from data_io.tiling import PATCH_SIDE, tiles
from detectors import boxes as box_ops
from detectors.structures import Array, Truth, Window

DEFAULT_TILE = 800


class CutChip(BaseModel):
    """A chip's place in the shards, with its labels.

    `content` is a hash of the pixels. `statistics` are the bands', and empty if the stretch needs
    none.
    """

    window: Window
    shard: int
    place: int
    content: str
    boxes: Numbers
    labels: Numbers
    ignored: Numbers
    statistics: Numbers


class CutScene(BaseModel):
    """Labels count within `classes`, the scene's own,
    so a class that is new elsewhere changes nothing here.

    `objects` and `side_sums` are by class too. `shards` are by the numbers that the chips use.
    """

    classes: list[str]
    chips: list[CutChip]
    objects: list[int]
    side_sums: list[float]
    thumbnail: Numbers
    dropped: Tally
    notes: Tally
    shards: dict[int, StoredFile] = {}


@dataclass(frozen=True)
class Cutting:
    """A job."""

    images: Sequence[LabelledImage]
    keys: Sequence[str]
    adjustments: Sequence[Adjustment]
    alpha: Alpha | None
    settings: DataSettings
    out: str

    def run(self) -> None:
        """Writes the shards, and then their record."""
        writer, scenes = ShardWriter(self.out), []
        for image, adjustment in zip(self.images, self.adjustments, strict=True):
            with open_scene(image.file.uri, self.settings.variable) as scene:
                scenes.append(_cut_scene(scene.reinterpreted(self.alpha), image, adjustment, self.settings, writer))
        writer.flush()
        for cut in scenes:
            cut.shards = {chip.shard: writer.shards[chip.shard] for chip in cut.chips}
        Records(self.out, CutScene).write(dict(zip(self.keys, scenes, strict=True)))


def cut_scenes(
    source: Source, agreement: Agreement, settings: DataSettings, out: str, stock: Stock, runner: JobRunner
) -> dict[int, CutScene]:
    """Cuts the scenes that no earlier job has cut as they are now.

    Returns every scene's chips, by image number.
    """
    images, records, (imagery, adjustments) = source.images, Records(out, CutScene), agreement
    shared = code_digest(*DATA_CODE), settings.given(), imagery.alpha, max(len(each.order) for each in adjustments)
    keys = {
        number: digest(shared, image.key(), adjustments[number]) for number, image in enumerate(images) if image.split
    }

    def done() -> dict[str, CutScene]:
        return records.read(set(keys.values()), lambda cut: all(map(stock.holds, cut.shards.values())))

    found = done()
    missing = [number for number, key in keys.items() if key not in found]
    jobs = [
        Cutting(
            [images[number] for number in group],
            [keys[number] for number in group],
            [adjustments[number] for number in group],
            imagery.alpha,
            settings,
            out,
        )
        for split in sorted({str(images[number].split) for number in missing})
        for group in in_jobs((number for number in missing if images[number].split == split), images)
    ]
    if jobs:
        list(runner(jobs))
        stock.add_new()
        found = done()
    return {number: found[key] for number, key in keys.items()}


def _cut_scene(
    original: Scene, image: LabelledImage, adjustment: Adjustment, settings: DataSettings, writer: ShardWriter
) -> CutScene:
    dropped, notes, classes = Tally(), Tally(), sorted(set(image.objects.names) - {""})
    area = labelled_area(original.extent, image)
    truth = clean_boxes(image, area, classes, settings, dropped, notes)
    scene = adjusted(original, *adjustment)
    if scene.extent != original.extent:
        truth = truth.mapped(lambda boxes: box_ops.move(boxes, original.extent, scene.extent))
        area = box_ops.move_window(area, original.extent, scene.extent)
    side = settings.tile or (PATCH_SIDE if scene.night_band else DEFAULT_TILE)
    linear = settings.stretch == "linear" or not (scene.night_band or scene.eight_bit or settings.stretch)
    chips, thumbnail, seen = [], Thumbnail(area), np.zeros(len(truth), bool)
    for window, nearby in _with_nearby_boxes(tiles(area, side, round(side * settings.overlap)), truth):
        pixels = scene.read(window)
        thumbnail.add(window, pixels)
        if not pixels.count():
            dropped.add("chips with no valid pixel", scene.uri)
            continue
        seen[nearby] |= box_ops.cut_by(truth.boxes[nearby], np.array([window]))[1]
        inside = box_ops.visible_in(truth[nearby], window)
        inside = inside.mapped(lambda boxes: boxes - np.array(window[:2] * 2, np.float32))  # noqa: B023
        shard, place = writer.add(pixels)
        content = hashlib.sha256(np.ascontiguousarray(pixels.data).data)
        content.update(np.packbits(pixels.mask).data if np.ma.is_masked(pixels) else b"")
        chips.append(
            CutChip(
                window=window,
                shard=shard,
                place=place,
                content=content.hexdigest()[:16],
                boxes=inside.boxes,
                labels=inside.labels,
                ignored=inside.ignored,
                statistics=band_statistics(pixels, inside) if linear else [],
            )
        )
    if not chips:
        dropped.add("scenes with no valid pixel", scene.uri)
    dropped.add("boxes that show in no chip", scene.uri, int((~seen).sum()))
    truth = truth[seen]
    mean_sides = np.sqrt(box_ops.sides(truth.boxes).prod(axis=1))
    return CutScene(
        classes=classes,
        chips=chips,
        objects=np.bincount(truth.labels, minlength=len(classes)).tolist(),
        side_sums=np.bincount(truth.labels, mean_sides, minlength=len(classes)).tolist(),
        thumbnail=thumbnail.values(),
        dropped=dropped,
        notes=notes,
    )


def _with_nearby_boxes(windows: Sequence[Window], truth: Truth) -> Iterator[tuple[Window, Array]]:
    """Each window with the boxes that reach its row of tiles,
    which keeps a large dense scene near linear.
    """
    top, nearby = None, np.arange(0)
    for window in windows:
        if window.top != top:
            top = window.top
            nearby = np.flatnonzero((truth.boxes[:, 3] > window.top) & (truth.boxes[:, 1] < window.bottom))
        yield window, nearby
