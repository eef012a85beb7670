"""Files as each format wrote them.

Every later release must open them, so they are never made again.

The data is synthetic, and every tensor was set to 1 so that the files compress.
"""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from data_io.dataset import Dataset
from data_io.digests import digest
from data_io.shards import read_chips
from data_io.thumbnails import Thumbnail, copies
from detectors import tensor_file
from detectors.build import build_model
from detectors.checkpoint import Checkpoint, Unfinished
from detectors.errors import InputError
from detectors.structures import Window
from detectors.weights import Weights
from ray_jobs.experiment import load_experiment
from ray_jobs.prediction.predictor import Predictor
from ray_jobs.store.runs import Description, Folder, History, Result, Run
from ray_jobs.sweeps.records import read_probes
from ray_jobs.sweeps.reports.rows import read_rows
from tests import making

STORED = Path(__file__).parent / "stored"


def unpacked(name):
    return lzma.decompress((STORED / f"{name}.safetensors.xz").read_bytes())


def test_data_set_format_1():
    dataset = Dataset.find(str(STORED / "dataset-1"))
    assert making.objects_in(dataset) == {f"{split}/a.tif": [("wave", 24, 16, 40, 48)] for split in ("train", "val")}
    with dataset.manifest.splits["train"].shards[0].open(dataset.uri) as shard:
        [pixels] = read_chips(shard)
    assert (pixels.data.ravel() == np.arange(64 * 64) % 1000).all() and (pixels.mask == (pixels.data == 0)).all()
    assert making.chips(dataset)[0].pixels.shape == (1, 64, 64)


@pytest.mark.parametrize("name", ["dcat", "dcff"])
def test_weights_format_1(name):
    weights = Weights.from_bytes(unpacked(f"run-1/{name}-weights"), name)
    assert all((tensor == 1).all() for tensor in weights.model.state_dict().values())
    predictor = Predictor(weights)
    assert (predictor.classes, predictor.preprocessing.stretch.kind) == (["wave"], "linear")


def test_checkpoint_format_1():
    checkpoint = Checkpoint.from_bytes(unpacked("run-1/dcff-checkpoint"), "checkpoint")
    learner = making.learner("dcff", bands=1, classes=1)
    learner.restore(checkpoint.groups, checkpoint.scaler)
    assert len(checkpoint.history) == 1
    assert all((tensor == 1).all() for group in learner.state()[0].values() for tensor in group.values())


def test_data_set_format_2():
    dataset = Dataset.find(str(STORED / "dataset-2"))
    assert making.objects_in(dataset) == {f"{split}/a.tif": [("wave", 24, 16, 40, 48)] for split in ("train", "val")}
    assert dataset.index("val").truth(0).ignored.tolist() == [[0, 0, 10, 10, 0]]
    assert (dataset.preprocessing().imagery.names, dataset.preprocessing().imagery.finest) == (("nir",), (9.98, 10))
    with dataset.manifest.splits["train"].shards[0].open(dataset.uri) as shard:
        [pixels] = read_chips(shard)
    assert list(copies(thumbnail(pixels)[None], dataset.index("train").thumbnails)) == [0], "its scenes are still known"


def thumbnail(pixels):
    gathered = Thumbnail(Window.around(pixels))
    gathered.add(Window.around(pixels), pixels)
    return gathered.values()


def test_the_fingerprints_that_name_runs_stay():
    assert [Dataset.find(str(STORED / f"dataset-{n}")).fingerprint for n in (1, 2)] == [
        "d6bf5bd2d5d77bcd",
        "b044d1f549355ec3",
    ]


def test_weights_and_checkpoint_format_2():
    weights = Weights.from_bytes(unpacked("run-2/weights"), "weights")
    assert all((tensor == 1).all() for tensor in weights.model.state_dict().values())
    assert (weights.scenes == Dataset.find(str(STORED / "dataset-2")).index("train").thumbnails).all()
    assert Predictor(weights).preprocessing.imagery.units == ("K",)
    assert len(Checkpoint.from_bytes(unpacked("run-2/checkpoint"), "checkpoint").history) == 1


def test_checkpoint_format_3():
    checkpoint = Checkpoint.from_bytes(unpacked("run-3/checkpoint"), "checkpoint")
    learner = making.learner("dcff", bands=1, classes=1)
    learner.restore(checkpoint.groups, checkpoint.scaler)
    assert checkpoint.unfinished == Unfinished(steps=3, sums={"box": 1.5}, seconds=2, frozen=False)
    assert all((tensor == 1).all() for group in learner.state()[0].values() for tensor in group.values())


def test_a_run_with_weights_of_format_1_is_done_until_they_are_cut_off(tmp_path):
    shutil.copy(STORED / "run-1/result.json", tmp_path)
    path = making.write(tmp_path / "weights.safetensors", unpacked("run-1/dcff-weights"))
    assert Run(str(tmp_path)).is_done()
    making.cut_off(path)
    assert not Run(str(tmp_path)).is_done()


def layout(name, *settings):
    with torch.device("meta"):
        state = build_model(load_experiment(name, settings).model, 3, 2).state_dict()
    return digest({key: list(tensor.shape) for key, tensor in state.items()})


@pytest.mark.parametrize(("model", "stored"), json.loads((STORED / "layouts-1.json").read_text()).items())
def test_every_models_tensors_keep_the_names_and_shapes_of_format_1(model, stored):
    assert layout(*model.split()) == stored


def test_sweep_records_format_1():
    folder = Folder(str(STORED / "home-1/sweeps/search"))
    baseline, winner = read_rows(folder)
    assert (baseline.name, baseline.seeds, baseline.cost.parameters) == ("baseline", [0], 3_006_217)
    assert winner.settings["model.upsample"] == "dysample" and winner.difference["map50"].mean < 0
    assert [set(probe.point) for probe in read_probes(folder)] == [{"recipe.lr", "model.upsample"}]


def test_run_records_format_1():
    run = Run(str(STORED / "run-1"))
    assert run.read(Description).parameters["model.upsample"] == "dysample"
    assert run.read(Result).metrics == run.read(History).epochs[0].metrics


def test_a_newer_format_of_each_kind_is_refused(tmp_path):
    for name in ("dataset-1/manifest.json", "run-1/result.json", "home-1/sweeps/search/contents.json"):
        content = json.loads((STORED / name).read_text())
        version = "satdet_dataset" if "satdet_dataset" in content else "format"
        making.write(tmp_path / Path(name).name, json.dumps({version: 99}))
    for opening in (
        lambda: Dataset.find(str(tmp_path)),
        lambda: Run(str(tmp_path)).read(Result),
        lambda: read_rows(Folder(str(tmp_path))),
        lambda: Weights.from_bytes(tensor_file.pack("weights", 99, {}, {}), "file"),
        lambda: Checkpoint.from_bytes(tensor_file.pack("checkpoint", 99, {}, {}), "file"),
    ):
        with pytest.raises(InputError, match=r"has format 99, and this satdet reads up to \d\. Upgrade"):
            opening()
