"""Against moto, and against SeaweedFS where it is installed."""

import json
import os
import re
import sys
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import s3fs
from PIL import Image

from data_io import access, storage, versioned
from data_io.preparation.prepare import prepare
from data_io.scenes.opening import open_scene
from data_io.synthetic.granules import generate_granule, write_granule
from detectors.errors import InputError, UnreachableError
from detectors.structures import Window
from ray_jobs.background import in_background
from ray_jobs.experiment import load_experiment
from ray_jobs.store import lease, runs
from ray_jobs.store.home import Home
from ray_jobs.store.lease import Lease, require_lease
from ray_jobs.store.runs import Run
from ray_jobs.train import train
from tests import making
from tests.data_io.test_places import with_side_files
from tests.data_io.test_values import netcdf
from tests.servers import KEYS


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SATDET_CACHE", str(tmp_path / "cache"))


def upload(folder, uri):
    for file in storage.list_files(str(folder)):
        storage.write_bytes(uri + file.uri.removeprefix(str(folder)), storage.read_bytes(file.uri))
    return uri


def test_a_source_in_s3_gives_the_same_data_set(s3, scenes, dataset):
    source = upload(Path(scenes).parent, f"{s3.uri}/données [1]")
    assert prepare(source, f"{s3.uri}/prepared").fingerprint == dataset.fingerprint


def test_training_from_s3_gives_the_same_weights_and_fetches_the_data_once(s3, dataset, tmp_path):
    experiment = load_experiment("dcff", [*making.QUICK, "recipe.epochs=3"])
    remote = train(experiment, upload(dataset.uri, f"{s3.uri}/set"), tmp_path / "first", in_process=True, track=False)
    size = sum(file.size for split in dataset.manifest.splits.values() for file in (split.index, *split.shards))
    assert size <= s3.fetched <= 1.1 * size
    local = train(experiment, dataset.uri, f"{s3.uri}/home", in_process=True, track=False)
    assert storage.read_bytes(local.weights) == storage.read_bytes(remote.weights)
    assert storage.name(local.run) == storage.name(remote.run)


def test_a_busy_server_a_cut_body_and_a_wrong_one_are_retried(s3, dataset):
    remote = type(dataset)(upload(dataset.uri, f"{s3.uri}/set"), dataset.manifest)
    s3.faults += ["busy", "short", "wrong"]
    fetched = [chip.pixels.copy() for chip in making.chips(remote)]
    assert not s3.faults
    with dataset.manifest.splits["train"].shards[0].open(dataset.uri) as file:
        assert all((pixels == file[f"pixels/{number}"][:]).all() for number, pixels in enumerate(fetched))


@pytest.mark.parametrize("kind", ["granule", "raster"])
def test_a_window_fetches_a_small_part_of_its_file(s3, tmp_path, kind):
    granule = generate_granule(np.random.default_rng(0), 3216, 2048)
    if kind == "granule":
        path = write_granule(granule, str(tmp_path), "sdr", datetime(2020, 1, 1))
    else:
        path = str(making.raster(tmp_path / "a.tif", granule.radiance[None].astype("float32"), tiled=True))
    uri, window = f"{s3.uri}/{storage.name(path)}", Window(500, 1000, 700, 1100)
    storage.write_bytes(uri, storage.read_bytes(path))
    with open_scene(uri) as scene:
        np.testing.assert_allclose(scene.read(window)[0].filled(np.nan), window.of(granule.radiance), rtol=1e-6)
    assert s3.fetched < Path(path).stat().st_size / 4


def test_side_files_count_as_they_do_on_disk_and_a_new_one_refreshes_the_data_set(s3, tmp_path):
    source, uri = tmp_path / "source", f"{s3.uri}/a [1]"
    with_side_files(source / "scene.tif"), making.write(source / "scene.txt", "0 0.5 0.5 0.2 0.2")
    mask = (source / "scene.tif.msk").rename(tmp_path / "mask")
    before = prepare(upload(source, uri), tmp_path / "out")
    storage.write_bytes(f"{uri}/scene.tif.msk", mask.read_bytes())
    with open_scene(f"{uri}/scene.tif") as scene:
        assert scene.read(scene.extent)[0].count() == 96 * 72
        assert scene.lon_lat(np.zeros((1, 2)))[0] == pytest.approx((15, 45.15348), abs=1e-5)
    assert prepare(uri, tmp_path / "out").fingerprint != before.fingerprint


def test_a_tiffs_pages_and_a_classic_netcdf_file_read_as_they_do_on_disk(s3, tmp_path):
    pixels = np.arange(3 * 20 * 30, dtype=np.int32).reshape(3, 20, 30)
    first, *others = map(Image.fromarray, pixels)
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    netcdf(tmp_path / "a.nc", pixels, ("band", "y", "x"), "NETCDF3_CLASSIC")
    for name in ("a.tif", "a.nc"):
        with open_scene(f"{upload(tmp_path, s3.uri)}/{name}") as scene:
            assert (scene.read(scene.extent) == pixels).all()


def test_a_name_is_never_a_pattern_when_it_is_removed_or_moved(s3):
    for name in ("o[1]/x", "o1/x", "o[1]/y*", "o[1]/yes"):
        storage.write_bytes(f"{s3.uri}/{name}", b"")
    storage.remove(f"{s3.uri}/o[1]/x"), storage.move(f"{s3.uri}/o[1]/y*", f"{s3.uri}/o[1]/z")
    assert [file.uri.removeprefix(s3.uri) for file in storage.list_files(s3.uri)] == ["/o1/x", "/o[1]/yes", "/o[1]/z"]
    storage.remove(f"{s3.uri}/o[1]")
    assert [file.uri for file in storage.list_files(s3.uri)] == [f"{s3.uri}/o1/x"]


def test_a_missing_key_is_named(s3):
    with pytest.raises(InputError, match=f"{s3.uri}/nothing does not exist"):
        prepare(f"{s3.uri}/nothing", f"{s3.uri}/out")


@pytest.mark.parametrize("prefix", ["../", "/content/set/"])
def test_a_data_yaml_at_the_top_of_a_bucket_never_leads_to_another(s3, scenes, dataset, prefix):
    upload(Path(scenes).parent, s3.uri)
    description = Path(scenes).read_text().replace("images/", f"{prefix}images/")
    storage.write_bytes(f"{s3.uri}/data.yaml", description.encode())
    assert prepare(s3.uri, f"{s3.uri}/prepared").fingerprint == dataset.fingerprint
    assert {re.split("[/?]", path)[1] for _, path in s3.calls} == {s3.uri.removeprefix("s3://")}


def failing(count, status):
    """For `s3.answer`: the next calls get this answer."""
    left = [status] * count
    return lambda *_: left.pop() if left else None


@pytest.fixture
def no_backoff(monkeypatch):
    """The clients' own retries are few, so that a short outage outlasts them."""
    monkeypatch.setitem(access.S3_RETRIES, "max_attempts", 0)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)


@pytest.mark.parametrize("status", [500, 502, "hang up"])
def test_a_failing_store_is_waited_out_and_a_file_never_seems_missing(s3, status, no_backoff):
    storage.write_once(f"{s3.uri}/a", b"first"), storage.write_once(f"{s3.uri}/a", b"second")
    for call, expected in ((storage.exists, True), (storage.read_bytes, b"first")):
        s3.answer = failing(1, status)
        assert call(f"{s3.uri}/a") == expected


def test_a_store_that_never_answered_is_reported_at_once(s3, no_backoff):
    s3.answer = failing(9, "hang up")
    with pytest.raises(UnreachableError, match="Check the network"):
        storage.read_bytes(f"{s3.uri}/a")


@pytest.mark.parametrize("status", [500, "hang up"])
def test_a_failure_in_the_middle_of_a_scene_is_waited_out(s3, tmp_path, status, no_backoff):
    pixels = np.random.default_rng(0).integers(256, size=(1, 2000, 2000), dtype=np.uint8)
    storage.write_bytes(f"{s3.uri}/a.tif", making.raster(tmp_path / "a.tif", pixels, tiled=True).read_bytes())
    with open_scene(f"{s3.uri}/a.tif") as scene:
        s3.answer = failing(1, status)
        assert (scene.read(scene.extent) == pixels).all() and not s3.answer()


@pytest.mark.parametrize("has_keys", [False, True])
def test_a_public_bucket_is_read_with_no_keys_or_with_a_role_that_may_not(s3, s3_server, monkeypatch, has_keys):
    bucket, client = s3.uri.removeprefix("s3://"), s3_server.client()
    client.put_object(Bucket=bucket, Key="day/a", Body=b"granule")
    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    statement = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:*",
        "Resource": resources,
    }
    client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}))
    s3.answer = lambda method, path, is_signed: is_signed and 403
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    for name in () if has_keys else KEYS:
        monkeypatch.delenv(name)
    storage.require_store(s3.uri)
    assert [storage.read_bytes(file.uri) for file in storage.list_files(f"{s3.uri}/day")] == [b"granule"]


def test_a_role_that_is_limited_to_a_prefix_serves_a_sweeps_scratch_folder(s3, monkeypatch):
    from ray_jobs.sweeps import ray_tune

    monkeypatch.setattr(ray_tune, "is_private", lambda: False)
    s3.answer = lambda method, path, _: "team" not in path and 403
    with ray_tune._scratch(Home.at(f"{s3.uri}/team")) as place:
        place["storage_filesystem"].create_dir(place["storage_path"])
        place["storage_filesystem"].open_output_stream(f"{place['storage_path']}/marker").close()
        assert len(storage.list_files(f"{s3.uri}/team")) == 1


def test_a_missing_key_that_is_answered_with_403_is_missing(s3):
    for name in ("forbidden", "folder/a"):
        storage.write_bytes(f"{s3.uri}/team/{name}", b"")
    s3.answer = lambda method, path, _: "prefix=team" not in path and 403
    assert versioned.read(f"{s3.uri}/team/missing") is None
    assert [storage.exists(f"{s3.uri}/team/{name}") for name in ("missing", "fo", "folder")] == [False, False, True]
    with pytest.raises(InputError, match=r"Check the AWS_\* variables"):
        versioned.read(f"{s3.uri}/team/forbidden")


def test_a_refusal_of_a_private_bucket_names_the_keys(s3):
    s3.answer = lambda *_: 403
    with pytest.raises(InputError, match=r"Check the AWS_\* variables"):
        storage.exists(f"{s3.uri}/a")


def test_of_many_that_replace_one_version_only_one_does(s3, tmp_path):
    for uri in (f"{s3.uri}/a", str(tmp_path / "a")):
        seen = None
        for _ in range(2):
            swaps = [versioned.swap(uri, seen, os.urandom(8)) for _ in range(3)]
            assert swaps == [versioned.read(uri), None, None]
            seen = swaps[0]


def test_a_lease_outlasts_an_outage_and_costs_few_calls(s3, monkeypatch, no_backoff):
    monkeypatch.setattr(runs, "REMOTE_POLL_SECONDS", 0.3)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)
    run, holders, rival = Run(f"{s3.uri}/run"), [], None

    def hold(token):
        nonlocal rival
        s3.calls.clear(), time.sleep(1)
        assert {method for method, _ in s3.calls} == {"PUT"} and len(s3.calls) <= 4
        rival = in_background(lambda: Lease(run).run_until_done(lambda _: holders.append("rival") or sys.exit()))
        time.sleep(0.5)
        s3.answer = lambda *_: 500
        time.sleep(3)
        s3.answer = lambda *_: None
        time.sleep(2.5)
        require_lease(run, token)
        holders.append("owner"), sys.exit()

    with pytest.raises(SystemExit):
        Lease(run).run_until_done(hold)
    assert isinstance(rival.exception(10), SystemExit) and holders == ["owner", "rival"]
