"""What the demo's weights do with whole scenes."""

import csv
import dataclasses
import io
import json
import os
import shutil
from datetime import datetime

import numpy as np
import pytest
import rasterio
import rasterio.warp
from PIL import Image

from benchmarks.referee import coco_files, pycocotools_figures
from data_io import storage
from data_io.coco_results import read_ids
from data_io.dataset import Dataset
from data_io.scenes.opening import open_scene
from data_io.stretch import Stretch
from data_io.synthetic.granules import generate_granule, write_granule
from data_io.synthetic.ground import CLASSES, ground_scene
from detectors.build import build_model
from detectors.errors import InputError
from detectors.evaluation.metrics import compute_metrics
from detectors.inference.onnx import onnxruntime
from detectors.structures import Detections, Truth, Window
from detectors.weights import Weights
from ray_jobs.experiment import load_experiment
from ray_jobs.prediction.archive import predict_files
from ray_jobs.prediction.evaluation import evaluate
from ray_jobs.prediction.heatmap import _response
from ray_jobs.prediction.predictor import Predictor, load_weights
from ray_jobs.store.home import Home
from ray_jobs.tracking import Tracker
from tests import making
from tests.making import satdet, satdet_json


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def detections(rows):
    boxes = [[row[key] for key in ("x_min", "y_min", "x_max", "y_max")] for row in rows]
    objects = making.truth(*boxes, labels=[CLASSES.index(row["class"]) for row in rows])
    return Detections(objects.boxes, np.array([row["score"] for row in rows], float), objects.labels)


def test_pycocotools_gives_the_predictions_the_metrics_that_training_reported(demo, tmp_path):
    folder = demo.home / "demo-scenes/images/val"
    summary = satdet_json("predict", demo.weights, folder, "--out", tmp_path / "found.csv", "--confidence", 0.001)
    rows = read_csv(tmp_path / "found.csv")
    assert (summary["scenes"], summary["detections"]) == (16, len(rows)) and Image.open(summary["picture"]).width > 1000
    assert list(rows[0]) == ["scene", "class", "score", "x_min", "y_min", "x_max", "y_max"]
    index = Dataset.find(str(next((demo.home / "datasets").iterdir()))).index("val")
    found = [detections([row for row in rows if row["scene"].endswith(name.decode())]) for name in index.scene]
    ap50, _, ap = pycocotools_figures(*coco_files([index.truth(chip) for chip in range(16)], found, CLASSES))
    assert (ap50, ap) == pytest.approx((demo.metrics["map50"], demo.metrics["map50_95"]), abs=0.005)


def test_a_scene_larger_than_the_window_gives_boxes_in_its_own_pixels_and_on_the_map(demo, tmp_path):
    image, truth = ground_scene(np.random.default_rng(5), 900)
    place = {"crs": "EPSG:4326", "transform": rasterio.Affine(1e-4, 0, 20, 0, -1e-4, 50)}
    scene = making.raster(tmp_path / "large.tif", np.asarray(image).transpose(2, 0, 1), **place)
    satdet("predict", demo.run, scene, "--out", tmp_path / "found.csv", "--confidence", 0.01)
    rows = read_csv(tmp_path / "found.csv")
    assert compute_metrics([truth], [detections(rows)], CLASSES).map50 > demo.metrics["map50"] - 0.1
    x, y = detections(rows).boxes[0].reshape(2, 2).mean(axis=0)
    assert (float(rows[0]["lon"]), float(rows[0]["lat"])) == pytest.approx((20 + x / 1e4, 50 - y / 1e4), abs=1e-5)


def test_empty_terrain_gives_no_flood_of_boxes(demo, tmp_path):
    terrain = np.random.default_rng(0).normal((105, 110, 75), 4, (700, 700, 3)).astype(np.uint8)
    Image.fromarray(terrain).save(tmp_path / "empty.png")
    with open_scene(tmp_path / "empty.png") as scene:
        assert len(Predictor.load(demo.weights).predict(scene)) <= 2


def test_geojson_corners_are_within_half_a_pixel_of_a_rotated_utm_transform(demo, inbox, tmp_path, capsys):
    transform = (
        rasterio.Affine.translation(500_000, 4_000_000)
        @ rasterio.Affine.rotation(30)
        @ rasterio.Affine.scale(0.3, -0.3)
    )
    pixels = np.asarray(Image.open(next(inbox.iterdir()))).transpose(2, 0, 1)
    making.raster(inbox / "utm.tif", pixels, crs="EPSG:32633", transform=transform)
    predict_files(demo.run, [inbox], tmp_path / "found.geojson")
    features = json.loads((tmp_path / "found.geojson").read_text())["features"]
    mapped = [feature for feature in features if feature["properties"]["scene"].endswith("utm.tif")]
    assert mapped and all(feature["geometry"] is None for feature in features if feature not in mapped)
    assert "3 scene(s) have no CRS" in capsys.readouterr().err
    for feature in mapped:
        [ring], box = feature["geometry"]["coordinates"], feature["properties"]
        back = [
            ~transform @ place
            for place in zip(
                *rasterio.warp.transform("EPSG:4326", "EPSG:32633", *zip(*ring[:4], strict=True)), strict=True
            )
        ]
        corners = [(box[x], box[y]) for x in ("x_min", "x_max") for y in ("y_min", "y_max")]
        assert np.abs(np.array(back)[:, None] - corners).max(axis=2).min(axis=0).max() < 0.05


def test_a_bad_file_is_listed_and_the_next_attempt_does_only_what_is_missing(demo, inbox, tmp_path, monkeypatch):
    whole = next(inbox.iterdir()).read_bytes()
    making.write(inbox / "cut.png", whole[: len(whole) // 2])
    making.raster(inbox / "empty.tif", np.zeros((3, 64, 64), np.uint8), nodata=0)
    first = predict_files(demo.run, [inbox], tmp_path / "found.csv")
    assert (first.scenes, list(first.failed), list(first.skipped.values())) == (
        3,
        [str(inbox / "cut.png")],
        ["no valid pixel"],
    )
    making.write(inbox / "cut.png", whole)
    seen, tiles = [], Predictor.tiles
    monkeypatch.setattr(Predictor, "tiles", lambda self, scene: seen.append(scene.uri) or tiles(self, scene))
    second = predict_files(demo.run, [inbox], tmp_path / "found.csv")
    assert seen == [str(inbox / "cut.png")] and (second.scenes, second.failed) == (4, {})
    assert second.detections == len(read_csv(tmp_path / "found.csv")) > first.detections
    assert sorted(path.name for path in tmp_path.iterdir()) == ["found.csv", "found.detections.png", "inbox"]


def test_other_settings_never_reuse_saved_findings_and_a_total_failure_keeps_the_old_output(demo, inbox, tmp_path):
    making.write(inbox / "cut.png", b"")
    shutil.copy(next(inbox.glob("syn*")), inbox / os.fsdecode(b"caf\xe9.png"))  # a name that is not UTF-8
    counts = [
        predict_files(demo.run, [inbox], tmp_path / "found.csv", confidence=each).detections for each in (0.5, 0.001)
    ]
    assert counts[0] < counts[1]
    with pytest.raises(InputError, match=r"Cannot read .*cut\.png"):
        predict_files(demo.run, [inbox / "cu*.png"], tmp_path / "found.csv")
    assert len(read_csv(tmp_path / "found.csv")) == counts[1]


def test_a_truth_files_names_match_whatever_their_accents_form_and_padding(tmp_path):
    images, categories = [{"id": 7, "file_name": "cafe\u0301.png"}], [{"id": 3, "name": " v\u00e9lo "}]
    truth = json.dumps({"images": images, "categories": categories, "annotations": []})
    ids = read_ids(str(making.write(tmp_path / "truth.json", truth)), ["/in/caf\u00e9.png"], ["ve\u0301lo"])
    assert ids == ({"/in/caf\u00e9.png": 7}, {"ve\u0301lo": 3})


def test_coco_results_take_a_truth_files_ids(demo, inbox, tmp_path):
    images = [{"id": 10 + number, "file_name": f"val\\{path.name}"} for number, path in enumerate(inbox.iterdir())]
    truth = {
        "images": images,
        "categories": [{"id": 7, "name": "ship"}, {"id": 3, "name": "vehicle"}],
        "annotations": [],
    }
    ids = str(making.write(tmp_path / "truth.json", json.dumps(truth)))
    predict_files(demo.run, [inbox], tmp_path / "found.json", ids=ids, confidence=0.01)
    results = json.loads((tmp_path / "found.json").read_text())
    assert {each["image_id"] for each in results} == {10, 11, 12} and {each["category_id"] for each in results} == {
        3,
        7,
    }
    with pytest.raises(InputError, match=r"another \.json"):
        predict_files(demo.run, [inbox], ids, ids=ids)


def test_shifting_the_tile_grid_changes_ap50_by_under_a_hundredth(demo, tmp_path):
    image, truth = ground_scene(np.random.default_rng(7), 1100)
    image.save(tmp_path / "scene.png")
    predictor, figures = Predictor.load(demo.run), []
    with open_scene(tmp_path / "scene.png") as scene:
        for predictor.overlap in (50, 83, 100):  # each moves every inner seam
            figures.append(compute_metrics([truth], [predictor.predict(scene, 0.001)], CLASSES).map50)
    assert min(figures) > 0.5 and np.ptp(figures) < 0.01, figures


@pytest.mark.parametrize(
    ("model", "scale", "windows", "sides"),
    [("dcff", 1, {800}, {800}), ("yolov8s", 1, {672}, {672}), ("yolov8s", 0.5, {704}, {352})],
)
def test_windows_shrink_to_fit_a_scene_only_for_a_model_that_pools_over_none(demo, model, scale, windows, sides):
    header, model_spec = load_weights(demo.weights).header, load_experiment(model, ["model.scale=n"]).model
    preprocessing = header.preprocessing | {"window": 800, "scale": scale}
    header = header.model_copy(update={"spec": model_spec, "preprocessing": preprocessing, "largest_object": 70})
    predictor = Predictor(Weights(build_model(model_spec, 3, 3), header))
    picture = io.BytesIO()
    Image.new("RGB", (3000, 3000), "grey").save(picture, "TIFF")
    storage.write_bytes("memory://scene.tif", picture.getvalue())
    with open_scene("memory://scene.tif") as scene:
        tiles = list(predictor.tiles(scene))
        [small] = predictor.tiles(scene, Window(0, 0, 300, 300))
        areas = Window(0, 0, 900, 900), Window(0, 0, 300, 300)
        mixed = list(predictor.stream([predictor.tiles(scene, areas[0]), [], predictor.tiles(scene, areas[1])], 1))
    assert (len(tiles), {tile.window.width for tile in tiles}, {tile.side for tile in tiles}) == (25, windows, sides)
    assert small.side == predictor.preprocessing.side and list(map(len, mixed)) == [0, 0, 0]


def test_granules_are_filtered_to_dark_nights_and_their_waves_measured_at_the_airglows_height(demo, tmp_path):
    weights = load_weights(demo.weights)
    preprocessing = weights.header.preprocessing | {
        "bands": 1,
        "stretch": Stretch(kind="viirs").model_dump(),
        "eight_bit": False,
        "imagery": {"names": [None], "units": [None]},
    }
    header = weights.header.model_copy(update={"bands": 1, "classes": ["gw"], "preprocessing": preprocessing})
    path = making.write(tmp_path / "w.safetensors", Weights(build_model(header.spec, 1, 1), header).to_bytes())
    granule = generate_granule(np.random.default_rng(0), 64, 96)
    for hour, lunar_zenith in ((1, 130), (2, 40)):
        lit = dataclasses.replace(granule, lunar_zenith=lunar_zenith)
        write_granule(lit, str(tmp_path / "night"), "l1b", datetime(2020, 1, 1, hour))
    summary = predict_files(path, [tmp_path / "night"], tmp_path / "found.csv", confidence=0.004, dark=True)
    assert (summary.scenes, list(summary.skipped.values())) == (1, ["not dark and moonless"])
    rows = read_csv(tmp_path / "found.csv")
    assert rows and all(".0100." in row["scene"] and row["height_km"] == "87.0" for row in rows)
    assert any(row["wavelength_km"] for row in rows)


def test_evaluate_gives_trainings_metrics_and_draws_weights_side_by_side(demo, tmp_path):
    scenes = demo.home / "demo-scenes"
    summary = satdet_json("evaluate", demo.run, demo.weights, "--data", scenes, "--split", "val", "--home", demo.home)
    for key in ("map50", "map50_95", "recall"):
        assert summary["metrics"][key] == pytest.approx(demo.metrics[key], abs=0.01)
    assert len(summary["compared"]) == 2 and Image.open(f"{summary['out']}/boxes.png").width > 2 * 640
    assert evaluate([demo.run], next((demo.home / "datasets").iterdir()), out=tmp_path).scenes == 16
    with pytest.raises(InputError, match="no split named test"):
        evaluate([demo.run], scenes, "test", home=demo.home)


def test_evaluate_and_score_agree_where_there_is_a_crowd(demo, tmp_path):
    image, truth = ground_scene(np.random.default_rng(3), 192)
    crowd = making.truth((0, 0, 192, 96), labels=[np.bincount(truth.labels).argmax()])
    outside = truth[(truth.boxes[:, 3] > 96) | (truth.labels != crowd.labels[0])]
    content, _ = coco_files([Truth.join([outside, crowd])], [making.found(truth)], CLASSES, [0] * len(outside) + [1])
    content["images"][0]["file_name"] = "a.png"
    ids = making.write(tmp_path / "set/truth.json", json.dumps(content))
    image.save(tmp_path / "set/a.png")
    predict_files(demo.run, [tmp_path / "set"], tmp_path / "found.json", confidence=0.001, ids=str(ids))
    scored = satdet_json("score", ids, tmp_path / "found.json")["metrics"]["map50_95"]
    assert len(outside) < len(truth)
    assert evaluate([demo.run], ids, "all", out=tmp_path / "out").metrics.map50_95 == pytest.approx(scored, abs=0.002)


def test_the_heatmap_peaks_on_objects(demo, tmp_path):
    image, truth = ground_scene(np.random.default_rng(3), 400)
    image.save(tmp_path / "scene.png")
    _, heat = _response(Predictor.load(demo.run, making.EXACT), str(tmp_path / "scene.png"))
    inside = np.zeros(heat.shape, bool)
    for box in truth.boxes.astype(int).tolist():
        Window(*box).of(inside)[:] = True
    assert heat[inside].mean() > 5 * heat[~inside].mean()


def test_the_onnx_graph_finds_what_the_weights_find(demo, inbox, tmp_path):
    summary = satdet_json("export", demo.run, "--out", tmp_path / "model.onnx")
    assert summary["box_error"] < 0.1 and b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    path = next(inbox.iterdir())
    images = np.asarray(Image.open(path), np.float32).transpose(2, 0, 1)[None]
    boxes, scores = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})
    with open_scene(path) as scene:
        best = Predictor.load(demo.run, making.EXACT).predict(scene)[:1]
    assert boxes[0, scores[0].max(axis=1).argmax()] == pytest.approx(best.boxes[0], abs=0.01)


def test_a_run_loads_as_an_mlflow_model(demo, inbox, tmp_path):
    artifacts = Tracker(Home.at(demo.home)).client.get_run(demo.mlflow_run_id).info.artifact_uri
    import mlflow  # after the tracker has switched its telemetry off

    model = mlflow.pyfunc.load_model(artifacts)
    table = model.predict([str(path) for path in inbox.iterdir()])
    assert model.metadata.get_output_schema().input_names() == list(table.columns)
    assert len(table) == predict_files(demo.run, [inbox], tmp_path / "found.csv").detections > 0
    assert list(table.columns[:3]) == ["scene", "class", "score"]
