"""A label is used, is an ignored region, or is refused. It meets the image that it names."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask

from data_io.labels import finder
from data_io.labels.recognition import read_source
from data_io.preparation.prepare import prepare
from data_io.settings import DataSettings
from detectors.errors import InputError
from tests import making
from tests.data_io.test_labels import DATA_YAML, OBJECTS, YOLO, coco, voc, yolo_layout
from tests.making import picture, write

CAR = [10, 20, 30, 40]
WHOLE_IMAGE = [0, 0, 100, 80, -1]
PAINTED = np.zeros((80, 100), np.uint8, "F")
PAINTED[20:40, 10:30] = 1
RUNS = {"size": [80, 100], "counts": [820, *[20, 60] * 19, 20, 5640]}
PACKED_RUNS = {"size": [80, 100], "counts": mask.encode(PAINTED)["counts"].decode()}


def prepared(tmp_path, files, **settings):
    for name, content in files.items():
        if content is None:
            picture(tmp_path / "source" / name)
        elif content == "mask":
            Image.fromarray(PAINTED).save(write(tmp_path / "source" / name, ""))
        else:
            write(tmp_path / "source" / name, content)
    return prepare(tmp_path / "source", tmp_path / "out", DataSettings(**settings))


def one_coco(**annotation):
    return {"a.png": None, "a.json": coco("a.png", extra=[{"image_id": 0, "category_id": 7} | annotation])}


def one_voc(content):
    return {"a.png": None, "a.xml": voc().replace("</annotation>", f"<object>{content}</object></annotation>")}


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


BNDBOX = tags(bndbox=tags(xmin=10, ymin=20, xmax=30, ymax=40))
TURNED = tags(attributes=tags(attribute=tags(name="rotation", value=90)))


@pytest.mark.parametrize(
    "files",
    [
        one_coco(bbox=[10, 20, 20, 20], iscrowd="0"),
        one_coco(bbox=["10", 20, 20, 20], iscrowd="false", image_id="0", category_id="7"),
        one_coco(bbox=[30, 40, -20, -20]),
        one_coco(segmentation=[[10, 20, 30, 20, 20, 30], [20, 30, 25, 40, 15, 40]]),
        one_coco(bbox=[], segmentation=RUNS),
        one_coco(bbox=[0, 0, 0, 0], segmentation=PACKED_RUNS),
        one_coco(bbox=[10, 20, 20, 20], segmentation=RUNS, iscrowd=1, attributes={"occluded": False}),
        one_coco(bbox=[12.929, 22.929, 14.142, 14.142], attributes={"rotation": 45}),
        one_voc(tags(name="ship", difficult=0) + BNDBOX + TURNED),
        one_voc(tags(name="ship", robndbox=tags(cx=20, cy=30, w=14.142, h=14.142, angle=0.7854))),
        one_voc(tags(name="ship", polygon=tags(x1=10, y1=20, x2=30, y2=20, x3=20, y3=40))),
        one_voc(
            tags(possibleresult=tags(name="ship"), points="".join(tags(point=p) for p in ("10,20", "30,20", "20,40")))
        ),
    ],
)
def test_an_object_is_read_however_it_is_outlined(tmp_path, files):
    assert making.objects_in(prepared(tmp_path, files)) == {"a.png": sorted([*OBJECTS, ("ship", *CAR)])}


def yolo(row):
    return {"a.png": None, "classes.txt": "car\nship", "a.txt": YOLO + row}


@pytest.mark.parametrize(
    ("files", "region"),
    [
        (one_coco(bbox=[10, 20, 20, 20], iscrowd="1", segmentation=RUNS), [*CAR, 1]),
        (one_coco(bbox=[10, 20, 20, 20], ignore=1), [*CAR, 1]),
        (one_coco(bbox=[10, 20, 20, 20], category_id=99), [*CAR, -1]),
        (one_coco(bbox=[20, 30, 0, 0]), [12, 22, 28, 38, 1]),
        (one_coco(bbox=[10, 20]), WHOLE_IMAGE),
        (one_coco(), WHOLE_IMAGE),
        (one_voc(tags(name="ship", difficult=1) + BNDBOX), [*CAR, 1]),
        (one_voc(BNDBOX), [*CAR, -1]),
        (one_voc(tags(name="ship")), WHOLE_IMAGE),
        (yolo("5 0.2 0.375 0.2 0.25"), [*CAR, -1]),
        (yolo("1 0.2 0.375"), WHOLE_IMAGE),
        (yolo("1 nan 0.375 0.2 0.25"), WHOLE_IMAGE),
        (
            {
                "a.png": None,
                "a.txt": "10 20 30 20 30 40 10 40 car 0\n50 8 90 8 90 24 50 24 ship\n10 20 30 20 30 40 10 40 ship 1",
            },
            [*CAR, 1],
        ),
    ],
)
def test_what_is_not_learned_as_an_object_is_never_background(tmp_path, files, region):
    dataset = prepared(tmp_path, files)
    assert making.objects_in(dataset) == {"a.png": OBJECTS} and sum(dataset.manifest.dropped.counts.values()) == 1
    assert dataset.index("train").ignored.round(2).tolist() == [region]


def test_a_header_is_no_label_and_unreadable_rows_in_many_files_are_refused(tmp_path):
    assert not prepared(tmp_path, yolo("class x y width height")).index("train").ignored.size
    with pytest.raises(InputError, match=r"4 images .* cannot be read.*0\.txt, line 3"):
        prepared(
            tmp_path, {f"{n}.{kind}": text for n in range(4) for kind, text in (("png", None), ("txt", f"{YOLO}1 2"))}
        )


@pytest.mark.parametrize(
    ("shape", "keypoints"), [("[2, 3]", "0.5 0.5 2 0 0 0"), ("[2, 2]", "0.5 0.5 0.9 0.9"), ("", "0.5 0.5 2 0 0 0")]
)
def test_keypoints_are_not_a_polygon(tmp_path, shape, keypoints):
    source = yolo_layout(tmp_path / "source", f"{DATA_YAML}kpt_shape: {shape}", YOLO.replace("\n", f" {keypoints}\n"))
    assert list(making.objects_in(prepare(source, tmp_path / "out")).values()) == [OBJECTS] * 2


def test_a_polygon_along_the_images_edge_is_not_keypoints(tmp_path):
    files = {"a.png": None, "a.txt": "0 0.5 1 0.5 0.5 0.2 0.4 0 0.5 0 1"}
    assert making.objects_in(prepared(tmp_path, files)) == {"a.png": [("0", 0, 32, 50, 80)]}


def test_roboflows_oriented_export_and_names_with_spaces(tmp_path):
    rows = "10 20 30 20 30 40 10 40 small{}car 0\n50 8 90 8 90 24 50 24 Boeing{}737\n"
    files = {"train/images/a.jpg": None, "train/labelTxt/a.txt": rows.format(" ", " ")}
    expected = {"train/images/a.jpg": [("Boeing 737", 50, 8, 90, 24), ("small car", *CAR)]}
    assert making.objects_in(prepared(tmp_path, files)) == expected
    files = {
        "train/labelTxt/a.txt": rows.format("-", "-"),
        "data.yaml": "train: train/images\nnames: [small car, Boeing 737]",
    }
    assert making.objects_in(prepared(tmp_path, files)) == expected


def test_a_blank_line_in_a_class_list_keeps_its_number(tmp_path):
    files = {"a.png": None, "classes.txt": "car\n\nship\nbus\n", "a.txt": YOLO.replace("\n1", "\n2")}
    assert making.objects_in(prepared(tmp_path, files)) == {"a.png": OBJECTS}


SIXTH_COLUMN = {"a.png": None, "classes.txt": "car\nship", "a.txt": YOLO.replace("\n", " 0.785\n")}
STALE_SIZE = {"a.png": None, "a.xml": voc(size=(200, 160))}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SIXTH_COLUMN, r"a\.txt, line 1 has a sixth column, 0\.785, which could be a confidence or an angle"),
        (STALE_SIZE, "drawn on 200 x 160.*label_frame"),
        (yolo("") | {"classes.txt": "car\n\nship\nbus"}, "line 2 of the class list is blank"),
        (
            {"a.png": None, "b.png": None, "a.json": coco("a.png", "b.png").replace('"id": 5', '"id": 0')},
            "image id 0 twice",
        ),
        ({"a.png": None, "a.json": coco("a.png").replace('"id": 7', '"id": 0')}, "category id 0 twice"),
        ({"a.png": None, "a.json": coco("a.png").replace('"ship"', "null")}, "name of category 7 is empty"),
        (one_coco(bbox=CAR, image_id=None), "annotation 3 has no image_id"),
        ({"data.yaml": "train: a\nnames: [car]\ntrain: b"}, "train is written twice, again at line 3"),
        ({"data.yaml": "train: a\nval: b\nvalid: c\nnames: [car]"}, "gives `val` twice"),
        ({"x/a.png": None, "y/a.png": None, "a.json": coco("a.png")}, r"could mean .*x/a\.png or .*y/a\.png"),
        ({"a.png": None, "a.jpg": None, "a.txt": YOLO}, r"could mean .*a\.jpg or .*a\.png"),
    ],
)
def test_what_could_be_read_two_ways_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, files)


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        (SIXTH_COLUMN, {"sixth_column": "confidence"}),
        (STALE_SIZE, {"label_frame": "image"}),
        ({"a.png": None, "a.xml": voc(size=(50, 40))}, {}),
    ],
)
def test_a_setting_or_the_boxes_themselves_settle_it(tmp_path, files, settings):
    assert making.objects_in(prepared(tmp_path, files, **settings)) == {"a.png": OBJECTS}


@pytest.mark.parametrize(
    ("files", "scene"),
    [
        ({"images/a.tif": None, "labels/a.tif": "mask", "labels/a.txt": YOLO}, "images/a.tif"),
        (
            {
                "JPEGImages/a.jpg": None,
                "SegmentationClass/a.png": "mask",
                "SegmentationObject/a.png": "mask",
                "Annotations/a.xml": voc("a.jpg"),
            },
            "JPEGImages/a.jpg",
        ),
        ({"train/images/a.png": None, "train/masks/a.png": "mask", "train.json": coco("a.png")}, "train/images/a.png"),
        ({"a.jpg": None, "a.tif": "mask", "a.txt": YOLO}, "a.jpg"),
        ({"a.jpg": None, "a.tif": None, "a.xml": voc("a.jpg")}, "a.jpg"),
        ({"one/a.png": None, "two/a.png": None, "a.json": coco("two\\a.png")}, "two/a.png"),
        ({"x/one/a.png": None, "x/two/a.png": None, "a.json": coco("/home/me/two/a.png")}, "x/two/a.png"),
        ({"flight 1/a.png": None, "preview.png": None, "a.json": coco("a.png")}, "flight 1/a.png"),
        ({"from the drone/a.png": None, "by the team/a.txt": YOLO}, "from the drone/a.png"),
    ],
)
def test_a_label_meets_the_image_that_it_names_and_never_a_mask(tmp_path, files, scene):
    assert list(making.objects_in(prepared(tmp_path, files))) == [scene]


@pytest.mark.parametrize(
    "files",
    [
        {"siteA/8.png": None, "siteB/9.png": None, "a.json": coco("siteA/8.png", "siteA/9.png")},
        {"siteB/8.png": None, "siteB/9.png": None, "a.json": coco("siteB/8.png", "siteA/9.png")},
        {"siteA/8.png": None, "siteB/9.png": None, "siteA/8.xml": voc("8.png"), "siteA/9.xml": voc("9.png")},
        {"siteB/8.png": None, "siteB/9.png": None, "siteB/8.txt": YOLO, "siteA/9.txt": YOLO},
        {"8.png": None, "siteB/9.png": None, "8.txt": YOLO, "9.txt": YOLO},
        {"images/8.png": None, "labels/9.png": "mask", "labels/8.txt": YOLO, "labels/9.txt": YOLO},
    ],
)
def test_a_label_whose_image_is_gone_lands_on_no_other(tmp_path, files):
    dataset = prepared(tmp_path, files)
    assert [name[-5:] for name in making.objects_in(dataset)] == ["8.png"]
    assert dataset.manifest.dropped.counts["labels whose image is missing"] == 1


@pytest.mark.parametrize("label", ["scene_{}/image.txt", "by hand/scene_{}/image.txt", "all.json"])
def test_one_name_in_many_folders_is_matched_without_a_search(tmp_path, monkeypatch, label):
    for number in range(200):
        (
            write(tmp_path / f"source/raw/scene_{number}/image.png", ""),
            write(tmp_path / "source/raw" / label.format(number), YOLO),
        )
    if label == "all.json":
        write(tmp_path / "source/raw/all.json", coco(*(f"D:/old/scene_{number}/image.png" for number in range(200))))
    compared, choose = [], finder.ImageFinder._choose
    monkeypatch.setattr(finder.ImageFinder, "_choose", lambda *given: compared.extend(given[2]) or choose(*given))
    images = read_source(str(tmp_path / "source"), DataSettings())[0].images
    assert len({image.file for image in images}) == len(compared) == 200


def test_a_truth_file_with_a_repeated_id_is_not_scored(tmp_path):
    truth = json.loads(coco("a.png", "b.png"))
    truth["images"][1]["id"] = 0
    write(tmp_path / "truth.json", json.dumps(truth)), write(tmp_path / "found.json", "[]")
    assert (
        "image id 0 twice" in making.satdet("score", tmp_path / "truth.json", tmp_path / "found.json", expect=2).stderr
    )
