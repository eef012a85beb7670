"""COCO average precision, by hotcoco, and precision, recall and IoU at one confidence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import hotcoco
import numpy as np
from pydantic import BaseModel

from detectors.boxes import to_corner_and_size
from detectors.structures import ANY_CLASS, Array, Detections, Truth

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
ROWS_AT_ONCE = 1000


class Scores(BaseModel):
    """Fractions. `iou` is the mean, over true boxes,
    of the best IoU with a detection of the same class.
    """

    map50: float
    map75: float
    map50_95: float
    precision: float
    recall: float
    iou: float


class Metrics(Scores):
    """Means over the classes that have a true box.

    Precision, recall and IoU are at `confidence`.
    """

    confidence: float
    per_class: dict[str, Scores]


class _Outcomes(NamedTuple):
    """One class at IoU 0.5: the ascending scores of its true and of its false detections."""

    hits: Array
    false_alarms: Array
    objects: int

    def precision_and_recall(self, confidence: Array | float) -> tuple[Array, Array]:
        hits, false_alarms = (len(scores) - np.searchsorted(scores, confidence) for scores in self[:2])
        return hits / np.maximum(hits + false_alarms, 1), hits / self.objects


def compute_metrics(
    truths: Sequence[Truth],
    found: Sequence[Detections],
    classes: Sequence[str],
    confidence: float | None = None,
) -> Metrics:
    """Scores detections image by image. There must be at least one true box.

    Without `confidence`, the one with the best mean F1 is used. Ignored regions count as COCO's
    crowds do.
    """
    return score_with_curves(truths, found, classes, confidence)[0]


def score_with_curves(
    truths: Sequence[Truth],
    found: Sequence[Detections],
    classes: Sequence[str],
    confidence: float | None = None,
) -> tuple[Metrics, dict[str, Array]]:
    """The metrics, and each class's precision at IoU 0.5 for 101 recalls from 0 to 1."""
    truth, guesses = Truth.join(truths), Detections.join(found)
    truth_images = np.repeat(np.arange(len(truths)), [len(part) for part in truths])
    crowd_images, crowds = _crowds(truths, len(classes))
    guess_images = np.repeat(np.arange(len(found)), [len(part) for part in found])
    coco_truth = hotcoco.COCO.from_arrays(
        [{"id": image} for image in range(len(truths))],
        [{"id": label, "name": name} for label, name in enumerate(classes)],
        np.concatenate([truth_images, crowd_images]),
        np.concatenate([truth.labels, crowds.labels]),
        to_corner_and_size(np.concatenate([truth.boxes, crowds.boxes])),
        iscrowd=np.arange(len(truth) + len(crowds)) >= len(truth),
    )
    rows = np.column_stack([guess_images, to_corner_and_size(guesses.boxes), guesses.scores, guesses.labels])
    evaluators = (coco_truth, coco_truth.load_res(rows), max(map(len, found)))

    evaluation = _evaluate(*evaluators, IOU_THRESHOLDS)
    evaluation.accumulate()
    assert evaluation.eval is not None
    precisions = evaluation.eval["precision"][..., 0, 0]  # (thresholds, recalls, classes)
    average_precision = precisions.mean(axis=1)

    outcomes = _outcomes(_evaluate(*evaluators, [0.5]), guesses, truth.labels)
    if confidence is None:
        confidence = _best_f1_confidence(list(outcomes.values()))
    overlaps = np.concatenate([_best_overlaps(*pair, confidence) for pair in zip(truths, found, strict=True)])

    per_class = {}
    for label, outcome in outcomes.items():
        precision, recall = outcome.precision_and_recall(confidence)
        per_class[classes[label]] = Scores(
            map50=average_precision[0, label],
            map75=average_precision[5, label],
            map50_95=average_precision[:, label].mean(),
            precision=float(precision),
            recall=float(recall),
            iou=overlaps[truth.labels == label].mean(),
        )
    means = {key: np.mean([getattr(figures, key) for figures in per_class.values()]) for key in Scores.model_fields}
    curves = {classes[label]: precisions[0, :, label] for label in outcomes}
    return Metrics(**means, confidence=confidence, per_class=per_class), curves


def _crowds(truths: Sequence[Truth], classes: int) -> tuple[Array, Truth]:
    """The ignored regions and the image of each.

    One of no particular class is repeated for every class.
    """
    regions = Truth.join(truths).ignored
    images = np.repeat(np.arange(len(truths)), [len(part.ignored) for part in truths])
    rows, labels = np.nonzero((regions[:, 4:] == np.arange(classes)) | (regions[:, 4:] == ANY_CLASS))
    return images[rows], Truth(regions[rows, :4], labels)


def _evaluate(truth: hotcoco.COCO, guesses: hotcoco.COCO, most: int, thresholds: list[float]) -> hotcoco.COCOeval:
    evaluation = hotcoco.COCOeval(truth, guesses, "bbox")
    evaluation.params.iou_thrs = thresholds
    evaluation.params.max_dets = [max(most, 1)]
    evaluation.params.area_rng, evaluation.params.area_rng_lbl = [[0, float("inf")]], ["all"]
    evaluation.evaluate()
    return evaluation


def _outcomes(at_half: hotcoco.COCOeval, guesses: Detections, true_labels: Array) -> dict[int, _Outcomes]:
    matched, ignored = np.zeros((2, len(guesses)), bool)
    for cell in filter(None, at_half.eval_imgs):
        rows = np.array(cell["dtIds"], np.int64) - 1
        matched[rows], ignored[rows] = cell["dtMatched"][0], cell["dtIgnore"][0]
    scores, outcomes = guesses.scores.astype(np.float64), {}
    for label, objects in zip(*np.unique(true_labels, return_counts=True), strict=True):
        own = (guesses.labels == label) & ~ignored
        outcomes[int(label)] = _Outcomes(np.sort(scores[own & matched]), np.sort(scores[own & ~matched]), int(objects))
    return outcomes


def _best_f1_confidence(outcomes: Sequence[_Outcomes]) -> float:
    candidates = np.unique(np.concatenate([outcome.hits for outcome in outcomes]))
    if not len(candidates):
        return 0.5  # every confidence is as bad as the next
    total = np.zeros(len(candidates))
    for outcome in outcomes:
        precision, recall = outcome.precision_and_recall(candidates)
        total += precision * recall / np.maximum(precision + recall, 1e-12)
    return float(candidates[total.argmax()])


def _best_overlaps(truth: Truth, found: Detections, confidence: float) -> Array:
    found = found[found.scores >= np.float64(confidence)]
    best, wanted = np.zeros(len(truth)), to_corner_and_size(truth.boxes)
    for start in range(0, len(found) if len(truth) else 0, ROWS_AT_ONCE):
        part = found[start : start + ROWS_AT_ONCE]
        overlaps = hotcoco.primitives.bbox_iou(to_corner_and_size(part.boxes), wanted, np.zeros(len(truth), bool))
        best = np.maximum(best, (overlaps * (part.labels[:, None] == truth.labels)).max(axis=0))
    return best
