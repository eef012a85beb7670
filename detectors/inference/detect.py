"""Runs a network on a batch, then non-maximum suppression, with no limit on detections."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import nms

from detectors.hardware import Hardware, upload
from detectors.model import Detector
from detectors.structures import Array, Detections, Window

SCORING_CONFIDENCE = 0.001
"""Detections down to this score count towards average precision."""
BOXES_A_CALL = {"cpu": 128, "cuda": 8192}
"""Small groups of boxes are suppressed together up to about this many.

A call's work grows with their square.
"""


class Proposals(NamedTuple):
    """Every anchor's box (images, n, 4),
    and the score and the number of its likeliest class (images, n).
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor


def detect(
    model: Detector, hardware: Hardware, images: Array, extents: Sequence[Window], confidence: float, nms_iou: float
) -> list[Detections]:
    """Each image's detections, best first, clipped to its extent.

    A box has one class, its likeliest.
    """
    return select(propose(model, hardware, hardware.network_input(images, model.device)), extents, confidence, nms_iou)


@torch.inference_mode()
def propose(model: Detector, hardware: Hardware, pixels: Tensor) -> Proposals:
    with hardware.autocast():
        raw = model(pixels)
    boxes, class_scores = model.head.decode(raw)
    return Proposals(boxes, *class_scores.max(2))


def select(guesses: Proposals, extents: Sequence[Window], confidence: float, nms_iou: float) -> list[Detections]:
    """Greedy non-maximum suppression within each image and class.

    Only the boxes that it keeps reach the host.
    """
    image, anchor = (guesses.scores >= confidence).nonzero(as_tuple=True)
    boxes, scores, labels = (column[image, anchor] for column in guesses)
    frames = upload(np.array(extents, np.float32), boxes.device)[image]
    boxes = boxes.clamp(frames[:, :2].repeat(1, 2), frames[:, 2:].repeat(1, 2))
    [rows] = (boxes[:, 2:] > boxes[:, :2]).all(1).nonzero(as_tuple=True)
    spacing = 2 * int(np.max(extents))
    kept = rows[_survivors(boxes[rows], scores[rows], (labels * len(extents) + image)[rows], spacing, nms_iou)]
    owners, *columns = (column[kept].cpu().numpy() for column in (image, boxes, scores, labels))
    found = Detections(*columns)
    found = found[np.lexsort((-found.scores, owners))]
    ends = np.bincount(owners, minlength=len(extents)).cumsum().tolist()
    return [found[start:end] for start, end in pairwise([0, *ends])]


def _survivors(boxes: Tensor, scores: Tensor, groups: Tensor, spacing: int, iou: float) -> Tensor:
    """Marks the boxes that no better box of their group suppresses.

    No coordinate reaches `spacing`.
    """
    groups, order = groups.sort(stable=True)
    _, numbers, counts = groups.unique_consecutive(return_inverse=True, return_counts=True)
    # Each group moves to a place of its own. In float32 that would round the boxes.
    boxes, scores = boxes[order].double() + (numbers * spacing)[:, None], scores[order].double()
    starts = (counts.cumsum(0) - counts).cpu().numpy()
    _, firsts = np.unique(starts // BOXES_A_CALL[boxes.device.type], return_index=True)
    kept = torch.zeros_like(order, dtype=torch.bool)
    for start, end in pairwise([*starts[firsts].tolist(), len(order)]):
        kept[order[start:end][nms(boxes[start:end], scores[start:end], iou)]] = True
    return kept
