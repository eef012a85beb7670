"""`predict` on imagery that differs from the training's, and on rasters that overlap."""

import numpy as np
import pytest
from PIL import Image

from data_io.preparation.prepare import prepare
from data_io.scenes.opening import open_scene
from data_io.synthetic.ground import CLASSES, ground_scene
from detectors.build import build_model
from detectors.errors import InputError
from detectors.evaluation.metrics import compute_metrics
from detectors.weights import Weights, WeightsHeader
from ray_jobs.experiment import load_experiment
from ray_jobs.prediction.archive import predict_files
from ray_jobs.prediction.predictor import Predictor, load_weights
from tests import making
from tests.data_io.test_values import ground, labelled
from tests.ray_jobs.prediction.test_prediction import detections, read_csv

NAMES = {"descriptions": ("red", "green", "blue")}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Untrained weights for named 16-bit bands of 10 m."""
    folder = tmp_path_factory.mktemp("deep")
    labelled(folder / "source/a.tif", ground(0), NAMES, **making.utm(metres=10))
    spec, preprocessing = (
        load_experiment("yolov8s", ["model.scale=n"]).model,
        prepare(folder / "source", folder / "out").preprocessing(),
    )
    header = WeightsHeader(
        spec=spec,
        bands=3,
        classes=["a"],
        preprocessing=preprocessing.model_dump(),
        largest_object=9,
        confidence=0.5,
        nms_iou=0.5,
    )
    return Weights(build_model(spec, 3, 1), header)


def seen(weights, path, pixels, properties=(), pixel_size=None, **options):
    """What the network would be shown."""
    with open_scene(making.raster(path, pixels, properties, **options)) as scene:
        return [tile.pixels for tile in Predictor(weights).at_pixel_size(pixel_size).tiles(scene)]


@pytest.mark.parametrize(
    ("pixels", "properties", "options"),
    [
        (ground(0)[::-1], {"descriptions": ("Blue", "Green", "Red")}, {}),
        (ground(0, 4)[[3, 2, 1, 0]], {"descriptions": ("nir", "blue", "green", "red")}, {}),
        (ground(0) + 1000, {"offsets": [-1000] * 3}, {}),
        (ground(0).astype("f4") / 1e4, {"scales": [1e4] * 3}, {}),
        (ground(0).repeat(2, 1).repeat(2, 2), {}, making.utm(metres=5)),
        (
            ground(0).repeat(2, 1).repeat(3, 2),
            {},
            making.utm(metres=5)
            | {"transform": making.utm(metres=5)["transform"] @ making.utm()["transform"].scale(2 / 3, 1)},
        ),
        (ground(0).repeat(2, 1).repeat(2, 2), {}, {"pixel_size": 5}),
    ],
    ids=["reversed", "one more band", "offset", "scale", "finer", "oblong pixels", "a stated size"],
)
def test_the_network_sees_the_same_ground_the_same(deep, tmp_path, pixels, properties, options):
    [plain], [other] = (
        seen(deep, tmp_path / "a.tif", ground(0)),
        seen(deep, tmp_path / "b.tif", pixels, properties, **options),
    )
    assert np.abs(other - plain).max() < (0.15 if options else 0.01)


@pytest.mark.parametrize(
    ("pixels", "properties", "options", "message"),
    [
        (ground(0).astype("f4") / 1e4, {}, {}, r"values from 0\.\d+ to 0\.\d+, but the model learned"),
        (ground(0) * np.float32(100), {}, {}, "would see nothing"),
        (ground(0), {"descriptions": ("nir", "red", "green")}, {}, "has the bands nir, red, green"),
        (ground(0), {}, making.utm(metres=100), "has pixels of 100 m, but the model has 10 m"),
    ],
)
def test_what_cannot_be_made_comparable_is_refused(deep, tmp_path, pixels, properties, options, message):
    with pytest.raises(InputError, match=message):
        seen(deep, tmp_path / "a.tif", pixels, properties, **options)


def test_a_scene_that_starts_with_cloud_is_searched_whole(deep, tmp_path):
    assert len(seen(deep, tmp_path / "a.tif", np.concatenate([ground(1) + 9000, ground(0)], axis=2))) == 3


def test_weights_that_know_nothing_of_their_imagery_see_the_stored_numbers(deep, tmp_path):
    preprocessing = {key: value for key, value in deep.header.preprocessing.items() if key != "imagery"}
    old = Weights(deep.model, deep.header.model_copy(update={"preprocessing": preprocessing}))
    tags = {"scales": [1e-4] * 3, "descriptions": ("blue", "green", "red")}
    [plain], [tagged] = (
        seen(deep, tmp_path / "a.tif", ground(0)),
        seen(old, tmp_path / "b.tif", ground(0), tags, **making.utm()),
    )
    assert (tagged == plain).all()


@pytest.fixture
def mapped(demo, tmp_path):
    """The demo's weights as if their scenes had pixels of 1 m,
    and a larger scene with its objects.
    """
    weights = load_weights(demo.weights)
    weights.header.preprocessing["imagery"] |= {"finest": (1, 1), "coarsest": (1, 1)}
    image, truth = ground_scene(np.random.default_rng(5), 500)
    return making.write(tmp_path / "weights.safetensors", weights.to_bytes()), image, truth


def bands_first(image):
    return np.asarray(image).transpose(2, 0, 1)


def test_boxes_in_a_resampled_scene_are_in_its_own_pixels(mapped, tmp_path, capsys):
    weights, image, truth = mapped
    scores = []
    for zoom in (1, 2):
        pixels = bands_first(image.resize((500 * zoom,) * 2, Image.Resampling.BICUBIC))
        scene = making.raster(tmp_path / "a.tif", pixels, **making.utm(metres=1 / zoom))
        predict_files(weights, [scene], tmp_path / "found.csv", confidence=0.01)
        found = detections(read_csv(tmp_path / "found.csv"))
        scores.append(compute_metrics([truth.mapped(lambda boxes, zoom=zoom: boxes * zoom)], [found], CLASSES).map50)
    assert scores[0] > 0.5 and scores[1] == pytest.approx(scores[0], abs=0.05)
    assert "1 scene(s) had their pixels resampled" in capsys.readouterr().err


@pytest.mark.parametrize("second", ["part", "finer part", "another day", "other pixels"])
def test_overlapping_rasters_give_each_object_once_unless_they_are_of_different_times(mapped, tmp_path, second):
    weights, image, _ = mapped
    pixels, zoom = bands_first(image), 2 if second == "finer part" else 1
    whole = predict_files(weights, [making.raster(tmp_path / "whole.tif", pixels, **making.utm())], tmp_path / "a.csv")
    east = pixels[:, :, 150:].repeat(zoom, 1).repeat(zoom, 2)
    if second == "other pixels":
        east = (
            (east + np.random.default_rng(0).normal(0, 4, (1, 250, 175)).repeat(2, 1).repeat(2, 2) * 3)
            .clip(0, 255)
            .astype("u1")
        )
    making.raster(tmp_path / "two/west_20240101.tif", pixels[:, :, :350], **making.utm())
    name = "east_20240202" if second == "another day" else "east"
    making.raster(tmp_path / f"two/{name}.tif", east, **making.utm(150, metres=1 / zoom))
    parts = predict_files(weights, [tmp_path / "two"], tmp_path / "b.csv")
    assert parts.detections == len(read_csv(tmp_path / "b.csv"))
    if "part" in second:
        assert parts.repeated > 5 and parts.detections == pytest.approx(whole.detections, rel=0.1)
    else:
        assert parts.repeated == 0
