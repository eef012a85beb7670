"""Which detection answers for which true box, for pictures and the confusion matrix."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree

from detectors import boxes as box_ops
from detectors.structures import ANY_CLASS, Array, Detections, Truth

MIN_IOU = 0.5


def match(truth: Truth, found: Detections) -> Array:
    """Returns the number of each detection's true box, or -1.

    As in COCO, the best scores choose first, within their class. Those left over may then take a
    box of another.
    """
    partners, taken = np.full(len(found), -1), np.zeros(len(truth), bool)
    if not len(truth) or not len(found):
        return partners
    # Boxes that overlap by half have centres less than a side apart.
    reach = box_ops.sides(found.boxes).max(axis=1)
    nearby = KDTree(box_ops.centres(truth.boxes)).query_ball_point(box_ops.centres(found.boxes), reach, p=np.inf)
    guess, true = np.repeat(np.arange(len(found)), [len(own) for own in nearby]), np.concatenate(nearby).astype(int)
    overlaps = box_ops.paired_iou(found.boxes[guess], truth.boxes[true])
    order = np.lexsort((-overlaps, guess, -found.scores[guess], found.labels[guess] != truth.labels[true]))
    for pair in order[overlaps[order] >= MIN_IOU]:
        if partners[guess[pair]] < 0 and not taken[true[pair]]:
            partners[guess[pair]], taken[true[pair]] = true[pair], True
    return partners


def scored(truth: Truth, found: Detections) -> Detections:
    """Leaves out the detections that match no object and lie
    in an ignored region of their class.
    """
    counted = np.append(truth.labels, -1)[match(truth, found)] == found.labels
    excused = np.zeros(len(found), bool)
    for *box, label in truth.ignored:
        inside = box_ops.shares_inside(found.boxes, np.array([box]))[:, 0] >= MIN_IOU
        excused |= inside & ((found.labels == label) | (label == ANY_CLASS))
    return found[counted | ~excused]


def outcomes(truth: Truth, found: Detections) -> Truth:
    """The boxes to draw, labelled 0 for a true detection,
    1 for a false one and 2 for a missed object.
    """
    partners = match(truth, found)
    right = np.append(truth.labels, -1)[partners] == found.labels
    missed = np.delete(truth.boxes, partners[right], axis=0)
    return Truth.join([Truth(found.boxes, np.where(right, 0, 1)), Truth(missed, np.full(len(missed), 2))])


def confusion(truth: Truth, found: Detections, classes: int) -> Array:
    """Counts by (true class, detected class). The last row and column are the background."""
    partners, counts = match(truth, found), np.zeros((classes + 1, classes + 1), np.int64)
    np.add.at(counts, (np.append(truth.labels, classes)[partners], found.labels), 1)
    np.add.at(counts[:, classes], np.delete(truth.labels, partners[partners >= 0]), 1)
    return counts
