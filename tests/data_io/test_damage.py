"""What a kill or a power cut leaves on a disk."""

import subprocess
import sys

import pytest

from data_io import storage
from data_io.atomic import replacing
from data_io.preparation.prepare import prepare
from tests import making

KILLED_WRITER = """
import os, pathlib, sys
from data_io.atomic import replacing
with replacing(pathlib.Path(sys.argv[1])) as stream:
    stream.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("damage", [making.cut_off, making.zero_the_tail, lambda path: path.write_bytes(b"")])
def test_a_damaged_cache_entry_is_fetched_again(dataset, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("SATDET_CACHE", str(tmp_path))
    before = [chip.pixels.tobytes() for chip in making.chips(dataset)]
    [entry] = tmp_path.rglob("*.chips")
    damage(entry)
    assert [chip.pixels.tobytes() for chip in making.chips(dataset)] == before


def test_the_next_command_clears_a_killed_writers_file_and_leaves_a_living_ones(scenes, tmp_path):
    prepare(scenes, tmp_path / "out")
    for folder in ("out/shards", "results"):
        subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / folder / "file"])
    assert len(list(tmp_path.rglob("*.partial"))) == 2
    with replacing(tmp_path / "out/living") as stream:
        stream.write(bytes(100_000))
        prepare(scenes, tmp_path / "out"), storage.write_bytes(str(tmp_path / "results/another"), b"")
    assert not list(tmp_path.rglob("*.partial")) and (tmp_path / "out/living").stat().st_size == 100_000
