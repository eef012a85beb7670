import itertools
import time

import numpy as np
import pytest
import torch
from torchvision.ops import box_area, clip_boxes_to_image, nms

from benchmarks.referee import coco_files, pycocotools_figures
from detectors.evaluation import matching
from detectors.evaluation.metrics import compute_metrics
from detectors.inference.detect import BOXES_A_CALL, Proposals, detect, select
from detectors.structures import ANY_CLASS, Detections, Truth, Window
from tests import making


def lattice(count, pitch=16):
    places = itertools.islice(itertools.product(range(2, 640, pitch), repeat=2), count)
    return making.truth(*((x, y, x + 10, y + 10) for x, y in places))


@pytest.mark.parametrize("count", [150, 400, 1500])
def test_perfect_detections_score_one_however_many(count):
    truth = lattice(count)
    metrics = compute_metrics([truth], [making.found(truth)], ["car"])
    assert (metrics.map50, metrics.map50_95, metrics.precision, metrics.recall, metrics.iou) == pytest.approx((1,) * 5)


@pytest.mark.parametrize("seed", range(5))
def test_average_precision_equals_pycocotools(seed):
    truths, found, crowds = noisy_results(seed)
    flags = np.split(crowds, np.cumsum([len(truth) for truth in truths])[:-1])
    metrics = compute_metrics(list(map(Truth.ignoring, truths, flags)), found, "abc")
    expected = pycocotools_figures(*coco_files(truths, found, "abc", crowds))
    assert (metrics.map50, metrics.map75, metrics.map50_95) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("label", "precision"), [(0, 1), (ANY_CLASS, 1), (1, 0.5)])
def test_a_detection_in_an_ignored_region_of_its_class_counts_in_no_metric_or_picture(label, precision):
    truth = making.truth((0, 0, 10, 10), (50, 50, 100, 100), labels=[0, label]).ignoring(np.array([False, True]))
    found = making.found(making.truth((0, 0, 10, 10), (60, 60, 70, 70)), [0.8, 0.9])
    metrics = compute_metrics([truth], [found], "ab", confidence=0.5)
    assert (metrics.map50, metrics.precision, metrics.recall) == pytest.approx((precision, precision, 1))
    assert len(matching.scored(truth, found)) == 1 / precision


def noisy_results(seed):
    """With ties, empty images, more than 100 boxes in an image, and crowd regions."""
    random = np.random.default_rng(seed)
    truths = [making.scattered(random, count, 300, 8, 40, 3) for count in (0, 400, 30, 5, 12)]
    found = []
    for truth in truths[:-1]:
        near = Truth(truth.boxes + random.normal(0, 1, truth.boxes.shape).astype(np.float32), truth.labels)
        guesses = Truth.join([near[random.random(len(near)) < 0.8], making.scattered(random, 40, 300, 8, 40, 3)])
        found.append(making.found(guesses, random.random(len(guesses)).round(2)))
    return truths, [*found, Detections.join([])], random.random(sum(map(len, truths))) < 0.05


def test_precision_recall_and_iou_are_at_the_best_f1():
    truth = making.truth((0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10), (60, 0, 70, 10))
    guesses = making.truth((0, 0, 10, 10), (90, 0, 99, 9), (20, 0, 30, 8), *[(0, 50, 9, 60)] * 4, (40, 0, 50, 10))
    found = making.found(guesses, [0.9, 0.8, 0.75, 0.4, 0.4, 0.4, 0.4, 0.25])
    metrics = compute_metrics([truth], [found], ["car", "absent"])
    assert (metrics.confidence, metrics.precision, metrics.recall) == pytest.approx((0.75, 2 / 3, 1 / 2))
    assert metrics.iou == pytest.approx((1 + 0.8 + 0 + 0) / 4)
    assert list(metrics.per_class) == ["car"]
    fixed = compute_metrics([truth], [found], ["car"], confidence=0.2)
    assert (fixed.precision, fixed.recall, fixed.iou) == pytest.approx((3 / 8, 3 / 4, 2.8 / 4))


@pytest.mark.parametrize("guesses", [making.truth(), making.truth((0, 0, 9, 9), labels=[1])])
def test_no_detection_of_the_right_class_scores_zero(guesses):
    metrics = compute_metrics([making.truth((0, 0, 9, 9))], [making.found(guesses)], "ab")
    assert (metrics.map50, metrics.precision, metrics.recall, metrics.iou) == (0, 0, 0, 0)


def test_suppression_stays_within_a_class():
    boxes = making.truth((0, 0, 10, 10), (1, 0, 11, 10), (1, 0, 11, 10), labels=[0, 0, 1])
    guesses = Proposals(*(torch.tensor(column)[None] for column in (boxes.boxes, [0.5, 0.9, 0.25], boxes.labels)))
    [kept] = select(guesses, [Window(0, 0, 64, 64)], 0, 0.5)
    assert (kept.labels.tolist(), kept.scores.tolist()) == ([0, 1], pytest.approx([0.9, 0.25]))


@pytest.mark.parametrize("boxes_a_call", [1, 128, 8192])
@pytest.mark.parametrize("confidence", [0.25, 2])
def test_a_batch_is_selected_as_each_image_and_class_would_be_alone(boxes_a_call, confidence, monkeypatch):
    monkeypatch.setitem(BOXES_A_CALL, "cpu", boxes_a_call)
    guesses, extents = making.crowded_guesses()
    results = select(guesses, extents, confidence, 0.5)
    assert len(results) == len(extents)
    for found, boxes, scores, labels, extent in zip(results, *guesses, extents, strict=True):
        boxes, kept = clip_boxes_to_image(boxes, (extent.height, extent.width)), []
        for label in labels.unique():
            [own] = torch.where((labels == label) & (scores >= confidence) & (box_area(boxes) > 0))
            kept += own[nms(boxes[own], scores[own], 0.5)].tolist()
        kept.sort(key=lambda number: (-scores[number], number))
        assert confidence > 1 or not scores.any() or 100 < len(kept) < 600
        for actual, column in zip((found.boxes, found.scores, found.labels), (boxes, scores, labels), strict=True):
            np.testing.assert_array_equal(actual, column[kept].numpy(), strict=True)


def test_no_cap_and_no_clock_changes_the_detections(monkeypatch):
    model = making.learner(classes=1).ema
    for branch in model.head.box_branches:  # every cell answers with a box of its own size
        branch[-1].weight.zero_()
        branch[-1].bias.copy_(torch.tensor([9.0, 9.0] + [-9.0] * 14).repeat(4))
    hours = itertools.count(step=3600)
    for clock in ("time", "monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: next(hours))
    results = detect(model, making.EXACT, making.batch([0] * 3, 160).images, [Window(0, 0, 160, 160)] * 3, 0, 0.5)
    assert [len(found) for found in results] == [400 + 100 + 25] * 3
