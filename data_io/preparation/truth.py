"""From a label file's boxes to the objects and ignored regions of a scene."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from data_io.labels.source import FRACTIONS, LabelledImage, Tally
from data_io.settings import DataSettings
from data_io.tiling import PATCH_SIDE
from detectors import boxes as box_ops
from detectors.errors import InputError
from detectors.structures import ANY_CLASS, Array, Truth, Window

POINT_SIDE = 16
"""A box with no area marks something, so a square of at least this side around it is ignored."""
OVERHANG = 1.1


def labelled_area(extent: Window, image: LabelledImage) -> Window:
    if image.patch is None:
        return extent
    left, top = image.patch
    if left >= extent.right or top >= extent.bottom:
        raise InputError(f"A label names a patch at row {top}, column {left}, which is outside {image.file.uri}.")
    return Window(left, top, min(left + PATCH_SIDE, extent.right), min(top + PATCH_SIDE, extent.bottom))


def settle_frames(images: Sequence[LabelledImage], extents: Sequence[Window], settings: DataSettings) -> None:
    """Where labels state another size than their image has,
    decides which of the two their boxes are in.

    Either the image was resized or the size is stale. Boxes that fit only one of them tell, for all
    such images.
    """
    differing = defaultdict(list)
    for image, extent in zip(images, extents, strict=True):
        area, frame = labelled_area(extent, image), image.objects.frame
        if frame and frame not in (FRACTIONS, (area.width, area.height)) and len(image.objects.labelled()):
            differing[frame, (area.width, area.height)].append(image)
    for (frame, size), own in differing.items():
        reach = np.nan_to_num(np.concatenate([image.objects.labelled() for image in own]))[:, 2:].max(axis=0)
        same_shape = abs(frame[0] * size[1] / (frame[1] * size[0]) - 1) <= 0.02
        fitting = [
            name for name, sides in (("stated", frame), ("image", size)) if (reach <= OVERHANG * np.array(sides)).all()
        ]
        chosen = settings.label_frame or (fitting[0] if len(fitting) == 1 and same_shape else None)
        if chosen is None:
            raise InputError(
                f"{own[0].file.uri} is {size[0]} x {size[1]} px, but its labels say that they were drawn on "
                f"{frame[0]:g} x {frame[1]:g}. If the image was resized since, pass data.label_frame=stated. "
                "If that size is wrong, pass data.label_frame=image."
            )
        for image in own:
            image.objects.frame = frame if chosen == "stated" else None


def clean_boxes(
    image: LabelledImage, area: Window, classes: Sequence[str], settings: DataSettings, dropped: Tally, notes: Tally
) -> Truth:
    """The image's labels in the scene's pixels.

    Those that cannot be learned become ignored regions.
    """
    uri, objects = image.file.uri, image.objects
    width, height = objects.frame or (area.width, area.height)
    numbers = {name: number for number, name in enumerate(classes)}
    boxes = objects.boxes * ([area.width / width, area.height / height] * 2) + area[:2] * 2
    boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)  # some were dragged from the bottom right
    labels = np.array([numbers.get(name, ANY_CLASS) for name in objects.names], np.int64)
    flat = ~box_ops.has_area(boxes)
    reach = np.maximum(box_ops.sides(boxes[flat]).max(axis=1, keepdims=True), POINT_SIDE)
    boxes[flat] = box_ops.from_centres(box_ops.centres(boxes[flat]), reach.repeat(2, axis=1))
    dropped.add("boxes with no area", uri, int((flat & ~objects.ignored).sum()))
    truth = Truth(boxes, labels).ignoring(objects.ignored | flat)
    if settings.max_side:
        large = box_ops.sides(truth.boxes).max(axis=1) > settings.max_side
        dropped.add("boxes over data.max_side", uri, int(large.sum()))
        truth = truth.ignoring(large)

    def keep(wanted: Array, reason: str) -> Truth:
        dropped.add(reason, uri, int((~wanted).sum()))
        return truth[wanted]

    truth = keep(box_ops.has_area(box_ops.clip(truth.boxes, area)), "boxes outside the image")
    overhanging = (np.abs(box_ops.clip(truth.boxes, area) - truth.boxes) > 0.5).any(axis=1)
    notes.add("boxes clipped to the image", uri, int(overhanging.sum()))
    first = np.zeros(len(truth), bool)
    first[np.unique(np.column_stack([truth.boxes, truth.labels]), axis=0, return_index=True)[1]] = True
    truth = keep(first, "repeated boxes").mapped(lambda corners: box_ops.clip(corners, area))
    return Truth(truth.boxes, truth.labels, truth.ignored[box_ops.has_area(truth.ignored[:, :4])].astype(np.float32))
