"""Every layout holds the same car and ship, in 100 x 80 px pictures."""

import json
import shutil

import h5py
import numpy as np
import pytest

from data_io.preparation.prepare import prepare
from data_io.settings import DataSettings
from detectors.errors import InputError
from tests import making
from tests.making import picture, write

OBJECTS = [("car", 10, 20, 30, 40), ("ship", 50, 8, 90, 24)]
YOLO = "0 0.2 0.375 0.2 0.25\n1 0.7 0.2 0.4 0.2\n"
DOTA = "imagesource:GoogleEarth\ngsd:0.26\n20 20 30 30 20 40 10 30 car 0\n50 8 90 8 90 24 50 24 ship 0\n"
DATA_YAML = "train: images/train\nval: images/val\nnames: [car, ship]\n"


def voc(filename="a.png", size=(100, 80), scale=1, objects=OBJECTS):
    items = "".join(
        f"<object><name>{name}</name><bndbox>"
        + "".join(
            f"<{tag}>{value * scale}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        )
        + "</bndbox></object>"
        for name, *box in objects
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename><path>C:\\me\\{filename}</path>{sides}{items}</annotation>"


def coco(*file_names, extra=()):
    boxes = [([10, 20, 20, 20], 0), ([50, 8, 40, 16], 7)]
    images = [{"id": 5 * n, "file_name": name, "width": 100, "height": 80} for n, name in enumerate(file_names)]
    annotations = [{"image_id": image["id"], "category_id": c, "bbox": box} for image in images for box, c in boxes]
    categories = [{"id": 0, "name": "car"}, {"id": 7, "name": "ship"}]
    return json.dumps({"images": images, "annotations": [*annotations, *extra], "categories": categories})


def yolo_layout(root, description=DATA_YAML, labels=YOLO, folder="{kind}/{split}"):
    for split in ("train", "val"):
        picture(root / folder.format(kind="images", split=split) / f"{split}1.png")
        write(root / folder.format(kind="labels", split=split) / f"{split}1.txt", labels)
    return write(root / "data.yaml", description)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "Données [v2] (copy)"


@pytest.fixture
def run(tmp_path):
    return lambda source, **settings: prepare(source, tmp_path / "out", DataSettings(**settings))


def assert_clean(dataset, scenes):
    assert list(making.objects_in(dataset).values()) == [OBJECTS] * scenes
    assert dataset.manifest.classes == ["car", "ship"]


SAVED_AS = {
    "plain": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", " \n\n"),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("layout", ["data.yaml", "labelimg", "voc", "dota", "coco"])
def test_each_layout_as_people_save_it(root, run, layout, save):
    if layout == "data.yaml":
        yolo_layout(root, save(DATA_YAML), save(YOLO.replace(" ", "\t")))
    for name in () if layout == "data.yaml" else "ab":
        picture(root / f"{name.upper()}.PNG")
        files = {
            "labelimg": {
                f"{name}.txt": YOLO.replace("0 ", "2 ", 1).replace("\n1", "\n3"),
                "classes.txt": "dog\ncat\ncar\nship\n",
            },
            "voc": {f"{name}.XML": voc()},
            "dota": {f"labelTxt/{name}.txt": DOTA},
            "coco": {"labels.json": coco("a.png", "C:\\x\\b.png")},
        }
        for file, text in files[layout].items():
            write(root / file, save(text))
    for litter in (".DS_Store", "Thumbs.db", "._A.PNG", "__MACOSX/a.txt", "images/train/._x.png", "README.txt"):
        write(root / litter, "Made on a Mac")
    assert_clean(run(root), 2)


@pytest.mark.parametrize(
    ("description", "folder"),
    [
        (
            "train: ../train/images\nvalid: ../val/images\ntest: ../test/images\nnc: 2\nnames: ['car', 'ship']",
            "{split}/{kind}",
        ),
        ("path: /content/set\ntrain: images/train\nval: images/val\ntest:\nnames: {1: ship, 0: car}", "{kind}/{split}"),
        ("path: ../datasets/x\ntrain: [Images\\Train]\nval: C:\\me\\images\\val\nnames: [car, ship]", "{kind}/{split}"),
        ("path: inner\ntrain: train\nval: val\nnames: [car, ship]", "inner/{split}"),
    ],
)
def test_a_data_yaml_from_roboflow_or_another_machine(root, run, description, folder):
    dataset = run(yolo_layout(root, description, folder=folder))
    assert_clean(dataset, 2)
    assert list(dataset.manifest.splits) == ["train", "val"]


def test_splits_may_be_lists_of_images_or_linked_folders(root, run, tmp_path):
    yolo_layout(root, "train: train.txt\nval: images/val\nnames: [car, ship]")
    write(root / "train.txt", "./images/train/train1.png\n")
    shutil.move(root / "images/val", tmp_path / "elsewhere")
    (root / "images/val").symlink_to(tmp_path / "elsewhere")
    assert_clean(run(root), 2)


def test_polygons_become_their_boxes(root, run):
    assert_clean(run(yolo_layout(root, labels="0 0.1 0.25 0.3 0.25 0.2 0.5\n1.0 0.7 0.2 0.4 0.2")), 2)


def test_class_names_stay_text(root, run):
    assert run(yolo_layout(root, DATA_YAML.replace("car, ship", "no, 007"))).manifest.classes == ["no", "007"]


def test_one_bad_box_is_counted_and_its_image_stays(root, run):
    bad = "0 0.5 0.5 0 0.1\n0 1.5 0.5 0.1 0.1\n5 0.5 0.5 0.1 0.1\n0 0.5 x\n0 nan 0.5 0.1 0.1\n1 0.7 0.2 0.4 0.2\n"
    dataset = run(yolo_layout(root, labels=f"{YOLO}{bad}1 1 0.9 0.2 0.1"))
    assert making.objects_in(dataset)["images/val/val1.png"] == [*OBJECTS, ("ship", 90, 68, 100, 76)]
    reasons = ["boxes with no area", "boxes outside the image", "boxes of an unknown class", "unreadable rows"]
    assert dataset.manifest.dropped.counts == dict.fromkeys(
        [*reasons, "boxes that are not numbers", "repeated boxes"], 2
    )
    assert dataset.manifest.dropped.examples["unreadable rows"].endswith("train1.txt, line 6")
    assert dataset.manifest.notes.counts == {"boxes clipped to the image": 2}


def test_under_a_data_yaml_an_image_with_no_label_file_is_background(root, run):
    yolo_layout(root)
    (
        picture(root / "images/train/none.png"),
        picture(root / "images/train/empty.png"),
        write(root / "labels/train/empty.txt", ""),
    )
    manifest = run(root).manifest
    assert (manifest.splits["train"].scenes, manifest.splits["train"].boxes) == (3, 2)
    assert manifest.notes.counts == {"images with no label file, kept as background": 1}


@pytest.mark.parametrize(("suffix", "full", "empty"), [("txt", YOLO, ""), ("xml", voc(), voc(objects=[]))])
def test_in_a_labelimg_folder_an_image_with_no_label_file_is_left_out(root, run, suffix, full, empty):
    for name in ("full", "empty", "none"):
        picture(root / f"{name}.png")
    write(root / f"full.{suffix}", full), write(root / f"empty.{suffix}", empty)
    dataset = run(root)
    assert {name: len(objects) for name, objects in making.objects_in(dataset).items()} == {
        "full.png": 2,
        "empty.png": 0,
    }
    assert dataset.manifest.dropped.counts == {"images with no label file": 1}


@pytest.mark.parametrize("label", [voc(size=(0, 0)), voc(size=(200, 160), scale=2)])
def test_voc_boxes_follow_the_size_that_they_were_drawn_at(root, run, label):
    picture(root / "JPEGImages/a.jpg"), write(root / "Annotations/renamed.xml", label)
    assert_clean(run(root), 1)


def test_names_that_differ_only_in_case_are_one_class(root, run):
    for name, label in zip("abc", (voc(), voc(), voc().replace("car", "Car")), strict=True):
        picture(root / f"{name}.png"), write(root / f"{name}.xml", label)
    assert_clean(run(root), 3)


def test_a_label_for_a_png_belongs_to_the_hdf5_file_of_the_same_stem(root, run):
    picture(root / "png/2020001.0100_00.png"), write(root / "png/2020001.0100_00.xml", voc())
    with h5py.File(root / "2020001.0100_00.h5", "w") as file:
        file["DNB_observations"] = np.random.default_rng(0).random((80, 100), np.float32)
    dataset = run(root)
    assert making.objects_in(dataset) == {"2020001.0100_00.h5": OBJECTS}
    assert dataset.manifest.preprocessing.stretch.kind == "viirs" and not dataset.manifest.dropped.counts


@pytest.mark.parametrize("label", ["annotations/instances_{}2017.json", "{}2017/_annotations.coco.json"])
def test_coco_splits_are_kept_and_crowds_counted(root, run, label):
    crowd = {"image_id": 0, "category_id": 0, "bbox": [0, 0, 50, 50], "iscrowd": 1}
    for split in ("train", "val"):
        picture(root / f"{split}2017/a.png"), write(root / label.format(split), coco("a.png", extra=[crowd]))
    dataset = run(root)
    assert_clean(dataset, 2)
    assert dataset.index("val").scene.tolist() == [b"val2017/a.png"]
    assert dataset.manifest.dropped.counts == {"crowd regions": 2}


@pytest.mark.parametrize("wrap", [list, lambda features: {"type": "FeatureCollection", "features": features}])
def test_xview_is_regrouped_as_in_the_dcff_paper(root, run, wrap):
    rows = [
        ("1.tif", 18, "10,20,30,40"), ("1.tif", 41, "50,8,90,24"), ("1.tif", 12, "-4,60,20,70"),
        ("1.tif", 34, "1,1,9,9"), ("1.tif", 75, "1,1,9,9"), ("1.tif", 13, "0,0,99,70"), ("1.tif", 18, "5,5,5,9"),
        ("1395.tif", 18, "1,1,9,9"),
    ]  # fmt: skip
    features = [{"properties": dict(zip(("image_id", "type_id", "bounds_imcoords"), row, strict=True))} for row in rows]
    picture(root / "train_images/1.tif"), write(root / "train_images/._1.tif", "")
    dataset = run(write(root / "xView_train.geojson", json.dumps(wrap(features))))
    expected = [("airplane", 0, 60, 20, 70), ("ship", 50, 8, 90, 24), ("vehicle", 10, 20, 30, 40)]
    assert making.objects_in(dataset) == {"train_images/1.tif": expected}
    assert dataset.manifest.statistics["vehicle"].model_dump() == {"objects": 1, "mean_side": 20}
    assert dataset.manifest.dropped.counts == {
        "labels whose image is missing": 1,
        "boxes of classes outside data.classes": 2,
        "boxes over data.max_side": 1,
        "boxes with no area": 1,
    }


def test_two_formats_in_one_folder_ask_for_a_choice(root, run):
    picture(root / "a.png"), write(root / "a.xml", voc()), write(root / "a.txt", YOLO)
    with pytest.raises(InputError, match=r"data\.labels=voc for a\.xml; data\.labels=yolo for a\.txt"):
        run(root)
    assert_clean(run(root, labels="voc"), 1)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no labels that satdet knows"),
        ({"other.txt": YOLO}, "No label matches an image"),
        ({"a.txt": "0 20 30 20 20"}, r"a\.txt, line 1: expected .* fractions"),
        ({"a.txt": "0 0,2 0,375 0,2 0,25"}, r"a\.txt, line 1"),
        ({"a.txt": YOLO.encode("utf-16")}, r"a\.txt is not UTF-8"),
        ({"a.txt": ""}, "nothing to train on"),
        ({"a.xml": voc()[:-20]}, r"a\.xml is not valid XML"),
        ({"a.xml": voc(size=(80, 100))}, "100 x 80 px, but its labels say that they were drawn on 80 x 100"),
        ({"a.xml": voc(), "copy.xml": voc()}, "labelled twice"),
        ({"a.json": coco("a.png")[:-30]}, r"a\.json is cut off"),
        ({"data.yaml": "train: .\nval: .\nnames: [car]"}, "No label matches an image"),
        ({"data.yaml": "train: nowhere\nnames: [car]"}, "`train: nowhere` leads to no images"),
        ({"data.yaml": "train: .\nnc: 2\nnames: [car]"}, "nc: 2"),
        ({"data.yaml": "train: .\nnames:\n\t0: car"}, "not valid YAML.*line 3"),
    ],
)
def test_a_mistake_is_named(root, run, files, message):
    picture(root / "a.png")
    for name, content in files.items():
        write(root / name, content)
    with pytest.raises(InputError, match=message):
        run(root)


def test_a_test_split_that_is_the_validation_split_is_no_test_split(root, run):
    manifest = run(yolo_layout(root, f"{DATA_YAML}test: images/val")).manifest
    assert list(manifest.splits) == ["train", "val"]
    assert manifest.dropped.counts == {"test images that are the validation split's": 1}
