"""`import satdet`."""

import json
import subprocess
import sys

import numpy as np
import pandas
import pytest
from PIL import Image

import satdet
from tests import making


def test_importing_it_loads_no_heavy_library():
    script = "import satdet, sys; satdet.register; print(*{'torch', 'ray', 'mlflow', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
    assert all(callable(getattr(satdet, name)) for name in satdet.__all__)


def test_a_file_and_its_pixels_give_the_commands_detections(demo, tmp_path):
    scene, model = next((demo.home / "demo-scenes/images/val").iterdir()), satdet.load(demo.run)
    found, image = model.predict(scene), Image.open(scene)
    for pixels in (image, np.asarray(image), np.asarray(image).transpose(2, 0, 1)):
        assert (model.predict(pixels).boxes == found.boxes).all()
    assert 0 < len(found) == len(list(found)) < len(model.predict(scene, confidence=0.001))
    making.satdet("predict", demo.run, scene, "--out", tmp_path / "command.csv")
    assert making.same_bytes(found.save(tmp_path / "own.csv"), tmp_path / "command.csv")
    pandas.testing.assert_frame_equal(found.to_frame(), pandas.read_csv(tmp_path / "own.csv"))
    assert len(json.loads(open(found.save(tmp_path / "own.geojson")).read())["features"]) == len(found)  # noqa: SIM115
    assert Image.open(found.save(tmp_path / "own.png")).size == found.plot().size
    nothing = model.predict(scene, confidence=1)
    assert len(nothing.to_frame()) == 0 and "score" in nothing.to_frame() and nothing.plot()


@pytest.mark.parametrize(
    ("scene", "message"),
    [
        (np.zeros((64, 64, 3)), "holds float64 values"),
        (np.zeros((2, 64, 64, 3), "u1"), "2 or 3 axes"),
        (".", "is a folder"),
    ],
)
def test_what_is_not_a_scene_of_the_models_kind_is_refused(demo, scene, message):
    with pytest.raises(satdet.InputError, match=message):
        satdet.load(demo.run).predict(scene)


def test_a_keyword_that_is_no_setting_is_refused_with_the_nearest(scenes):
    with pytest.raises(satdet.InputError, match="epoch is not a setting"):
        satdet.train("dcff", scenes, epoch=3)
