"""A run can be named, listed, resumed and repeated from what it recorded."""

import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import satdet
from detectors.errors import InputError
from detectors.training.trainer import Trainer
from ray_jobs.commands.cli import app
from ray_jobs.experiment import load_experiment
from ray_jobs.store.lease import Lease
from ray_jobs.store.runs import Description, Owner, Result, Run
from ray_jobs.sweeps.definition import load_sweep
from ray_jobs.tracking import MAX_NOTE, _code_block
from ray_jobs.training.planner import open_planner
from tests import making
from tests.ray_jobs.training.test_train import mlflow_runs, run, stopping_after_one

ONE = "recipe.epochs=1"


def planned_by(arguments):
    """The folder of the run that these arguments of `satdet train` name."""
    model, *rest = arguments
    data, home = (rest[rest.index(option) + 1] for option in ("--data", "--home"))
    experiment = load_experiment(model, [each for each in rest if "=" in each])
    with open_planner(data, home) as planner:
        return planner.plan(experiment).named(again=False).run.uri


def test_a_runs_page_gives_its_command_and_settings_and_both_name_the_same_run(scenes, tmp_path):
    first = run(scenes, tmp_path, ONE, track=False)
    model = making.write(tmp_path / "mine.yaml", "family: yolov8\nscale: n")
    recipe = making.write(tmp_path / "short.yaml", "recipe: {crop: none}\ndata: {overlap: 0.2}")
    classes = "data.classes={small things: [vehicle, ship], 'no': [airplane]}"
    tuned = run(scenes, tmp_path, ONE, f"init={first.run}", f"recipe={recipe}", classes, model=str(model))
    model.unlink(), recipe.unlink()
    client, [view] = mlflow_runs(tmp_path)
    _, _, *arguments = shlex.split(view.data.tags["mlflow.note.content"])
    assert planned_by(arguments) == tuned.run and f"init={first.weights}" in arguments and len(arguments) < 16
    parameters = dict(view.data.params)
    assert {"data.labels", "data.overlap", "data.stretch"} <= parameters.keys() and "None" not in parameters.values()
    del parameters["model"]
    settings = [f"{key}={value}" for key, value in parameters.items()]
    assert planned_by(["yolov8s", *settings, "--data", scenes, "--home", str(tmp_path)]) == tuned.run
    [source] = client.get_run(view.info.run_id).inputs.dataset_inputs
    assert source.dataset.name == Path(scenes).parent.name and view.data.tags["mlflow.source.name"] == "satdet train"


@pytest.mark.parametrize("sweep", ["dcat_modules", "dcff_comparison", "fast_ablation"])
def test_every_trial_of_a_sweep_records_a_command_that_names_it(scenes, tmp_path, sweep):
    with open_planner(scenes, tmp_path) as planner:
        for variant in load_sweep(sweep, ["model.scale=n"]).variants:
            (trial := planner.plan(variant.with_seed(3))).describe()
            assert planned_by(trial.run.read(Description).arguments) == trial.run.uri


def test_a_name_holds_one_run_and_again_trains_beside_it(scenes, tmp_path):
    def train(*settings, **options):
        return satdet.train(
            "yolov8s", scenes, *making.QUICK, *settings, epochs=1, name="try", home=tmp_path, in_process=True, **options
        )

    first = train()
    assert first.run == str(tmp_path / "runs/try") and train().resumed_from_epoch == 1
    with pytest.raises(InputError, match="named try has other settings"):
        train("seed=1")
    again = train(again=True)
    assert (Path(again.run).name, again.resumed_from_epoch) == ("try-2", 0) and making.same_bytes(
        first.weights, again.weights
    )
    assert {view.info.run_name for view in mlflow_runs(tmp_path)[1]} == {"try", "try-2"}


def test_a_stopped_run_is_listed_beside_an_old_one_and_resumes_by_its_name_alone(scenes, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "stored/run-1", tmp_path / "runs/old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "epochs", stopping_after_one(Trainer.epochs))
        run(scenes, tmp_path, "seed=4", track=False)
    listed = {each.state: each for each in satdet.runs(tmp_path)}
    assert (listed["done"].name, listed["stopped"].epochs) == ("old", 1)
    assert (
        CliRunner().invoke(app, ["train", "--resume", listed["stopped"].name, "--home", str(tmp_path)]).exit_code == 0
    )
    assert Run(listed["stopped"].run).is_done() and len(satdet.runs(tmp_path)) == 2
    assert f"{listed['done'].metrics.map50:.3f}" in CliRunner().invoke(app, ["runs", "--home", str(tmp_path)]).output


def test_a_run_is_running_only_while_its_heartbeat_moves(tmp_path):
    stored = Run(shutil.copytree(Path(__file__).parents[2] / "stored/run-1", f"{tmp_path}/runs/a"))
    stored.remove(Result), stored.write(Owner(token="killed", beat=1))
    assert [each.state for each in satdet.runs(tmp_path)] == ["stopped"]
    stored.remove(Owner)
    lease, states = Lease(stored), []
    lease.run_until_done(lambda _: states.extend(each.state for each in satdet.runs(tmp_path)) or lease.release())
    assert states == ["running"]


def test_a_description_that_is_too_long_for_mlflow_ends_with_a_notice():
    text = _code_block("a row\n" * 5000, "There is more.")
    assert len(text) <= MAX_NOTE and text.endswith("    a row\n\nThere is more.")
