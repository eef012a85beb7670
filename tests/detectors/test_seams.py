import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_io.tiling import tiles
from detectors import boxes as box_ops
from detectors.evaluation import matching
from detectors.inference.seams import merge_tiles
from detectors.structures import Detections, Truth, Window
from tests import making


def merged(truth, scene, side, overlap, least_visible=None, jitter=0):
    """What a perfect detector's tiles come to.

    It reports every piece, or those that training would keep.
    """
    found, random = {}, np.random.default_rng(0)
    for tile in tiles(scene, side, overlap):
        pieces = Truth(box_ops.clip(truth.boxes, tile), truth.labels)
        pieces = box_ops.visible_in(truth, tile) if least_visible else pieces[box_ops.has_area(pieces.boxes)]
        boxes = box_ops.clip(pieces.boxes + random.uniform(-jitter, jitter, pieces.boxes.shape), tile) - tile[:2] * 2
        found[tile] = Detections(boxes.astype(np.float32), random.random(len(boxes), np.float32), pieces.labels)
    return merge_tiles(found, overlap)


def assert_same_objects(found, truth, pixels=0.01):
    assert len(found) == len(truth)
    distances = np.abs(found.boxes[:, None] - truth.boxes).max(axis=2) + 1e6 * (found.labels[:, None] != truth.labels)
    assert distances.min(axis=0).max() <= pixels and distances.min(axis=1).max() <= pixels


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.integers(300, 900), st.integers(300, 900), st.integers(96, 320), st.integers(20, 48))
def test_merging_neither_loses_nor_doubles_a_box(seed, width, height, side, overlap):
    random, scene = np.random.default_rng(seed), Window(0, 0, width, height)
    cars = making.scattered(random, 150, min(width, height), 3, 40, classes=2)
    # Large objects overlap everything but their own class, where two could not be told apart inside
    # a tile.
    waves = making.scattered(random, 4, min(width, height), 50, 290)
    truth = Truth.join([cars, Truth(waves.boxes, 2 + np.arange(4))])
    assert_same_objects(merged(truth, scene, side, overlap), truth)


@pytest.mark.parametrize("shift", range(0, 180, 7))
@pytest.mark.parametrize("least_visible", [None, box_ops.MIN_VISIBLE])
def test_cars_on_seams_and_corners_touching_cars_and_a_wide_wave_are_one_box_each(shift, least_visible):
    cars = [(100, 20, 112, 32), (100, 100, 112, 112), (20, 100, 32, 112), (32, 100, 44, 112), (112, 100, 124, 112)]
    truth = making.truth(*(np.array(cars) + shift), (60 + shift, 330, 150 + shift, 365))
    found = merged(truth, Window(0, 0, 400, 400), 128, 30, least_visible, jitter=0.7)
    if least_visible:  # the wave's last sliver is then seen by no tile
        assert len(found) == len(truth)
        found, truth = found[box_ops.sides(found.boxes)[:, 0] < 20], truth[:-1]
    assert_same_objects(found, truth, pixels=0.71)


def test_two_waves_of_one_class_side_by_side_stay_two():
    truth = making.truth((10, 10, 590, 290), (10, 300, 590, 590))
    assert_same_objects(merged(truth, Window(0, 0, 600, 600), 128, 30), truth)


def test_true_false_and_missed_boxes_and_their_confusion():
    truth = making.truth((0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10), labels=[0, 0, 1])
    guesses = making.truth((0, 0, 10, 10), (1, 0, 11, 10), (0, 0, 10, 11), (20, 0, 30, 10), labels=[1, 0, 0, 1])
    found = making.found(guesses, [0.9, 0.8, 0.7, 0.6])
    assert matching.outcomes(truth, found).labels.tolist() == [1, 0, 1, 1, 2, 2]
    assert matching.confusion(truth, found, 2).tolist() == [[1, 1, 0], [0, 0, 1], [1, 1, 0]]
    assert matching.confusion(making.truth(), found, 2)[2].tolist() == [2, 2, 0]


@pytest.mark.parametrize("jitter", [0, 2])
def test_two_overlapping_waves_that_both_cover_a_seam_are_two_boxes(jitter):
    truth = making.truth((100, 100, 900, 400), (500, 100 + jitter, 1400, 400 + jitter))
    assert len(merged(truth, Window(0, 0, 1500, 800), 800, 100, jitter=jitter)) == 2
