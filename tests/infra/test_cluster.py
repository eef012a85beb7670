"""Jobs on a real stack: two Ray nodes, MLflow on PostgreSQL, and SeaweedFS."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import s3fs

import satdet
from data_io import storage
from data_io.synthetic.ground import write_ground_scenes
from detectors.errors import InputError
from infra.services import Stack, program
from ray_jobs.prediction.predictor import Predictor
from ray_jobs.store.home import Home
from ray_jobs.store.provenance import commit
from ray_jobs.store.runs import Description, Result, Run
from ray_jobs.tracking import Tracker
from tests import making
from tests.processes import addresses, is_loopback
from tests.ray_jobs.training.test_parts import GAIN

ROOT = Path(__file__).parents[2]
DATA = "s3://satdet/scenes"


@pytest.fixture(scope="module")
def stack():
    try:
        program("weed"), program("postgres")
    except InputError as error:
        pytest.skip(str(error))
    # Not under pytest's folder, which PostgreSQL's user cannot enter when the tests run as root.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        os.chmod(folder, 0o711)
        stack = Stack(Path(folder), nodes=2, cores=2, usual_ports=False)
        stack.up()
        try:
            for name, value in stack.environment.items():
                patch.setenv(name, value)
            patch.delenv("RAY_AUTH_TOKEN", raising=False)
            s3fs.S3FileSystem.clear_instance_cache()
            write_ground_scenes(DATA, train=8, val=3, side=128)
            yield stack
        finally:
            stack.down()


def ray_job(*arguments):
    command = [
        Path(sys.executable).with_name("ray"),
        "job",
        "submit",
        "--working-dir",
        ".",
        "--",
        "python",
        "-m",
        "ray_jobs",
    ]
    done = subprocess.run([*command, *arguments, "--json"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"')))


@pytest.fixture(scope="module")
def trained(stack):
    return ray_job("train", "dcff", "--data", DATA, *making.QUICK, "workers=4")


def test_a_four_worker_job_leaves_its_run_in_s3_and_mlflow(trained):
    run, client = Run(trained["run"]), Tracker(Home.at()).client
    assert run.uri.startswith("s3://satdet/home/runs/") and Predictor.load(run.weights).classes[0] == "vehicle"
    assert run.read(Description).commit == "unknown", "the uploaded code ran, and not the checkout"
    view = client.get_run(trained["mlflow_run_id"])
    assert (view.info.status, view.data.params["workers"]) == ("FINISHED", "4")
    assert view.data.metrics["result/map50"] == run.read(Result).metrics.map50
    assert "weights.safetensors" in {file.path for file in client.list_artifacts(view.info.run_id)}


def test_a_layer_in_the_users_file_goes_through_a_sweep_job_and_then_predicts(stack, tmp_path):
    making.write(tmp_path / "mine.py", GAIN)
    making.write(
        tmp_path / "gain.yaml", "imports: [mine.py]\nmodel: yolov5s\ngrid: {model.attention: [gain]}\nseeds: [0, 1]"
    )
    outcome = making.satdet_json("submit", "sweep", "gain.yaml", "--data", DATA, *making.QUICK, cwd=tmp_path)
    assert [(trial["seed"], trial["status"]) for trial in outcome["trials"]] == [(0, "done"), (1, "done")]
    assert "| attention=gain | 2 |" in storage.read_text(f"{outcome['sweep']}/report.md")
    tracker = Tracker(Home.at())
    children = tracker.client.search_runs([tracker.experiment], "tags.sweep = 'gain'")
    [parent] = {child.data.tags["mlflow.parentRunId"] for child in children}
    assert len(children) == 2 and "seeds.png" in {file.path for file in tracker.client.list_artifacts(parent)}
    assert re.search(r"attention=gain +2 +\d", tracker.client.get_run(parent).data.tags["mlflow.note.content"])
    assert not storage.list_files("s3://satdet/home/scratch")
    model = satdet.load(outcome["trials"][1]["run"], imports=[tmp_path / "mine.py"])
    assert len(model.predict(f"{DATA}/images/val/synthetic_val_000.png", confidence=0)) > 0


def test_an_archive_spreads_over_the_cluster_and_a_bad_file_sets_the_exit_code(trained):
    storage.write_bytes(
        "s3://satdet/inbox/cut.png", storage.read_bytes(f"{DATA}/images/val/synthetic_val_000.png")[:99]
    )
    arguments = ["predict", trained["run"], f"{DATA}/images/val/*.png", "s3://satdet/inbox", "--confidence", 0.001]
    done = making.satdet("submit", *arguments, "--out", "s3://satdet/found.csv", "--json", expect=1)
    summary = json.loads(done.stdout)
    assert (summary["scenes"], list(summary["failed"])) == (3, ["s3://satdet/inbox/cut.png"])
    assert len(storage.read_text("s3://satdet/found.csv").splitlines()) == 1 + summary["detections"] > 1


@pytest.mark.drill
def test_submit_sends_the_users_files_and_the_commit(stack, tmp_path):
    making.write(tmp_path / "my model.yaml", "family: yolov5\nscale: n\n"), making.write(tmp_path / ".env", "KEY=1")
    making.write(tmp_path / "short.yaml", "recipe: {epochs: 1, batch: 4}")
    outcome = making.satdet_json("submit", "train", "my model.yaml", "--data", DATA, "recipe=short.yaml", cwd=tmp_path)
    description = Run(outcome["run"]).read(Description)
    assert (description.parameters["model"], description.parameters["recipe.epochs"]) == ("my model", 1)
    assert description.commit == commit()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"--data {DATA} --home s3://missing/home", "The bucket s3://missing does not exist"),
        (f"--data {DATA} workers=5", "workers=5 needs a core each, and there are 4"),
    ],
)
def test_a_job_that_cannot_work_is_refused_with_code_2(stack, arguments, message):
    assert message in making.satdet("submit", "train", "dcff", *arguments.split(), expect=2).stdout


@pytest.mark.drill
def test_the_doctor_checks_every_node(stack):
    checks = making.satdet_json("submit", "doctor", "--data", DATA)
    assert all(check["passed"] for check in checks), checks
    counts = Counter(check["check"] for check in checks)
    assert counts == dict.fromkeys(("versions", "step", "storage", "data"), 2) | dict.fromkeys(
        ("MLflow", "workers", "all-reduce"), 1
    )
    assert checks[-1]["detail"] == "2 workers, with gloo"


def test_nothing_holds_a_secret_or_listens_beyond_loopback(stack, trained):
    listed = subprocess.check_output([Path(sys.executable).with_name("ray"), "job", "list"])
    tracker = Tracker(Home.at())
    held = [listed, str(tracker.client.search_runs([tracker.experiment])).encode()]
    held += [storage.read_bytes(file.uri) for file in storage.list_files(trained["run"])]
    held += [(stack.folder / f"{name}.log").read_bytes() for name in ("ray", "mlflow")]
    assert b"ray_jobs train dcff" in listed
    assert not [name for name, secret in stack.secrets.items() if any(secret.encode() in data for data in held)]
    assert all(
        is_loopback(each) for name in ("ray", "mlflow", "postgres", "s3") for each in addresses(stack.process(name))
    )
    assert (stack.folder / "env.sh").stat().st_mode & 0o077 == 0
