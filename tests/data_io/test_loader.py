from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from data_io import sampling, shards, storage
from data_io.loader import ChipReader
from data_io.preparation.prepare import prepare
from data_io.settings import cache_folder
from data_io.synthetic.ground import write_ground_scenes
from detectors.errors import InputError
from tests import making

CROPS = ("recipe.crop=64", "recipe.epochs=10")


def contents(batches):
    return [
        [(image.tobytes(), truth.boxes.tobytes()) for image, truth in zip(b.images, b.truths, strict=True)]
        for b in batches
    ]


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    """40 training chips in 20 shards."""
    folder = tmp_path_factory.mktemp("many")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 2 * 3 * 128**2)
        return prepare(write_ground_scenes(str(folder / "scenes"), train=40, val=2, side=128), folder / "out")


@pytest.fixture
def fetches(tmp_path, monkeypatch):
    """An empty cache, and the list of the shards read from storage."""
    monkeypatch.setenv("SATDET_CACHE", str(tmp_path / "cache"))
    uris, read = [], storage.read_bytes
    monkeypatch.setattr(
        storage,
        "read_bytes",
        lambda uri, **kind: (uris.append(uri) if "/shards/" in uri else None) or read(uri, **kind),
    )
    return uris


@pytest.mark.parametrize("settings", [CROPS, ("recipe=paper",)])
def test_batches_differ_by_seed_and_epoch_and_by_nothing_else(dataset, settings, monkeypatch):
    def batches(seed=0, threads=0, **options):
        loader = making.loader(dataset, *settings, model="dcat", seed=seed, threads=threads)
        return contents(making.drawn(loader, **options))

    expected = batches()
    assert batches(threads=2) == batches(threads=2, streamed=True) == expected
    monkeypatch.setattr("data_io.loader.PLANNED_STEPS", 1)
    assert batches() == expected
    assert batches(seed=1) != expected != batches(epoch=1)
    for rank in range(3):
        assert batches(rank=rank, ranks=3) == [batch[rank::3] for batch in expected]


def test_an_epoch_is_the_splits_pixels_and_the_last_is_at_full_size(dataset):
    loader = making.loader(dataset, *CROPS, "recipe.full_size_batch=2")
    for epoch, count, side in ((0, 4, 64), (9, 2, 128)):
        shapes = [batch.images.shape for batch in making.drawn(loader, epoch)]
        assert shapes == [(count, 3, side, side)] * loader.steps(epoch)
        assert count * len(shapes) * side**2 == 8 * 128**2
    assert making.loader(dataset, "recipe.crop=64", "recipe.epochs=1").sampler.side(0) == 128


def test_the_dcff_papers_recipe_shows_each_chip_once_and_unchanged(dataset):
    shown = [
        ((255 * image).round().astype(np.uint8).tobytes(), sorted(truth.boxes.tolist()))
        for batch in making.drawn(making.loader(dataset, "recipe=paper"))
        for image, truth in zip(*batch, strict=True)
    ]
    stored = [(pixels.tobytes(), sorted(truth.boxes.tolist())) for pixels, truth in making.chips(dataset)]
    assert sorted(shown) == sorted(stored)


def test_crops_favour_objects_and_still_show_empty_terrain(tmp_path):
    for name in ("train/a", "train/b", "train/empty", "val/c"):
        making.picture(tmp_path / f"source/{name}.png", 512, 512)
        making.write(tmp_path / f"source/{name}.txt", "" if "empty" in name else "0 0.5 0.5 0.02 0.02")
    loader = making.loader(prepare(tmp_path / "source", tmp_path / "out"), "recipe.epochs=10")
    assert loader.sampler.crop == 64
    occupied = [len(truth) > 0 for epoch in range(5) for batch in making.drawn(loader, epoch) for truth in batch.truths]
    assert 0.6 < np.mean(occupied) < 0.85
    assert set(loader.sampler.plan(0).chips.ravel()) == {0, 1, 2}


def test_held_out_chips_are_scaled_padded_and_each_served_once(dataset):
    batches = [
        batch for rank in range(2) for batch in making.loader(dataset, resize=400, rank=rank, ranks=2).held_out("val")
    ]
    assert sorted(index for batch in batches for index in batch.indices) == list(range(5))
    first = batches[0]
    assert first.images.shape[2:] == (416, 416) and first.extents[0] == (0, 0, 400, 400)
    np.testing.assert_allclose(first.truths[0].boxes, dataset.index("val").truth(0).boxes * 400 / 128, rtol=1e-6)


def test_a_data_set_larger_than_the_cache_streams_in_the_same_well_shuffled_order(many_shards, fetches, monkeypatch):
    monkeypatch.setattr(sampling, "POOL_SHARDS", 4)
    limit = 9 * 2 * 3 * 128**2
    with monkeypatch.context() as small:
        small.setenv("SATDET_CACHE_GB", str(limit / 1e9))
        streamed = []
        for batch in making.drawn(making.loader(many_shards, *CROPS, threads=0), streamed=True):
            assert streamed or len(fetches) <= 4, "training starts before the data set has arrived"
            assert sum(entry.stat().st_size for entry in cache_folder().glob("shards/*.chips")) <= limit
            streamed.append(batch)
    assert len(fetches) == 20
    loader = making.loader(many_shards, *CROPS)
    assert contents(streamed) == contents(making.drawn(loader))
    order = loader.sampler.plan(9).chips.ravel()
    assert sorted(order) == list(range(40)) and np.mean(np.diff(order // 2) == 0) < 0.3


def test_concurrent_readers_fetch_each_shard_once(many_shards, fetches):
    with ThreadPoolExecutor(4) as pool:
        assert [len(chips) for chips in pool.map(making.chips, [many_shards] * 4)] == [40] * 4
    assert len(fetches) == 20


def test_a_damaged_shard_is_named(scenes, tmp_path, fetches):
    dataset = prepare(scenes, tmp_path / "out")
    path = tmp_path / "out" / dataset.manifest.splits["val"].shards[0].path
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{path.name} does not match its checksum"):
        making.chips(dataset, "val")


def test_a_cache_that_cannot_be_written_says_what_to_set(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("SATDET_CACHE", str(making.write(tmp_path / "a file", "")))
    with pytest.raises(InputError, match="Set SATDET_CACHE"):
        ChipReader(dataset, "val", dataset.preprocessing())[0]
