"""Whole runs in one process."""

import gzip
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
from alembic.operations import Operations
from PIL import Image

from data_io.synthetic.granules import write_labelled_granules
from detectors.checkpoint import Checkpoint
from detectors.errors import InputError, RunError
from detectors.training.learner import Learner
from detectors.training.trainer import Trainer
from infra.services import wait_until
from ray_jobs.experiment import load_experiment
from ray_jobs.prediction.evaluation import evaluate
from ray_jobs.prediction.predictor import Predictor, load_weights
from ray_jobs.store.home import Home
from ray_jobs.store.lease import LeaseLostError
from ray_jobs.store.runs import Description, History, Owner, Result, Run
from ray_jobs.tracking import Tracker
from ray_jobs.train import train
from ray_jobs.training import checkpoint_writer
from ray_jobs.training.checkpoint_writer import CheckpointWriter
from ray_jobs.training.plan import Plan
from ray_jobs.training.planner import open_planner
from ray_jobs.training.profiling import Profile
from ray_jobs.training.worker import train_rank
from tests import making


def run(data, home, *settings, model="yolov8s", track=True):
    return train(load_experiment(model, [*making.QUICK, *settings]), data, home, in_process=True, track=track)


def mlflow_runs(home):
    tracker = Tracker(Home.at(home))
    return tracker.client, tracker.client.search_runs([tracker.experiment])


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("a home, 100% odd?")


def test_mlflow_shows_the_values_that_were_used(scenes, shared_home):
    outcome = run(scenes, shared_home, "recipe.lr=0.002", "recipe.hold=0.9", "seed=7")
    client, _ = mlflow_runs(shared_home)
    data, history = client.get_run(outcome.mlflow_run_id).data, Run(outcome.run).read(History).epochs
    assert (data.params["recipe.lr"], data.params["seed"], len(data.tags["satdet.fingerprint"])) == ("0.002", "7", 16)
    assert [(entry.step, entry.value) for entry in client.get_metric_history(outcome.mlflow_run_id, "lr")] == [
        (1, 0.002),
        (2, 0.002),
    ]
    assert data.metrics["loss/box"] == history[-1].losses["box"] and data.metrics["images_per_second"] > 0
    assert data.metrics["result/map50"] == outcome.metrics.map50 and "val_map50/ship" in data.metrics
    assert {file.path for file in client.list_artifacts(outcome.mlflow_run_id)} == {
        "MLmodel",
        "requirements.txt",
        "weights.safetensors",
        "predictions.png",
    }
    assert "mlflow.source.git.commit" in data.tags
    assert (shared_home / "mlflow.db").is_file()


def test_the_same_command_returns_the_finished_run_and_another_setting_never_does(scenes, shared_home):
    first = run(scenes, shared_home)
    written = Path(first.weights).stat().st_mtime_ns
    again, other = run(scenes, shared_home), run(scenes, shared_home, "recipe.lr=0.001")
    assert (first.resumed_from_epoch, again.resumed_from_epoch, other.resumed_from_epoch) == (0, 2, 0)
    assert (again.run, again.mlflow_run_id, again.metrics) == (first.run, first.mlflow_run_id, first.metrics)
    assert Path(first.weights).stat().st_mtime_ns == written
    assert other.mlflow_run_id != first.mlflow_run_id and not making.same_bytes(other.weights, first.weights)


@pytest.mark.parametrize(
    ("ending", "code"),
    [(signal.SIGKILL, -9), (signal.SIGTERM, 143), pytest.param(signal.SIGINT, 130, marks=pytest.mark.drill)],
)
def test_a_killed_run_resumes_to_identical_weights_in_one_mlflow_run(scenes, shared_home, tmp_path, ending, code):
    settings = [*making.QUICK, "recipe.epochs=12", "recipe.crop=96"]
    arguments = ["train", "yolov8s", "--data", scenes, "--home", tmp_path / "broken", "--in-process", *settings]
    with subprocess.Popen([*making.COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: list(tmp_path.glob("broken/runs/*/checkpoint.safetensors")))
        process.send_signal(ending)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == code
    [log] = tmp_path.glob("broken/runs/*/logs/rank-0.log")
    assert ending != signal.SIGTERM or "Saved on notice" in log.read_text()
    resumed = making.satdet_json(*arguments)
    assert 0 < resumed["resumed_from_epoch"] < 12
    assert making.same_bytes(resumed["weights"], run(scenes, shared_home, *settings, track=False).weights)
    client, [view] = mlflow_runs(tmp_path / "broken")
    assert view.info.status == "FINISHED"
    assert [entry.step for entry in client.get_metric_history(view.info.run_id, "val/map50")] == list(range(1, 13))


@pytest.mark.parametrize(("model", "epoch", "steps"), [("swin", 0, 1), ("yolov8s", 2, 1)])
def test_a_long_epoch_is_saved_by_the_clock_and_resumes_exactly(
    scenes, shared_home, tmp_path, monkeypatch, model, epoch, steps
):
    """Swin draws random numbers. The last epoch is on whole chips."""
    settings, save = ("recipe.crop=96", f"recipe.epochs={epoch + 1}"), CheckpointWriter.save

    def stopping(writer):
        save(writer).result()
        last = Checkpoint.from_bytes(Path(writer._run.checkpoint).read_bytes(), "file")
        if last.unfinished and (len(last.history), last.unfinished.steps) == (epoch, steps):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint_writer, "CHECKPOINT_SECONDS", 0)
        patch.setattr(CheckpointWriter, "save", stopping)
        run(scenes, tmp_path, *settings, model=model, track=False)
    resumed, unbroken = (run(scenes, home, *settings, model=model, track=False) for home in (tmp_path, shared_home))
    assert making.same_bytes(resumed.weights, unbroken.weights)
    first, second = ([record.losses for record in Run(each.run).read(History).epochs] for each in (resumed, unbroken))
    assert first == second


def test_a_loss_that_turns_nan_fails_the_run_and_keeps_the_last_good_checkpoint(scenes, tmp_path, monkeypatch):
    step, numbers = Learner.step, itertools.count(1)

    def poisoned(learner, *arguments):
        if next(numbers) == 10:  # the second epoch's very last step
            next(learner.model.parameters()).data.fill_(float("nan"))
        return step(learner, *arguments)

    monkeypatch.setattr(Learner, "step", poisoned)
    with pytest.raises(RunError, match=r"NaN or infinite in epoch 2\. The checkpoint of epoch 1 is kept"):
        run(scenes, tmp_path)
    [folder] = Home.at(tmp_path).runs()
    checkpoint = Checkpoint.from_bytes(Path(folder.checkpoint).read_bytes(), "file")
    assert len(checkpoint.history) == 1 and all(t.isfinite().all() for t in checkpoint.groups["model"].values())
    assert folder.read(Result) is None and mlflow_runs(tmp_path)[1][0].info.status == "FAILED"


def test_training_goes_on_without_mlflow_and_is_filled_in_later(scenes, shared_home, monkeypatch, capsys):
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert run(scenes, shared_home, "seed=3").mlflow_run_id is None
    assert capsys.readouterr().err.count("MLflow is not recording") == 1
    run_id = run(scenes, shared_home, "seed=3").mlflow_run_id
    assert len(mlflow_runs(shared_home)[0].get_metric_history(run_id, "loss/box")) == 2


def test_granules_train_as_they_are_and_report_on_the_test_split(tmp_path):
    write_labelled_granules(str(tmp_path / "granules"), 16, 208, 256)
    outcome = run(
        tmp_path / "granules", tmp_path / "home", "recipe=paper", "data.resize=128", model="dcat", track=False
    )
    predictor = Predictor.load(outcome.run)
    assert (outcome.split, predictor.header.bands, predictor.classes) == ("test", 1, ["gw", "noise"])
    assert (predictor.preprocessing.stretch.kind, predictor.preprocessing.scale) == ("viirs", 0.5)
    assert predictor.header.spec.anchors is not None


def test_one_run_started_twice_at_once_is_trained_whole_and_shows_once(scenes, tmp_path):
    settings = [*making.QUICK, "recipe.epochs=12"]
    command = [*making.COMMAND, "train", "yolov8s", "--data", scenes, "--home", str(tmp_path), "--json", *settings]
    alone = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "stdout": subprocess.PIPE}
    twins = [subprocess.Popen(command, **alone) for _ in range(2)]
    first, second = (json.loads(twin.communicate()[0]) for twin in twins)
    assert first["metrics"] == second["metrics"] == Run(first["run"]).read(History).epochs[11].metrics.model_dump()
    client, [view] = mlflow_runs(tmp_path)
    assert [entry.step for entry in client.get_metric_history(view.info.run_id, "lr")] == list(range(1, 13))


def test_workers_stop_when_another_command_takes_their_run(scenes, tmp_path):
    with open_planner(scenes, tmp_path) as planner:
        planned = planner.plan(load_experiment("yolov8s", making.QUICK))
    planned.run.write(Owner(token="theirs", beat=1))
    with pytest.raises(LeaseLostError):
        train_rank(planned.plan, planned.run, 1, "ours")
    assert {path.name for path in Path(planned.run.uri).iterdir()} == {"owner.json", "logs"}


def test_fine_tuning_starts_from_weights_with_other_bands_and_classes(scenes, shared_home, tmp_path):
    earlier = run(scenes, shared_home)
    write_labelled_granules(str(tmp_path / "granules"), 4, 96, 128)
    tuned = run(tmp_path / "granules", tmp_path, f"init={earlier.run}", "recipe.lr=1e-9", track=False)
    before, after = (load_weights(each.weights).model.state_dict() for each in (earlier, tuned))
    stem, inner, classes = (
        "backbone.stages.0.0.conv.weight",
        "neck.top_down.0.mix.conv.weight",
        "head.class_branches.0.2.bias",
    )
    assert after[stem].allclose(before[stem].sum(1, keepdim=True), atol=1e-6) and after[inner].allclose(
        before[inner], atol=1e-6
    )
    assert (len(before[classes]), len(after[classes])) == (3, 2)
    with pytest.raises(InputError, match=r"another architecture.* pass model\.context=none"):
        run(scenes, shared_home, f"init={earlier.weights}", "model.context=bottlenecks")
    with pytest.raises(InputError, match="sync_norm has no effect"):
        run(scenes, shared_home, "sync_norm=true")


def test_a_run_that_other_code_started_resumes_by_its_name(scenes, tmp_path, monkeypatch):
    unbroken = run(scenes, tmp_path / "unbroken", track=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Plan, "name", lambda _: "earlier")
        patch.setattr(Trainer, "epochs", stopping_after_one(Trainer.epochs))
        run(scenes, tmp_path, track=False)
    earlier = Home.at(tmp_path).run("earlier")
    description = earlier.read(Description)
    del description.parameters["recipe.full_size_batch"]  # as 0.3.0 recorded it
    earlier.write(description)

    def resume(*settings, name="earlier", data=scenes):
        experiment = load_experiment("yolov8s", [*making.QUICK, *settings])
        return train(experiment, data, tmp_path, in_process=True, track=False, resume=name)

    with pytest.raises(InputError, match=r"add recipe\.epochs=2 'recipe\.zoom=\[0\.75,1\.3\]' recipe\.flips=all$"):
        resume("recipe.epochs=3", "recipe.zoom=[1,1]", "recipe.flips=none")
    with pytest.raises(InputError, match="learned from other data"):
        resume("data.tile=96")
    with pytest.raises(InputError, match="There is no run"):
        resume(name="missing")
    resumed = resume(name=earlier.uri)
    assert (resumed.run, resumed.resumed_from_epoch) == (earlier.uri, 1)
    assert making.same_bytes(resumed.weights, unbroken.weights)


@pytest.mark.parametrize("damaged", ["checkpoint", "checkpoint*", "weights", "result", "description"])
def test_a_damaged_file_of_a_run_is_made_good(scenes, shared_home, tmp_path, monkeypatch, damaged):
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        if damaged.startswith("checkpoint"):
            patch.setattr(
                CheckpointWriter,
                "save",
                lambda self, save=CheckpointWriter.save: save(self).result(),
            )
            patch.setattr(Trainer, "conclude", Mock(side_effect=KeyboardInterrupt))
        run(scenes, tmp_path, track=False)
    for path in tmp_path.glob(f"runs/*/{damaged}.*"):
        making.zero_the_tail(path)
    again = run(scenes, tmp_path, track=False)
    assert making.same_bytes(again.weights, run(scenes, shared_home, track=False).weights)
    assert again.resumed_from_epoch == {"checkpoint": 1, "checkpoint*": 0}.get(damaged, 2)
    assert Run(again.run).read(Description) and not Path(Run(again.run).earlier_checkpoint).exists()


def test_scenes_that_weights_learned_are_left_out_of_a_score_and_counted(scenes, shared_home, tmp_path):
    earlier, root = run(scenes, shared_home, track=False), Path(shutil.copytree(Path(scenes).parent, tmp_path / "new"))
    for number, path in enumerate(sorted(root.glob("images/train/*"))[:2]):
        Image.open(path).save(root / f"images/val/{number}.jpg", quality=95), path.unlink()
        (root / f"labels/train/{path.stem}.txt").rename(root / f"labels/val/{number}.txt")
    tuned = run(root, tmp_path, f"init={earlier.run}", track=False)
    scores = [evaluate([weights], root, home=tmp_path) for weights in (earlier.run, tuned.run)]
    assert tuned.seen_scenes == 2 and [(each.scenes, each.seen) for each in scores] == [(5, 2)] * 2
    assert scores[0].metrics == evaluate([earlier.run], scenes, home=tmp_path).metrics
    assert evaluate([earlier.run], scenes, "train", home=tmp_path).scenes == 8
    for path in root.glob("images/val/*.png"):
        path.unlink()
    with pytest.raises(InputError, match="trained on every scene of the val split"):
        evaluate([earlier.run], root, home=tmp_path)
    with pytest.raises(InputError, match="trained on every labelled validation scene"):
        run(root, tmp_path, f"init={earlier.run}", track=False)


def stopping_after_one(epochs):
    def stopping(trainer):
        yield next(epochs(trainer))
        raise KeyboardInterrupt

    return stopping


def test_a_profile_says_where_the_time_goes_and_changes_no_weight(scenes, tmp_path, capsys):
    experiment = load_experiment("yolov5s", [*making.QUICK, "recipe.crop=64"])
    plain, profiled = (
        train(experiment, scenes, tmp_path / str(each), in_process=True, track=False, profile=each)
        for each in (False, True)
    )
    assert making.same_bytes(plain.weights, profiled.weights)
    profile = Run(profiled.run).read(Profile)
    assert [(phase.images, phase.side) for phase in profile.phases] == [(4, 64), (4, 128)]
    for phase in profile.phases:
        times, events = phase.times, json.loads(gzip.decompress(Path(phase.trace).read_bytes()))["traceEvents"]
        assert min(times.waiting, times.host, times.device, phase.gflops) > 0
        assert sum(times.parts.values()) == pytest.approx(times.host + times.device, rel=0.2)
        assert {"waiting for data", "backward", "aten::convolution"} <= {event.get("name") for event in events}
    assert "A step on 4 images of 64 px takes" in capsys.readouterr().err


def test_a_data_setting_cannot_change_a_prepared_data_set(dataset, tmp_path):
    with pytest.raises(InputError, match=r"data\.tile has no effect on a prepared data set"):
        run(dataset.uri, tmp_path, "data.tile=64")


def test_the_benchmark_runs_with_no_ray_mlflow_or_rasterio():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'mlflow', 'rasterio', 'ijson', 's3fs', 'typer']))\n"
        "from benchmarks.training import main; main()"
    )
    arguments = ["--side", "64", "--steps", "1", "model.scale=n", "recipe.epochs=1"]
    output = subprocess.check_output(
        [sys.executable, "-c", script, *arguments], cwd=Path(__file__).parents[3], text=True
    )
    assert output.count("images/s") == 9 and "synthetic scenes" in output


def test_an_interruption_while_mlflow_makes_its_tables_leaves_a_store_that_opens(tmp_path, monkeypatch):
    create_table = Operations.create_table

    def interrupted(*arguments, **options):
        create_table(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Operations, "create_table", interrupted)
        Tracker(Home.at(tmp_path))
    assert not (tmp_path / "mlflow.db").exists()
    assert Tracker(Home.at(tmp_path)).client.get_experiment_by_name("satdet")
