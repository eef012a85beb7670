"""Input past each stated limit is refused by name,
within a memory cap that reading it would break.
"""

import os
import resource
import signal

import h5py
import numpy as np
import pytest
import rasterio
from PIL import Image

from tests import making

CAP = 1536 * 2**20
LABEL = "0 0.5 0.5 0.2 0.2"


def hollow(path, size):
    """A large file that takes no room."""
    os.truncate(making.write(path, f"{LABEL}\n"), size)


def huge_hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("image", (200_000, 200_000), "f4", chunks=(512, 512))


def huge_raster(folder):
    shape = {"count": 1, "height": 120_000, "width": 120_000, "blockxsize": 4096, "blockysize": 4096}
    rasterio.open(folder / "a.tif", "w", dtype="uint8", tiled=True, sparse_ok=True, **shape).close()


def huge_labels(folder):
    making.picture(folder / "a.png")
    hollow(folder / "a.txt", 2**32)


def repeating_yaml(folder):
    levels = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 10))
    making.write(folder / "data.yaml", f"a0: &a0 [x]\n{levels}train: *a9\nnames: [car]")


PREPARE = "prepare . --out ../out"
CASES = {
    "HDF5": (huge_hdf5, PREPARE, "limits are 10,000,000,000 pixels"),
    "raster": (huge_raster, PREPARE, "limits are 10,000,000,000 pixels"),
    "bands": (lambda folder: making.raster(folder / "a.tif", np.ones((65, 16, 16), "u2")), PREPARE, "and 64 bands"),
    "picture": (lambda folder: Image.new("1", (14_000, 14_000)).save(folder / "a.png"), PREPARE, "too large to decode"),
    "text": (huge_labels, PREPARE, "limit of 64 MiB for a text file"),
    "aliases": (repeating_yaml, PREPARE, "aliases repeat too much"),
    "nesting": (lambda folder: making.write(folder / "data.yaml", "[" * 2000), PREPARE, "nested too deeply"),
    "results": (lambda folder: hollow(folder / "a.json", 2**32), "score a.json a.json", "limit of 2,048 MiB"),
    "weights": (lambda folder: hollow(folder / "a.tif", 2**35), "predict a.tif . --out a.csv", "for a weights file"),
    "trials": (
        lambda folder: making.write(folder / "a.yaml", f"model: dcat\ngrid: {{recipe.epochs: {[*range(1, 2002)]}}}"),
        "sweep a.yaml --data .",
        "the limit is 10,000",
    ),
}


@pytest.mark.parametrize(("make", "command", "message"), CASES.values(), ids=CASES)
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path, make, command, message):
    make(making.write(tmp_path / "source/a.txt", LABEL).parent)
    done = making.satdet(
        *command.split(),
        cwd=tmp_path / "source",
        expect=2,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
    )
    assert message in done.stderr.splitlines()[-1]


def test_a_disk_that_takes_no_more_is_named_and_the_same_command_then_succeeds(scenes, dataset, tmp_path):
    def small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    command = "prepare", scenes, "--out", tmp_path
    assert "Free some space" in making.satdet(*command, expect=2, preexec_fn=small_files).stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert making.satdet_json(*command)["splits"]["train"]["boxes"] == dataset.manifest.splits["train"].boxes
