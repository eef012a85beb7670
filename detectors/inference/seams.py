"""Joins the detections of overlapping tiles."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from detectors import boxes as box_ops
from detectors.inference.detect import suppress
from detectors.structures import Detections, Window

EDGE_PIXELS = 4


def merge_tiles(found: Mapping[Window, Detections], scene: Window, overlap: int, nms_iou: float) -> Detections:
    """`found` holds each tile's boxes in its own pixels. The result is in the scene's.

    A box that a seam cuts is dropped if the next tile sees all of that part. Whole copies are then suppressed.
    """
    parts = []
    for tile, own in found.items():
        boxes = own.boxes + np.array(tile[:2] * 2, np.float32)
        at_seam = (np.abs(boxes - tile) <= EDGE_PIXELS) & (np.array(tile) != scene)
        seen_next_door = np.tile(box_ops.sides(boxes), 2) < overlap - 2 * EDGE_PIXELS
        parts.append(Detections(boxes, own.scores, own.labels)[~(at_seam & seen_next_door).any(axis=1)])
    return parts[0] if len(parts) == 1 else suppress(Detections.join(parts), nms_iou)
