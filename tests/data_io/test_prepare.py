import hashlib
import json
import os
import shutil
from datetime import datetime
from pathlib import Path

import h5py
import numpy as np
import pytest
import rasterio
from PIL import Image

from data_io.dataset import Dataset
from data_io.patches import export_patches
from data_io.preparation import prepare as preparing
from data_io.preparation.cutting import run_job
from data_io.preparation.prepare import prepare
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


def scenes_by_split(dataset):
    return {split: set(dataset.index(split).scene.tolist()) for split in dataset.manifest.splits}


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


def test_splits_are_70_20_10_by_scene_and_seeded(tmp_path):
    source = labelled_folder(tmp_path / "source", 30)
    first, again, other = (
        scenes_by_split(prepare(source, tmp_path / name, DataSettings(tile=64, split_seed=seed)))
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    assert [len(scenes) for scenes in first.values()] == [21, 6, 3] and len(set.union(*first.values())) == 30
    assert first == again != other


def test_augmented_copies_and_patches_of_one_granule_stay_together(tmp_path):
    for scene in range(10):
        for stem in (name for copy in range(3) for name in (f"s{scene}.rf.{copy}", f"202000{scene}.0100_0{copy}")):
            making.picture(tmp_path / f"source/{stem}.png"), making.write(tmp_path / f"source/{stem}.txt", CENTRED)
    splits = scenes_by_split(prepare(tmp_path / "source", tmp_path / "out"))
    assert [len({name.split(b".")[0] for name in names}) for names in splits.values()] == [14, 4, 2]
    assert [len(names) for names in splits.values()] == [42, 12, 6]


def test_copies_across_given_splits_are_reported_and_kept(tmp_path):
    labelled_folder(tmp_path / "source/train", 2), labelled_folder(tmp_path / "source/val", 2)
    (tmp_path / "source/val/1.png").unlink()
    Image.open(tmp_path / "source/train/0.png").save(tmp_path / "source/val/1.jpg", quality=100, subsampling=0)
    manifest = prepare(tmp_path / "source", tmp_path / "out").manifest
    assert manifest.notes.examples == {"held-out scenes that copy another split's": "val/1.jpg and train/0.png"}
    assert manifest.splits["val"].scenes == 2
    with pytest.raises(InputError, match=r"data\.split_seed has no effect"):
        prepare(tmp_path / "source", tmp_path / "other", DataSettings(split_seed=3))


def test_overlap_on_the_map_is_reported(tmp_path):
    for name, east in (("train/a", 0), ("val/b", 50), ("val/c", 500)):
        pixels = np.random.default_rng(east).integers(255, size=(3, 100, 100), dtype=np.uint8)
        place = {"crs": "EPSG:32631", "transform": rasterio.Affine(1, 0, 500_000 + east, 0, -1, 5e6)}
        (
            making.raster(tmp_path / f"source/{name}.tif", pixels, **place),
            making.write(tmp_path / f"source/{name}.txt", CENTRED),
        )
    notes = prepare(tmp_path / "source", tmp_path / "out").manifest.notes
    assert list(notes.counts.values()) == [1] and list(notes.examples.values()) == ["val/b.tif and train/a.tif"]


def test_a_drawn_split_never_holds_a_copy_of_another(tmp_path):
    source = labelled_folder(tmp_path / "source", 20)
    for number in range(10):
        shutil.copy(source / f"{number}.png", source / f"{number + 10}.png")
    dataset = prepare(source, tmp_path / "out")
    pictures = [{int(name[:-4]) % 10 for name in names} for names in scenes_by_split(dataset).values()]
    assert (
        sum(map(len, pictures)) == 10 and dataset.manifest.dropped.counts["held-out scenes that copy another split's"]
    )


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
    monkeypatch.setattr(preparing, "JOB_IMAGES", 1)
    source = labelled_folder(tmp_path / "source/train", 5).parent
    labelled_folder(source / "val", 1)
    (source / "train/3.png").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"3\.png"):
        prepare(source, tmp_path / "out", runner=lambda jobs: map(run_job, jobs))
    assert Dataset.find(str(tmp_path / "out")) is None
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "out/shards").iterdir()}
    making.picture(source / "train/3.png")
    assert prepare(source, tmp_path / "out").fingerprint == prepare(source, tmp_path / "fresh").fingerprint
    assert len(written) == 3 and written == {path: path.stat().st_mtime_ns for path in written}


def test_a_deleted_shard_is_made_again(tmp_path):
    source = labelled_folder(tmp_path / "source", 3)
    shard = tmp_path / "out" / prepare(source, tmp_path / "out").manifest.splits["val"].shards[0].path
    shard.unlink()
    prepare(source, tmp_path / "out")
    assert shard.exists()


def test_output_inside_the_source_is_not_read_as_imagery(tmp_path):
    source = labelled_folder(tmp_path, 3)
    assert prepare(source, source / "out") == prepare(source, source / "out")


def test_another_data_set_is_never_overwritten_and_a_newer_one_is_refused(tmp_path):
    prepare(labelled_folder(tmp_path / "first", 2), tmp_path / "out")
    with pytest.raises(InputError, match=r"made from .*first.*Choose another --out"):
        prepare(labelled_folder(tmp_path / "second", 2), tmp_path / "out")
    making.write(tmp_path / "out/manifest.json", '{"satdet_dataset": 2}')
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        Dataset.find(str(tmp_path / "out"))


def test_mixed_imagery_is_refused(tmp_path):
    source = labelled_folder(tmp_path / "source", 2)
    making.raster(source / "deep.tif", np.ones((4, 80, 100), np.uint16)), making.write(source / "deep.txt", CENTRED)
    with pytest.raises(InputError, match=r"one kind of imagery.*deep\.tif is 4-band uint16"):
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


def test_a_shared_city_light_stripes_and_swath_edge_do_not_make_scenes_copies(tmp_path):
    for number in range(10):
        pixels = np.random.default_rng(number).random((1, 200, 200), np.float32)
        pixels[:, ::16] += 50
        pixels[:, 150:154, 150:154], pixels[:, :, :90] = 1e6, np.nan
        (
            making.raster(tmp_path / f"source/{number}.tif", pixels),
            making.write(tmp_path / f"source/{number}.txt", CENTRED),
        )
    assert not prepare(tmp_path / "source", tmp_path / "out").manifest.dropped.counts
