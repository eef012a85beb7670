"""The command line, as a user runs it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.referee import coco_files, pycocotools_figures
from data_io.dataset import Dataset
from data_io.synthetic.ground import CLASSES
from infra.services import free_port, wait_until
from ray_jobs.prediction.predictor import Predictor
from tests import making
from tests.detectors.test_metrics import noisy_results
from tests.making import satdet, satdet_json
from tests.processes import addresses, is_loopback, started


def test_the_demo_learns_on_two_workers_and_says_little(demo):
    assert demo.metrics["map50"] >= 0.5 and list(demo.metrics["per_class"]) == CLASSES
    assert demo.mlflow_run_id and demo.resumed_from_epoch == 0 and demo.images_per_second > 0
    assert Image.open(demo.picture).width > 1000
    assert "2 cpu worker(s)" in demo.messages and len(demo.messages.splitlines()) < 45


def test_embedded_ray_and_mlflow_stay_on_loopback_and_out_of_the_users_home(demo):
    assert demo.addresses and all(map(is_loopback, demo.addresses)), demo.addresses
    assert [path.name for path in demo.user.iterdir()] == [".cache"]
    assert list(demo.user.glob(".cache/satdet/shards/*.chips")), "workers have the real home"


def test_the_ui_shows_the_run_on_loopback(demo):
    port = free_port()

    def fetch():
        url = f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={demo.mlflow_run_id}"
        with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            return json.load(reply)

    with started("ui", "--home", demo.home, "--port", port) as process:
        assert wait_until(fetch)["run"]["info"]["status"] == "FINISHED"
        assert addresses(process) == {"127.0.0.1"}


@pytest.mark.drill
def test_a_failure_on_a_worker_exits_1_with_its_cause(scenes, tmp_path):
    done = satdet(
        "train", "yolov8s", "--data", scenes, "--home", tmp_path, *making.QUICK, "recipe.lr=1e30", "workers=2", expect=1
    )
    assert done.stderr.splitlines()[-1].startswith("Error: The loss or the weights became NaN")


def test_the_ui_names_a_damaged_store_and_leaves_it(demo, tmp_path):
    shutil.copytree(demo.run, tmp_path / "runs/a")
    store = making.write(tmp_path / "mlflow.db", cut := (demo.home / "mlflow.db").read_bytes()[:50_000])
    [message] = satdet("ui", "--home", tmp_path, "--port", free_port(), expect=2).stderr.splitlines()
    assert str(store) in message and "move it away" in message and store.read_bytes() == cut


def test_a_temporary_folder_that_ray_cannot_use_is_named(dataset, tmp_path):
    (folder := tmp_path / ("long" * 30)).mkdir()
    arguments = ["train", "dcff", "--data", dataset.uri, "--home", tmp_path, *making.QUICK, "workers=2"]
    assert "Set TMPDIR" in satdet(*arguments, env=os.environ | {"TMPDIR": str(folder)}, expect=1).stderr


def test_users_text_stays_text(tmp_path):
    making.picture(tmp_path / "source/a.png"), making.write(tmp_path / "source/a.txt", "0 0.5 0.5 0.2 0.2")
    making.write(tmp_path / "source/classes.txt", "[/bold]:ship:\x1b[2J")
    assert "[/bold]:ship:?[2J" in satdet("prepare", tmp_path / "source", "--out", tmp_path / "out").stdout


def test_prepare_prints_its_counts(scenes, tmp_path):
    summary = satdet_json("prepare", scenes, "--out", "set", "data.tile=96", cwd=tmp_path)
    assert (summary["dataset"], summary["classes"], summary["dropped"]) == (str(tmp_path / "set"), CLASSES, {})
    assert (summary["splits"]["val"]["scenes"], summary["splits"]["val"]["chips"]) == (5, 20)
    assert Image.open(tmp_path / "set/contact_sheet.png").width > 1000


def test_the_version_is_the_changelogs_newest():
    name, version = satdet("--version").stdout.split()
    assert name == "satdet" and (Path(__file__).parents[3] / "CHANGELOG.md").read_text().split()[3] == version


def test_models_lists_sizes():
    listed = {model["name"]: model for model in satdet_json("models")}
    assert len(listed) == 14 and {"dcat", "dcff", "mask_rcnn"} <= set(listed)
    assert listed["yolov8s"]["gflops"] == pytest.approx(28.4, abs=0.05) and listed["yolov5s"]["parameters"] == 7_018_216


def test_score_equals_pycocotools(tmp_path):
    truths, found, crowds = noisy_results(0)
    contents = coco_files(truths, found, "abc", crowds)
    files = [making.write(tmp_path / f"{n}.json", "\ufeff" + json.dumps(content)) for n, content in enumerate(contents)]
    metrics = satdet_json("score", *files)["metrics"]
    assert (metrics["map50"], metrics["map75"], metrics["map50_95"]) == pytest.approx(
        pycocotools_figures(*contents), abs=1e-9
    )
    assert "is not a COCO truth file" in satdet("score", *reversed(files), expect=2).stderr
    making.write(files[1], json.dumps([contents[1][0] | {"image_id": 99}]))
    assert "uses image_id 99" in satdet("score", *files, expect=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train dcff --data nowhere", "nowhere does not exist"),
        ("train dcff --data . recipe.epoch=1", "Did you mean recipe.epochs?"),
        ("train dcff --data . --epochs 3", "Write recipe.epochs=VALUE"),
        ("submit train dcff --data s3://b/d --workers=4", "Write workers=VALUE"),
        ("train dcff --data . --in-process workers=2", "--in-process runs one worker"),
        ("train yolov8n --data .", "Use yolov8s model.scale=n"),
        ("sweep dcat_modules --data . seeds=3", "valid list, such as [2,3]"),
        ("predict a.png a.png --out a.png/found.csv", "Not a directory. Check the location"),
        ("prepare . --out set seed=1", "seed is not a setting of this command"),
        ("predict a.png a.png --out found.csv", "not a satdet weights file"),
        ("predict a.png a.png --out a.png", "--out must end in .geojson, .csv, .json"),
        ("sweep dcat_modules --data . model.mdrc=c3", "model.mdrc is what dcat_modules varies"),
        ("report .", "is not a sweep"),
        ("submit train dcff --data s3://b/d recipe.epoch=1", "Did you mean recipe.epochs?"),
        ("submit train dcff --data scenes", "scenes is on this machine"),
        ("submit train dcff --data s3://key:secret@b/d", "must not hold a user name or password"),
        ("ui", "has no runs"),
    ],
)
def test_a_mistake_exits_2_with_one_line(tmp_path, arguments, message):
    making.picture(tmp_path / "a.png")
    done = satdet(*arguments.split(), cwd=tmp_path, expect=2)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1 and not done.stdout
    assert [path.name for path in Path(tmp_path).iterdir()] == ["a.png"]


@pytest.mark.drill
def test_with_ray_address_preparation_and_training_run_on_that_cluster(scenes, dataset, tmp_path):
    script = (
        "import sys; from ray_jobs.cluster.connection import connection, ray\n"
        "with connection(): print(ray.get_runtime_context().gcs_address, flush=True); sys.stdin.read()"
    )
    environment = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_AUTH_MODE": "token"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as cluster:
        environment |= {"RAY_ADDRESS": cluster.stdout.readline().strip(), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        arguments = ["train", "yolov8s", "--data", scenes, "--home", tmp_path, *making.QUICK]
        outcome = satdet_json(*arguments, env=environment)
        refusal = satdet(*arguments, "recipe.batch=999", "workers=999", env=environment, expect=2)
    assert Dataset.find(str(next((tmp_path / "datasets").iterdir()))).fingerprint == dataset.fingerprint
    assert Predictor.load(outcome["weights"]).classes == CLASSES
    assert "workers=999 needs a core each" in refusal.stderr
