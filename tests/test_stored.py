"""Files as each format wrote them. Every later release must open them, so they are never made again.

The data is synthetic, and every tensor was set to 1 so that the files compress.
"""

import lzma
from pathlib import Path

import numpy as np
import pytest

from data_io.dataset import Dataset
from data_io.shards import read_chips
from detectors.checkpoint import Checkpoint
from detectors.weights import Weights
from ray_jobs.runs import Description, History, Result, Run
from ray_jobs.scan import Predictor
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


def test_run_records_format_1():
    run = Run(str(STORED / "run-1"))
    assert run.read(Description).parameters["model.upsample"] == "dysample"
    assert run.read(Result).metrics == run.read(History).epochs[0].metrics
