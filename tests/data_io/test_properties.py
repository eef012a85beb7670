"""Seeded property tests: what holds for any labels, any augmentation,
any tiling and any number of ranks.
"""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from data_io.preparation.prepare import prepare
from data_io.settings import DataSettings
from data_io.shards import read_chips
from detectors.errors import InputError
from detectors.structures import Window
from tests import making
from tests.data_io.test_labels import voc
from tests.data_io.test_loader import contents


def seeded(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


def boxes_in(width, height, least=1):
    def spans(length):
        return st.integers(0, length - least).flatmap(lambda a: st.tuples(st.just(a), st.integers(a + least, length)))

    return st.builds(lambda across, down: (across[0], down[0], across[1], down[1]), spans(width), spans(height))


@st.composite
def labelled_pictures(draw, largest=200):
    """(width, height, [(class, *box)]),
    where the classes are xView's numbers for a car and a yacht.
    """
    width, height = draw(st.integers(16, largest)), draw(st.integers(16, largest))
    objects = draw(st.sets(st.tuples(st.sampled_from(["18", "50"]), boxes_in(width, height)), min_size=1, max_size=8))
    return width, height, sorted((name, *box) for name, box in objects)


def label_files(kind, width, height, objects):
    if kind == "voc":
        return {"a.xml": voc(size=(width, height), objects=objects)}
    if kind == "dota":
        return {"a.txt": "\n".join(f"{a} {b} {c} {b} {c} {d} {a} {d} {name} 0" for name, a, b, c, d in objects)}
    if kind == "yolo":
        rows = [
            f"{int(name == '50')} {(a + c) / 2 / width} {(b + d) / 2 / height} {(c - a) / width} {(d - b) / height}"
            for name, a, b, c, d in objects
        ]
        return {"a.txt": "\n".join(rows), "classes.txt": "18\n50"}
    if kind == "xview":
        rows = [
            {"image_id": "a.png", "type_id": int(name), "bounds_imcoords": ",".join(map(str, box))}
            for name, *box in objects
        ]
        return {"a.geojson": json.dumps({"features": [{"properties": row} for row in rows]})}
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": width, "height": height}],
        "categories": [{"id": 18, "name": "18"}, {"id": 50, "name": "50"}],
        "annotations": [
            {"image_id": 1, "category_id": int(name), "bbox": [a, b, c - a, d - b]} for name, a, b, c, d in objects
        ],
    }
    return {"a.json": json.dumps(content)}


def prepared(folder, width, height, files, **options):
    making.picture(Path(folder, "source/a.png"), width, height)
    for name, text in files.items():
        making.write(Path(folder, "source", name), text)
    classes = {"18": ["18"], "50": ["50"]}
    return prepare(f"{folder}/source", f"{folder}/out", DataSettings(classes=classes, **options))


KINDS = pytest.mark.parametrize("kind", ["yolo", "voc", "dota", "coco", "xview"])


@KINDS
@seeded(12)
@given(labelled_pictures())
def test_every_reader_gives_back_the_boxes_that_were_written(kind, picture):
    with tempfile.TemporaryDirectory() as folder:
        assert making.objects_in(prepared(folder, *picture[:2], label_files(kind, *picture))) == {"a.png": picture[2]}


DAMAGE = ["", " ", "\n", "-", "nan", "1e999", "null", "[]", "{}", '"', "<", "9" * 400, "\0", "é", ",", "true"]


@KINDS
@seeded(60)
@given(st.floats(0, 1), st.integers(0, 6), st.sampled_from(DAMAGE))
def test_a_damaged_label_file_gives_sound_boxes_or_a_message(kind, place, length, damage):
    files = label_files(kind, 64, 48, [("18", 4, 6, 20, 30), ("50", 30, 2, 60, 44)])
    name, text = next(iter(files.items()))
    start = int(place * len(text))
    files[name] = text[:start] + damage + text[start + length :]
    with tempfile.TemporaryDirectory() as folder, suppress(InputError):
        for _, left, top, right, bottom in making.objects_in(prepared(folder, 64, 48, files))["a.png"]:
            assert 0 <= left <= right <= 64 and 0 <= top <= bottom <= 48


@seeded(25)
@given(labelled_pictures(400), st.integers(64, 200), st.floats(0, 0.5))
def test_chips_hold_every_pixel_and_each_box_where_the_scene_has_it(picture, tile, overlap):
    width, height, objects = picture
    with tempfile.TemporaryDirectory() as folder:
        dataset = prepared(folder, width, height, label_files("voc", *picture), tile=tile, overlap=overlap)
        scene = np.asarray(Image.open(f"{folder}/source/a.png")).transpose(2, 0, 1)
        with dataset.manifest.splits["train"].shards[0].open(dataset.uri) as shard:
            chips, index = list(read_chips(shard)), dataset.index("train")
    covered, whole = np.zeros((height, width), bool), np.array([box for _, *box in objects])
    for number, (chip, corners) in enumerate(zip(chips, index.window, strict=True)):
        window = Window(*corners)
        assert (chip == window.of(scene)).all()
        window.of(covered)[:] = True
        clipped = whole.clip(window[:2] * 2, window[2:] * 2)
        held = {tuple(box) for box in index.truth(number).boxes + window[:2] * 2}
        assert {tuple(box) for box in whole[(clipped == whole).all(axis=1)]} <= held <= set(map(tuple, clipped))
    assert covered.all()
    lost = dataset.manifest.dropped.counts.get("boxes that show in no chip", 0)
    assert sum(each.objects for each in dataset.manifest.statistics.values()) + lost == len(objects)


@seeded(25)
@given(st.integers(1, 7), st.integers(0, 5), st.integers(0, 2**32 - 1), st.sampled_from([64, 400]))
def test_ranks_share_each_batch_and_the_held_out_chips_exactly(dataset, ranks, spare, seed, resize):
    def loader(**share):
        return making.loader(dataset, f"recipe.batch={ranks + spare}", seed=seed, resize=resize, threads=0, **share)

    whole, shares = contents(making.drawn(loader(), 1)), [loader(rank=rank, ranks=ranks) for rank in range(ranks)]
    for rank, share in enumerate(shares):
        assert contents(making.drawn(share, 1, rank, ranks)) == [batch[rank::ranks] for batch in whole]
    assert sorted(index for share in shares for batch in share.held_out("val") for index in batch.indices) == [
        *range(5)
    ]
