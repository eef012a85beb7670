"""satdet replaces only what it wrote, and reads back only what is whole."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest

from data_io.synthetic.ground import CLASSES
from detectors.errors import DamagedError, InputError
from detectors.structures import Detections
from ray_jobs.prediction import journal
from ray_jobs.prediction.archive import predict_files
from ray_jobs.prediction.evaluation import evaluate
from ray_jobs.prediction.export import export_onnx
from ray_jobs.prediction.heatmap import draw_heatmap
from ray_jobs.prediction.predictor import Predictor, load_weights
from tests import making


@pytest.mark.parametrize(
    ("name", "content", "out"),
    [
        ("labels.geojson", '{"type": "FeatureCollection", "features": [\n{"type": "Feature"}]}', None),
        ("table.csv", "scene,class,score,comment\r\n", None),
        ("other.json", json.dumps([{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}]), None),
        ("a.detections.png", "mine", "a.csv"),
        ("scene.png", "mine", None),
        ("model.onnx", "mine", None),
        ("paper/curves.png", "mine", "paper"),
        ("paper/evaluation.json", '{"metrics": {}}', "paper"),
    ],
)
def test_no_command_replaces_a_file_of_the_users(demo, inbox, tmp_path, name, content, out):
    path, out, scene = making.write(tmp_path / name, content), str(tmp_path / (out or name)), str(next(inbox.iterdir()))
    commands = {
        "png": lambda: draw_heatmap([demo.run], scene, out),
        "onnx": lambda: export_onnx(demo.run, scene, out),
        "paper": lambda: evaluate([demo.run], demo.home / "demo-scenes", home=demo.home, out=out),
    }
    command = next((each for end, each in commands.items() if out.endswith(end)), None)
    with pytest.raises(InputError, match=f"{name} exists, and satdet did not write it"):
        command() if command else predict_files(demo.run, [inbox], out)
    assert path.read_bytes() == content.encode()


@pytest.mark.parametrize("confidence", [None, 1])
@pytest.mark.parametrize("suffix", [".csv", ".geojson", ".json"])
def test_an_earlier_output_is_replaced_on_any_machine_until_it_is_edited(
    demo, inbox, tmp_path, monkeypatch, suffix, confidence
):
    out = tmp_path / f"found{suffix}"
    for machine in ("one", "one", "other"):
        monkeypatch.setenv("SATDET_CACHE", str(tmp_path / machine))
        count = predict_files(demo.run, [inbox], out, confidence=confidence).detections
    assert (count == 0) == bool(confidence) and (suffix == ".csv" or json.loads(out.read_text()) is not None)
    out.write_bytes(out.read_bytes() + b"corrected")
    with pytest.raises(InputError, match="has been changed since satdet wrote it"):
        predict_files(demo.run, [inbox], out)


def test_satdets_own_pictures_and_shards_are_not_searched(demo, inbox, tmp_path):
    shutil.copytree(demo.home, inbox / "home")
    for _ in range(2):
        draw_heatmap([demo.run], str(next(inbox.glob("*.png"))), str(inbox / "zz heat.png"))
        evaluate([demo.run], demo.home / "demo-scenes", home=demo.home, out=inbox / "scores")
    summary = predict_files(demo.run, [inbox], tmp_path / "found.csv")
    assert (summary.scenes, summary.failed, list(summary.skipped.values())) == (3, {}, ["drawn by satdet"] * 4)


@pytest.mark.parametrize("damage", [making.cut_off, making.zero_the_tail])
def test_a_damaged_journal_is_redone_and_damaged_weights_are_refused(demo, inbox, tmp_path, damage):
    making.write(inbox / "cut.png", b"")
    predict_files(demo.run, [inbox], tmp_path / "found.csv")
    before, saved = (tmp_path / "found.csv").read_bytes(), list(tmp_path.glob(".satdet-*/*"))
    list(map(damage, saved))
    predict_files(demo.run, [inbox], tmp_path / "found.csv")
    assert saved and (tmp_path / "found.csv").read_bytes() == before
    damage(copy := shutil.copy(demo.weights, tmp_path))
    with pytest.raises(DamagedError, match=r"cut off|does not match its checksum"):
        load_weights(copy)


def test_memory_does_not_grow_with_the_detections(demo, tmp_path, monkeypatch):
    many = making.found(making.scattered(np.random.default_rng(0), 2000, 64, classes=len(CLASSES)))
    monkeypatch.setattr(
        Predictor, "_detect", lambda _, batch, __: [Detections(many.boxes, many.scores, many.labels)] * len(batch.sizes)
    )
    monkeypatch.setattr(journal, "SAVE_BYTES", 10**5)
    peaks = []
    for count in (10, 30):
        scenes = [making.picture(tmp_path / f"{number}.png") for number in range(count)]
        tracemalloc.start()
        assert predict_files(demo.run, scenes, tmp_path / "found.json").detections == 2000 * count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 50 * 2000 * 20
