import json
import shutil
from collections import Counter
from datetime import datetime, timedelta

import h5py
import numpy as np
import pytest
from PIL import Image

from data_io.dataset import FIRST_MANIFEST, Dataset
from data_io.preparation.cutting import Cutting
from data_io.preparation.prepare import prepare, run_in_threads
from data_io.settings import DataSettings
from detectors.errors import InputError
from tests import making
from tests.data_io.test_labels import coco, voc
from tests.data_io.test_prepare import CENTRED, labelled_folder


def splits_of(dataset):
    return {name.decode(): split for split in dataset.manifest.splits for name in dataset.index(split).scene}


def labelled(folder, names):
    for name in names:
        making.picture(folder / f"{name}.png", 32, 32), making.write(folder / f"{name}.txt", CENTRED)
    return folder


def assert_together(dataset, group_of, count):
    """Each group is in one split, nothing is lost, and the groups are spread."""
    found = splits_of(dataset)
    assert len({(group_of(name), split) for name, split in found.items()}) == len(set(map(group_of, found)))
    assert len(found) == count and len(set(found.values())) > 1


def test_splits_are_about_70_20_10_and_follow_the_seed(tmp_path):
    source = labelled(tmp_path / "source", range(300))
    first, other = (splits_of(prepare(source, tmp_path / str(seed), DataSettings(split_seed=seed))) for seed in (0, 1))
    assert Counter(first.values()) == pytest.approx({"train": 210, "val": 60, "test": 30}, abs=18) and first != other


def test_labelling_more_moves_no_scene_and_cuts_only_the_new_ones(tmp_path):
    source, cut = labelled(tmp_path / "source", range(100)), []
    before = splits_of(prepare(source, tmp_path / "out"))
    labelled(source, ["00", "3a", "50a", "new/1"])
    making.write(source / "7.txt", f"{CENTRED}1 0.2 0.2 0.1 0.1\n")

    def runner(jobs):
        cut.extend(image.file.uri for job in jobs for image in job.images if isinstance(job, Cutting))
        return run_in_threads(jobs)

    after, fresh = prepare(source, tmp_path / "out", runner=runner), prepare(source, tmp_path / "fresh")
    assert splits_of(after).items() > before.items() and len(cut) == 5
    assert splits_of(fresh) == splits_of(after) and fresh.fingerprint == after.fingerprint
    assert making.objects_in(fresh) == making.objects_in(after)
    moved = shutil.move(source, tmp_path / "larger/part")
    assert splits_of(prepare(tmp_path / "larger", tmp_path / "moved")).items() >= {
        (f"{moved.name}/{name}", split) for name, split in before.items()
    }


@pytest.mark.parametrize("seed", range(8))
def test_a_small_set_has_training_and_validation_scenes_and_keeps_them_as_it_grows(tmp_path, seed):
    before = {}
    for count in (2, 3, 12):
        after = splits_of(
            prepare(labelled(tmp_path / "s", range(count)), tmp_path / "out", DataSettings(split_seed=seed))
        )
        assert {"train", "val"} <= set(after.values()) and after.items() >= before.items()
        before = after


@pytest.mark.parametrize(
    ("folder", "line"), [("ImageSets/Main", "{}"), (".", "./JPEGImages/{}.png"), ("lists", "C:\\me\\{}.png")]
)
def test_lists_of_images_give_the_splits(tmp_path, folder, line):
    wanted = dict(enumerate(["train"] * 2 + ["val"] * 3 + ["test"] * 5))
    for number in wanted:
        making.picture(tmp_path / f"voc/JPEGImages/{number}.png")
        making.write(tmp_path / f"voc/Annotations/{number}.xml", voc(f"{number}.png"))
    for split in ("train", "val", "test", "trainval"):
        lines = (line.format(number) for number, own in wanted.items() if own in split)
        making.write(tmp_path / "voc" / folder / f"{split}.txt", "\r\n".join(lines))
    if "Main" in folder:
        making.write(tmp_path / "voc/ImageSets/Segmentation/val.txt", "0\n")
        making.write(tmp_path / "voc/ImageSets/Main/car_test.txt", "0 -1\n")
    found = splits_of(prepare(tmp_path / "voc", tmp_path / "out"))
    assert found == {f"JPEGImages/{number}.png": split for number, split in wanted.items()}


@pytest.mark.parametrize(
    ("first", "second", "given"),
    [
        ("train2017", "valid", True),
        ("Training_images", "val_set", True),
        ("Drone2019-DET-train", "Drone2019-DET-val", True),
        ("train_station", "nevada_test_site", False),
        ("training_ground", "val_gardena", False),
        ("train_yard", "test_ground", False),
    ],
)
def test_only_a_folder_that_is_a_splits_name_is_one(tmp_path, first, second, given):
    labelled(tmp_path / "source" / first, range(20)), labelled(tmp_path / "source" / second, range(20))
    found = splits_of(prepare(tmp_path / "source", tmp_path / "out"))
    in_second = {split for name, split in found.items() if name.startswith(second)}
    assert in_second == {"val"} if given else {"train", "val"} <= in_second


def test_label_files_that_differ_only_in_their_split_give_it(tmp_path):
    for name, split in (("a", "val"), ("b", "train")):
        making.picture(tmp_path / f"s/images/{name}.png")
        making.write(tmp_path / f"s/ships_{split}.json", coco(f"{name}.png"))
    assert splits_of(prepare(tmp_path / "s", tmp_path / "out")) == {"images/a.png": "val", "images/b.png": "train"}


@pytest.mark.parametrize(
    "name",
    [
        "P{}__96__{}___{}",
        "P{}__0.5__{}___{}",
        "P{0}_{1}_{2}_9{1}_9{2}",
        "P{}_{}_{}",
        "P{}-{}-{}",
        "P{}_x{}_y{}",
        "P{}_row{}_col{}",
        "P{}_png.rf.a{}b{}",
    ],
)
def test_tiles_and_augmented_copies_of_one_scene_stay_together(tmp_path, name):
    names = [name.format(scene, left, top) for scene in range(10) for left in (0, 64) for top in (0, 64)]
    assert_together(prepare(labelled(tmp_path / "source", names), tmp_path / "out"), lambda name: name[:2], 40)


def test_dates_and_counts_in_names_are_not_offsets(tmp_path):
    names = [f"frame_{year}_{number}" for year in (2020, 2021) for number in range(15)]
    assert len(set(splits_of(prepare(labelled(tmp_path / "source", names), tmp_path / "out")).values())) == 3


@pytest.mark.parametrize(
    "name", ["VNP02DNB.A%Y%j.%H%M.002.1.nc", "SVDNB_npp_d%Y%m%d_t%H%M%S0_e0_b1_c1_x.h5", "%Y%j.%H%M_01.h5"]
)
def test_the_granules_of_a_pass_stay_together_also_over_midnight(tmp_path, name):
    passes = {}
    for night, minutes in np.ndindex(12, 4):
        path = (
            tmp_path / "source" / f"{datetime(2020, 1, 1 + 2 * night, 23, 48) + timedelta(minutes=6 * minutes):{name}}"
        )
        making.write(path.with_suffix(".txt"), CENTRED)
        with h5py.File(path, "w") as file:
            file["DNB_observations"] = np.random.default_rng([night, minutes]).random((32, 32), np.float32)
        passes[path.name] = night
    assert_together(prepare(tmp_path / "source", tmp_path / "out"), passes.get, 48)


def mapped(folder, name, east, north=0):
    pixels = np.random.default_rng(list(name.encode())).integers(255, size=(3, 100, 100), dtype=np.uint8)
    making.raster(folder / f"{name}.tif", pixels, **making.utm(east, north))
    making.write(folder / f"{name}.txt", CENTRED)


def test_rasters_that_overlap_on_the_map_stay_together_and_neighbours_need_not(tmp_path):
    for site, letter in enumerate("abcdefghijkl"):
        for number, east in enumerate((0, 0, 80, 160)):
            mapped(tmp_path / "source", f"{letter}{number}", east + 200_000, site * 100)
    assert_together(prepare(tmp_path / "source", tmp_path / "out"), lambda name: name[0], 48)


def test_a_new_raster_takes_its_neighbours_split_and_never_joins_two(tmp_path):
    for name, east in (("a", 0), ("b", 150)):
        mapped(tmp_path / "source", name, east)
    before = splits_of(prepare(tmp_path / "source", tmp_path / "out"))
    mapped(tmp_path / "source", "c", 200)
    before["c.tif"] = before["b.tif"]
    assert splits_of(prepare(tmp_path / "source", tmp_path / "out")) == before
    mapped(tmp_path / "source", "between", 75)
    dataset = prepare(tmp_path / "source", tmp_path / "out")
    assert splits_of(dataset) == before and list(dataset.manifest.dropped.counts.values()) == [1]


def test_overlap_and_copies_across_given_splits_are_reported_and_kept(tmp_path):
    for name, east in (("train/a", 0), ("val/b", 50), ("val/c", 500)):
        mapped(tmp_path / "source", name, east)
    labelled_folder(tmp_path / "source/train", 1), making.write(tmp_path / "source/val/1.txt", CENTRED)
    Image.open(tmp_path / "source/train/0.png").save(tmp_path / "source/val/1.jpg", quality=100, subsampling=0)
    manifest = prepare(tmp_path / "source", tmp_path / "out").manifest
    assert list(manifest.notes.examples.values()) == ["val/b.tif and train/a.tif", "val/1.jpg and train/0.png"]
    assert manifest.splits["val"].scenes == 3
    with pytest.raises(InputError, match=r"data\.split_seed has no effect"):
        prepare(tmp_path / "source", tmp_path / "other", DataSettings(split_seed=3))


def test_a_drawn_split_never_holds_a_copy_of_another_even_a_mirrored_one(tmp_path):
    source = labelled_folder(tmp_path / "source", 20)
    for number in range(10):
        Image.open(source / f"{number}.png").transpose(number % 7).save(source / f"{number + 10}.png")
    found = splits_of(prepare(source, tmp_path / "out"))
    assert len({(int(name[:-4]) % 10, split) for name, split in found.items()}) == 10 < len(found) < 20


@pytest.mark.parametrize("shared", ["legend", "blank", "city light"])
def test_scenes_that_share_a_part_are_not_copies(tmp_path, shared):
    legend = 100 * np.random.default_rng(99).random((100, 100))
    for number in range(12):
        pixels = np.random.default_rng(number).random((1, 200, 200), np.float32)
        if shared == "city light":
            pixels[:, ::16] += 50
            pixels[:, 150:154, 150:154], pixels[:, :, :90] = 1e6, np.nan
        else:
            pixels[:, :100, :100] = legend if shared == "legend" else 0
        making.raster(tmp_path / f"source/{number}.tif", pixels)
        making.write(tmp_path / f"source/{number}.txt", "0 0.9 0.2 0.1 0.1")
    assert (
        len(
            splits_of(
                prepare(
                    tmp_path / "source", tmp_path / "out", DataSettings(tile=96 if shared != "city light" else None)
                )
            )
        )
        == 12
    )


def test_a_data_set_of_format_1_keeps_its_splits(tmp_path):
    source = labelled(tmp_path / "source", range(20))
    prepare(source, tmp_path / "out")
    manifest = json.loads((tmp_path / "out/manifest.json").read_text()) | {"satdet_dataset": 1, "source_key": ""}
    splits = manifest["splits"]
    splits["train"], splits["val"] = splits["val"], splits["train"]  # as another rule might have dealt them
    making.write(tmp_path / "out/manifest.json", json.dumps(manifest))
    before = splits_of(Dataset.find(str(tmp_path / "out")))
    assert splits_of(prepare(labelled(source, [20]), tmp_path / "out")).items() > before.items()
    assert splits_of(Dataset.find(str(tmp_path / "out"), FIRST_MANIFEST)) == before


@pytest.mark.parametrize(("copies", "scored"), [(1, [1, 2]), (3, [0, 1, 2])])
def test_a_given_copy_of_a_training_scene_is_not_scored_unless_there_is_no_other(tmp_path, copies, scored):
    labelled_folder(tmp_path / "source/train", 3), labelled_folder(tmp_path / "source/val", 3)
    for number in range(copies):
        shutil.copy(tmp_path / f"source/train/{number}.png", tmp_path / "source/val")
    batches = making.loader(prepare(tmp_path / "source", tmp_path / "out")).held_out("val")
    assert [chip for batch in batches for chip in batch.indices] == scored
