import hashlib
import json
import os
import shutil
from datetime import datetime
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from data_io.dataset import Dataset
from data_io.patches import export_patches
from data_io.preparation import records
from data_io.preparation.prepare import prepare
from data_io.preparation.records import run_job
from data_io.settings import DataSettings
from data_io.synthetic.granules import generate_granule, write_granule, write_labelled_granules, write_voc
from data_io.tiling import granule_patches, tiles
from detectors import boxes as box_ops
from detectors.errors import InputError
from detectors.structures import Window
from tests import making

CENTRED = "0 0.5 0.5 0.2 0.2\n"


def labelled_folder(folder, count, **size):
    for number in range(count):
        making.picture(folder / f"{number}.png", **size)
        making.write(folder / f"{number}.txt", CENTRED)
    return folder


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_scene_and_hold_whole_every_box_no_larger_than_the_overlap(seed):
    random = np.random.default_rng(seed)
    side, overlap, length = (int(random.integers(*limits)) for limits in ((64, 400), (8, 32), (40, 2000)))
    windows = np.array(tiles(Window(0, 0, length, length), side, overlap))
    boxes = making.scattered(random, 300, length, 1, overlap).boxes[:, None]
    assert ((boxes[..., :2] >= windows[:, :2]) & (boxes[..., 2:] <= windows[:, 2:])).all(axis=2).any(axis=1).all()
    assert (box_ops.sides(windows) == min(side, length)).all() and (windows.min(), windows.max()) == (0, length)


def test_a_cut_box_is_kept_from_three_tenths_and_a_huge_one_always():
    boxes = making.truth((96, 0, 106, 10), (98, 20, 108, 30), (-500, -500, 900, 900), (100, 0, 110, 10))
    assert box_ops.visible_in(boxes, Window(0, 0, 100, 100)).boxes.tolist() == [[96, 0, 100, 10], [0, 0, 100, 100]]


def test_granule_patches_are_the_authors():
    patches = granule_patches(Window(0, 0, 4064, 3216))
    assert (len(patches), patches[0], patches[-1]) == (12, (32, 160, 1032, 1160), (3032, 2160, 4032, 3160))
    assert granule_patches(Window(0, 0, 4064, 768))[1] == (1032, 0, 2032, 768)


def test_shards_are_lossless_checksummed_and_readable_with_h5py_alone(tmp_path):
    pixels = np.random.default_rng(0).standard_normal((5, 150, 200)).astype(np.float32)
    pixels[:, :9] = -9999
    making.raster(tmp_path / "source/a.tif", pixels, nodata=-9999), making.write(tmp_path / "source/a.txt", CENTRED)
    prepare(tmp_path / "source", tmp_path / "out", DataSettings(tile=96))

    split = json.loads((tmp_path / "out/manifest.json").read_text())["splits"]["train"]
    assert split["chips"] == 6
    with h5py.File(tmp_path / "out" / split["index"]["path"]) as index:
        for shard, place, (left, top, right, bottom) in zip(
            index["shard"], index["place"], index["window"], strict=True
        ):
            path = tmp_path / "out" / split["shards"][shard]["path"]
            assert hashlib.sha256(path.read_bytes()).hexdigest() == split["shards"][shard]["sha256"]
            with h5py.File(path) as file:
                assert (file[f"pixels/{place}"][:] == pixels[:, top:bottom, left:right]).all()
                assert (f"invalid/{place}" in file) == (top == 0)


def test_a_label_corrected_in_place_is_seen(tmp_path):
    source = labelled_folder(tmp_path / "source", 3)
    before, status = prepare(source, tmp_path / "out"), (source / "0.txt").stat()
    assert prepare(source, tmp_path / "out", runner=None) == before
    (source / "0.txt").write_text(CENTRED.replace("0.5", "0.6"))
    os.utime(source / "0.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    after = prepare(source, tmp_path / "out")
    assert making.objects_in(after)["0.png"] == [("0", 50, 40, 70, 56)] and after.fingerprint != before.fingerprint
    assert making.objects_in(before)["0.png"] == [("0", 40, 32, 60, 48)], "a training that is running keeps its data"


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    first = prepare(labelled_folder(tmp_path / "source", 3), tmp_path / "a")
    copy = Path(shutil.copytree(tmp_path / "source", tmp_path / "copy"))
    assert prepare(copy, tmp_path / "b").fingerprint == first.fingerprint
    making.picture(copy / "0.png")
    assert prepare(copy, tmp_path / "b").fingerprint != first.fingerprint


def test_a_failed_preparation_leaves_no_data_set_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "JOB_IMAGES", 1)
    source = labelled_folder(tmp_path / "source/train", 5).parent
    labelled_folder(source / "val", 1)
    (source / "train/3.png").write_bytes((source / "train/3.png").read_bytes()[:500])
    with pytest.raises(InputError, match=r"3\.png"):
        prepare(source, tmp_path / "out", runner=lambda jobs: map(run_job, jobs))
    assert Dataset.find(str(tmp_path / "out")) is None
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "out/shards").iterdir()}
    making.picture(source / "train/3.png")
    assert prepare(source, tmp_path / "out").fingerprint == prepare(source, tmp_path / "fresh").fingerprint
    assert len(written) == 3 and written == {path: path.stat().st_mtime_ns for path in written}


@pytest.mark.parametrize("damage", [Path.unlink, making.cut_off, making.zero_the_tail])
@pytest.mark.parametrize("pattern", ["shards/*", "indexes/*", "manifest.json", "**/*.json"])
def test_a_damaged_part_of_a_data_set_is_made_again(tmp_path, pattern, damage):
    source = labelled_folder(tmp_path / "source", 3)
    before = prepare(source, tmp_path / "out")
    for path in list((tmp_path / "out").glob(pattern)):
        damage(path)
    after = prepare(source, tmp_path / "out")
    assert after == Dataset.find(after.uri) and after.fingerprint == before.fingerprint
    assert all(stored.matches((tmp_path / "out" / stored.path).read_bytes()) for stored in after.files())


def test_output_inside_the_source_is_not_read_as_imagery(tmp_path):
    source = labelled_folder(tmp_path, 3)
    assert prepare(source, source / "out") == prepare(source, source / "out")
    assert not prepare(source, source / "another").manifest.dropped.counts


def test_an_out_that_holds_the_users_files_is_refused(tmp_path):
    labelled_folder(tmp_path / "source/one", 2), labelled_folder(tmp_path / "source/two", 2)
    with pytest.raises(InputError, match=r"two is part of the source: it holds 0\.png"):
        prepare(tmp_path / "source", tmp_path / "source/two")
    making.picture(tmp_path / "notes/contact_sheet.png")
    with pytest.raises(InputError, match=r"contact_sheet\.png exists, and satdet did not write it"):
        prepare(tmp_path / "source", tmp_path / "notes")


def test_a_sliver_at_a_chips_edge_and_a_box_over_the_size_limit_are_ignored_regions(tmp_path):
    making.picture(tmp_path / "source/a.png", 150, 64)
    making.write(tmp_path / "source/a.txt", "60 0 80 0 80 20 60 20 car\n100 30 150 30 150 60 100 60 car\n")
    index = prepare(tmp_path / "source", tmp_path / "out", DataSettings(tile=64, max_side=30)).index("train")
    assert [len(index.truth(chip)) for chip in range(3)] == [0, 1, 0]
    assert index.ignored.tolist() == [[60, 0, 64, 20, 0], [57, 30, 64, 60, 0], [14, 30, 64, 60, 0]]


def test_another_data_set_is_never_overwritten_and_a_newer_one_is_refused(tmp_path):
    prepare(labelled_folder(tmp_path / "first", 2), tmp_path / "out")
    with pytest.raises(InputError, match=r"made from .*first.*Choose another --out"):
        prepare(labelled_folder(tmp_path / "second", 2), tmp_path / "out")
    making.write(tmp_path / "out/manifest.json", '{"satdet_dataset": 3}')
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        Dataset.find(str(tmp_path / "out"))


def test_mixed_imagery_is_refused(tmp_path):
    source = labelled_folder(tmp_path / "source", 2)
    making.raster(source / "deep.tif", np.ones((4, 80, 100), np.uint16)), making.write(source / "deep.txt", CENTRED)
    with pytest.raises(InputError, match=r"one kind of imagery.*deep\.tif is 4-band deep"):
        prepare(source, tmp_path / "out")


def test_granules_of_both_layouts_mix_and_an_all_fill_one_is_named(tmp_path):
    write_labelled_granules(str(tmp_path / "source"), 4, 200, 300)
    empty = sorted((tmp_path / "source").glob("SVDNB*.h5"))[0]
    with h5py.File(empty, "r+") as file:
        file["All_Data/VIIRS-DNB-SDR_All/Radiance"][:] = -999.3
    manifest = prepare(tmp_path / "source", tmp_path / "out").manifest
    assert sum(split.scenes for split in manifest.splits.values()) == 3
    assert manifest.dropped.examples["scenes with no valid pixel"] == str(empty)


@pytest.mark.parametrize("labels_moved_to_granules", [False, True])
def test_labels_on_exported_patches_find_their_granule(tmp_path, labels_moved_to_granules):
    granule = generate_granule(np.random.default_rng(0), 768, 2064)
    uri = write_granule(granule, str(tmp_path / "granules"), "sdr", datetime(2020, 1, 1))
    assert export_patches([uri], str(tmp_path / "patches"))[0] == 2
    patch = next((tmp_path / "patches").glob("*_row0000_col1032.png"))
    folder = tmp_path / ("granules" if labels_moved_to_granules else "patches")
    write_voc(str(folder / f"{patch.stem}.xml"), making.truth((100, 200, 300, 400)), Window(0, 0, 1000, 768))

    dataset = prepare(folder, tmp_path / "out")
    assert making.objects_in(dataset) == {Path(uri).name: [("gw", 1132, 200, 1332, 400)]}
    assert dataset.manifest.dropped.counts == ({} if labels_moved_to_granules else {"images with no label file": 1})
    [(pixels, _)] = making.chips(dataset)
    assert np.abs(dataset.preprocessing().stretch.for_display(pixels)[0] - np.array(Image.open(patch), int)).max() == 0
