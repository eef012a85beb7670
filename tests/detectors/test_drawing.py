"""Images as the host plans them and the device draws them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_io.augment import DRAWS, Augmentation, Composer
from data_io.dataset import ChipIndex
from data_io.preprocessing import resample
from detectors import boxes as box_ops
from detectors.hardware import Hardware
from detectors.structures import Truth, Window
from tests import making
from tests.data_io.test_properties import boxes_in, seeded

PLAIN = Augmentation(
    crop="none", object_share=0, full_size_share=1, mosaic=False, zoom=(1, 1), shift=0, flips="none", brightness=0
)
AUGMENTATIONS = st.builds(
    lambda **changes: PLAIN.model_copy(update=changes),
    mosaic=st.booleans(),
    zoom=st.tuples(st.floats(0.5, 1), st.floats(1, 2)),
    shift=st.floats(0, 0.3),
    flips=st.sampled_from(["none", "horizontal", "all"]),
    brightness=st.floats(0, 0.25),
)


class Chips:
    """A source of one step, whose `count` images each show the first chip,
    or the first four as a mosaic.
    """

    threads = 0

    def __init__(self, pixels, truths, recipe, side, scale=1, seed=0, count=1, focus=-1):
        self.chip_sizes = np.array([each.shape[:0:-1] for each in pixels])
        windows, joined = np.hstack([0 * self.chip_sizes, self.chip_sizes]), Truth.join(truths)
        firsts = np.cumsum([0, *map(len, truths)])
        ignored = np.cumsum([0, *(len(truth.ignored) for truth in truths)]), joined.ignored
        index = ChipIndex(
            None, windows, np.zeros(len(pixels)), None, firsts, joined.boxes, joined.labels, *ignored, 0, 0
        )
        chips = np.tile(np.arange(4 if recipe.mosaic else 1), (count, 1))
        draws = np.random.default_rng(seed).random((count, DRAWS))
        self.samples = Composer(index, scale, recipe).compose(side, chips, np.full(count, focus), draws, count)
        self.chip, self.chips = pixels.__getitem__, lambda: enumerate(pixels)
        self.blank_pixel, self.training = lambda: 0 * pixels[0][:, 0, 0], lambda *_, **__: [self.samples]


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@seeded(300)
@given(
    AUGMENTATIONS,
    st.lists(boxes_in(120, 90, least=12), min_size=4, max_size=4),
    st.sampled_from([np.uint8, np.float16]),
    st.sampled_from([64, 128]),
    st.sampled_from([0.64, 1, 2]),
    st.integers(0, 2**32),
)
def test_boxes_follow_the_pixels_through_every_augmentation(recipe, boxes, dtype, side, scale, seed):
    """Each object is a bright rectangle in a band of its own, and each chip has another size."""
    pixels = [np.zeros((4, 90 + 7 * band, 120 + 5 * band), dtype) for band in range(4)]
    for band, box in enumerate(boxes):
        Window(*box).of(pixels[band][band])[:] = 200 if dtype == np.uint8 else 0.8
    source = Chips(pixels, [making.truth(box, labels=[n]) for n, box in enumerate(boxes)], recipe, side, scale, seed)
    [([canvas], [truth])], [([streamed], _)] = (making.drawn(source, streamed=each) for each in (False, True))
    assert np.array_equal(canvas, streamed)
    for box, band in zip(truth.boxes, truth.labels, strict=True):
        rows, columns = np.nonzero(canvas[band] > canvas[band].max() / 2)
        np.testing.assert_allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1)
    for band, box in enumerate(boxes):
        area = Window(*box).width * Window(*box).height * (scale * recipe.zoom[1]) ** 2
        assert band in truth.labels or (canvas[band] > 0.4).sum() < 0.5 * area


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("scale", [0.25, 0.625, 1, 1.5])
def test_training_scales_a_chip_as_prediction_does(scale, precision):
    """But for the rim, where training fades into the blank canvas."""
    pixels, side = noise(3, 128, 128), round(128 * scale)
    [batch] = making.drawn(Chips([pixels], [making.truth()], PLAIN, side, scale), hardware=Hardware("cpu", precision))
    errors = 255 * batch.images[0] - resample(pixels, side, side)
    assert np.abs(errors[:, 1:-1, 1:-1]).max() < 1.5


def test_all_flips_are_the_squares_eight_and_each_is_as_likely():
    pixels = noise(1, 8, 8)
    [batch] = making.drawn(Chips([pixels], [making.truth()], PLAIN.model_copy(update={"flips": "all"}), 8, count=800))
    kinds, counts = np.unique((255 * batch.images[:, 0]).round(), axis=0, return_counts=True)
    expected = [np.rot90(each, turns).tolist() for each in (pixels[0], pixels[0].T) for turns in range(4)]
    assert kinds.tolist() == sorted(expected) and counts.min() > 70


@pytest.mark.parametrize(("value", "brightest"), [(np.uint8(204), 1), (np.float16(0.8), 1.2)])
def test_gain_saturates_only_8_bit_pixels(value, brightest):
    recipe = PLAIN.model_copy(update={"brightness": 0.5})
    [batch] = making.drawn(Chips([np.full((1, 8, 8), value)], [making.truth()], recipe, 8, count=500))
    assert (batch.images.min(), batch.images.max()) == pytest.approx((0.4, brightest), abs=0.01)


def test_a_crop_of_a_crowded_chip_has_its_focus_and_every_other_object_in_view():
    truth = making.scattered(np.random.default_rng(0), 500, 400, 4, 90)
    source = Chips([noise(1, 400, 400)], [truth], PLAIN, 96, count=50, focus=7)
    [batch] = making.drawn(source)
    for shown, (left, top) in zip(batch.truths, -source.samples.views.corners[0, :, 0], strict=True):
        assert (np.abs(box_ops.centres(truth.boxes)[7] - (left + 48, top + 48)) <= 48.5).all()
        expected = box_ops.visible_in(truth, Window(left, top, left + 96, top + 96)).boxes - [left, top, left, top]
        np.testing.assert_allclose(np.sort(shown.boxes, axis=0), np.sort(expected, axis=0), atol=1e-4)


def test_slivers_and_ignored_regions_follow_the_pixels_into_each_crop():
    pixels = np.zeros((1, 200, 200), np.uint8)
    pixels[:, 20:60, 30:90] = pixels[:, 100:150, 110:160] = 255
    truth = making.truth((30, 20, 90, 60), (110, 100, 160, 150)).ignoring(np.array([True, False]))
    source = Chips([pixels], [truth], PLAIN.model_copy(update={"flips": "all"}), 64, count=200)
    [batch], regions = making.drawn(source), source.samples.truth.ignored
    for number, (image, objects) in enumerate(zip(*batch, strict=True)):
        covered = np.zeros((64, 64), bool)
        for left, top, right, bottom in np.vstack([objects.boxes, regions[regions[:, 4] == number, :4]]).astype(int):
            covered[top:bottom, left:right] = True
        assert (covered == (image[0] > 0.5)).all()
    assert len(regions) > 50 and sum(map(len, batch.truths)) > 10
