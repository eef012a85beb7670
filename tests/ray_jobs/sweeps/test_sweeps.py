import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detectors.errors import DeviceMemoryError, InputError, RunError
from detectors.hardware import Hardware
from ray_jobs.cluster.resources import Machines
from ray_jobs.experiment import bundled, load_experiment
from ray_jobs.store.home import Home
from ray_jobs.store.runs import Folder, History, Result, Run
from ray_jobs.sweeps import sharing
from ray_jobs.sweeps.definition import load_sweep
from ray_jobs.sweeps.driver import run_sweep
from ray_jobs.sweeps.placing import describe_placement, trial_placement
from ray_jobs.sweeps.records import read_probes
from ray_jobs.sweeps.reports import formats
from ray_jobs.sweeps.reports.files import write_report
from ray_jobs.sweeps.reports.rows import Difference, Spread, read_rows
from ray_jobs.sweeps.reports.tables import Table
from ray_jobs.tracking import Tracker
from ray_jobs.training.planner import Planned
from tests import making
from tests.making import satdet, satdet_json
from tests.ray_jobs.test_experiment import plan

ODD_NAME = "=a|b_$1 [x]"


def sweep_file(folder, text):
    return str(making.write(folder / "mine.yaml", text))


def test_the_bundled_sweeps_hold_every_model_of_both_papers():
    sweeps = {name: load_sweep(name) for name in bundled("sweeps")}
    specs = {name: {variant.experiment.model for variant in sweep.variants} for name, sweep in sweeps.items()}
    dcat = specs["dcat_modules"] | specs["dcat_placement"] | specs["dcat_dilations"]
    assert len({spec for spec in dcat if spec.mdrc != "after_conv"}) == 17
    assert (len(specs["dcff_ablation"]), len(specs["dcff_comparison"])) == (8, 13)
    assert {load_experiment(name).model for name in bundled("models")} <= dcat | specs["dcff_comparison"]
    for sweep in sweeps.values():
        assert not sweep.file.paper or set(sweep.file.paper.figures) <= {variant.name for variant in sweep.variants}


def test_a_grid_drops_keys_that_a_cell_has_no_use_for(tmp_path):
    making.write(tmp_path / "models/base.yaml", "family: yolov5")
    text = (
        "model: models/base.yaml\ngrid:\n  model.mdrc: [none, conv]\n  model: {dilations: [2, [2, 4]]}\nseeds: [3, 4]"
    )
    sweep = load_sweep(sweep_file(tmp_path, text), ["recipe.epochs=7"])
    assert [variant.name for variant in sweep.variants] == [
        "mdrc=none",
        "mdrc=conv dilations=2",
        "mdrc=conv dilations=[2,4]",
    ]
    last = sweep.variants[-1].experiment
    assert (last.model.dilations, last.recipe.epochs, last.workers, sweep.file.seeds) == ((2, 4), 7, None, [3, 4])


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("model: dcat\ngrid: {recipe.lrr: [1]}", [], r"Did you mean recipe\.lr\?"),
        ("model: dcat\ngrid: {recipe.lr: [0.1, -1]}", [], r"lr=-1: .*recipe\.lr"),
        ("model: dcff\ngrid: {model.dilations: [2, 3]}", [], "has no effect on any variant"),
        ("model: dcat\ngrid: {recipe.lr: [0.1], recipe.lr: [0.2]}", [], r"recipe\.lr is written twice"),
        ("model: dcat\ngrid: {recipe.lr: [0.1], recipe: {lr: [0.2]}}", [], r"recipe\.lr is written twice"),
        ("model: dcat\ngrid: {recipe.lr: [0.1]}\nvariants: {slow: {recipe.lr: 0.001}}", [], "variant slow sets it too"),
        ("model: dcat\ngrids: {}", [], "grids: Extra inputs"),
        ("grid: {recipe.lr: [0.1]}", [], "names no model"),
        ("model: dcat", ["seeds=[1,1]"], "a seed is given twice"),
        ("model: dcat", ["seed=1"], r"Did you mean seeds\?"),
        ("model: dcat", ["variants=[x]"], "has no variant x. It has: baseline"),
        ("model: dcat", ["search.trials=3"], "is not a search"),
        ("model: dcat\nsearch: {space: {recipe.hold: {uniform: [0, 2]}}}", [], r"recipe\.hold"),
        (
            f"model: dcat\ngrid: {{recipe.epochs: {list(range(1, 99))}, recipe.batch: {list(range(1, 99))}}}",
            [],
            "the limit is",
        ),
    ],
)
def test_the_whole_grid_is_checked_first(tmp_path, text, settings, message):
    with pytest.raises(InputError, match=message):
        load_sweep(sweep_file(tmp_path, text), settings)


@pytest.mark.parametrize(
    ("gpus", "workers", "per_gpu", "trials", "expected"),
    [(4, 4, 1, 50, (12, 1, 2)), (4, 1, 3, 50, (4, 1 / 3, 24)), (0, 2, 1, 500, (1, 0, 48)), (0, 1, 1, 4, (24, 0, 4))],
)
def test_concurrency_follows_from_the_cluster(dataset, gpus, workers, per_gpu, trials, expected):
    machines = Machines((48, 48), (gpus, gpus), Hardware("cuda" if gpus else "cpu", "bfloat16"))
    shape = trial_placement(Planned(None, replace(plan(dataset), workers=workers), None, machines), trials, per_gpu)
    assert (shape.cores, shape.gpus, machines.slots(shape)) == expected


@pytest.mark.parametrize(("trials", "advised"), [(2, False), (8, True), (50, True)])
def test_a_dry_run_says_when_trials_of_one_gpu_would_finish_sooner(dataset, trials, advised):
    machines = Machines((48, 48), (4, 4), Hardware("cuda", "bfloat16"))
    planned = [Planned(None, replace(plan(dataset), workers=4), None, machines)] * trials
    first, *advice = describe_placement(planned, planned, None)
    assert first == f"{trials} trial(s) take 4 workers on one node, each with 1 GPU and 12 core(s). 2 run at once."
    assert bool(advice) == advised


@pytest.mark.parametrize(
    ("cores", "trials", "expected"), [(48, 500, 8), (48, 20, 3), (48, 8, 1), (8, 500, 2), (2, 500, 1)]
)
def test_trials_share_a_gpu_only_with_a_core_each_and_no_gpu_idle(cores, trials, expected):
    assert sharing.most_useful(Machines((cores, cores), (4, 4), Hardware("cuda", "bfloat16")), trials) == expected


def test_the_heaviest_trial_is_measured_and_a_margin_is_left(dataset, monkeypatch):
    batch = "recipe.batch=4", "recipe.full_size_batch=4"
    heavier = [
        plan(dataset, "dcff", *batch, each) for each in ("model.scale=s", "recipe.full_size_batch=8", "data.resize=256")
    ]
    light = plan(dataset, "dcff", *batch)
    assert [sharing.heaviest([light, each, light]) for each in heavier] == heavier
    for share, expected in ((0.1, 8), (0.3, 2), (0.45, 1), (0.99, 1)):
        monkeypatch.setattr(sharing, "memory_share", lambda _, share=share: share)
        assert sharing.fitting(light, 1) == expected


def test_trials_that_run_out_of_memory_on_a_shared_gpu_go_on_alone(dataset, monkeypatch):
    from ray_jobs.sweeps import ray_tune

    machines, calls = Machines((16,), (1,), Hardware("cuda", "bfloat16")), []
    trials = [Planned(None, plan(dataset), Run(f"/runs/{name}"), machines) for name in ("fits", "large", "diverges")]

    def run_group(group, shape, home):
        calls.append(([each.run.name for each in group], shape.gpus))
        return {"large": DeviceMemoryError("full"), "diverges": RunError("NaN")} if shape.gpus < 1 else {}

    monkeypatch.setattr(ray_tune, "_run_group", run_group)
    assert ray_tune.run_trials(trials, trials, None, 2) == {"diverges": "NaN"}
    assert calls == [(["fits", "large", "diverges"], 0.5), (["large"], 1)]


def test_the_interval_is_welchs():
    own, baseline = Spread.of([5, 7, 9]), Spread.of([1, 2, 3])
    assert (own.mean, own.std, own.n) == (7, 2, 3)
    difference, half = Difference.of(own, baseline), 3.2188 * np.sqrt(5 / 3)  # t at 50/17 degrees of freedom
    assert (difference.low, difference.high, difference.within_noise) == (
        pytest.approx(5 - half, abs=0.01),
        pytest.approx(5 + half, abs=0.01),
        False,
    )
    assert Difference.of(Spread.of([9]), baseline).low is None
    assert Difference.of(Spread.of([0, 0]), Spread.of([0, 0])) == Difference(mean=0, low=0, high=0)


def test_users_text_stays_text():
    table = Table("T", ["name"], [["a|b\n<i>*c*</i> ![](http://x)"], [r"[1]\input{x} 5% a_b ~^#&$"]])
    assert r"| a\|b \<i\>\*c\*\</i\> !\[\](http\://x) |" in formats.markdown("t", [table])
    expected = r"{[}1{]}\textbackslash{}input\{x\} 5\% a\_b \textasciitilde{}\textasciicircum{}\#\&\$ \\"
    assert expected in formats.latex("t", [table])


@pytest.fixture(scope="module")
def swept(scenes, tmp_path_factory):
    """Two names for one model, another model, and one that diverges."""
    folder = tmp_path_factory.mktemp("sweep")
    variants = {
        "base": {},
        "same": {"model.upsample": "nearest"},
        ODD_NAME: {"model": "yolov5s"},
        "bad": {"recipe.lr": 1e30},
    }
    file = sweep_file(folder, json.dumps({"model": "yolov8s", "variants": variants, "seeds": [0]}))
    done = satdet("sweep", file, "--data", scenes, "--home", folder, *making.QUICK, "--json", expect=1)
    return file, folder, done


def test_a_failed_trial_is_a_hole_and_stops_no_other(swept):
    _, home, done = swept
    outcome = json.loads(done.stdout)
    assert [trial["status"] for trial in outcome["trials"]] == ["done", "done", "done", "failed"]
    assert "bad seed 0: The loss or the weights became NaN" in done.stderr.splitlines()[-1]
    assert outcome["trials"][0]["run"] == outcome["trials"][1]["run"] and len(Home.at(home).runs()) == 3
    report = Path(outcome["sweep"], "report.md").read_text()
    assert "| bad | 0 of 1 | - |" in report and "| bad | 0 | The loss" in report

    tracker = Tracker(Home.at(home))
    views = {view.info.run_name: view for view in tracker.client.search_runs([tracker.experiment])}
    parent, child = views["mine"], views["same seed 0"]
    assert (parent.info.status, views["bad seed 0"].info.status, child.info.status) == ("FAILED", "FAILED", "FINISHED")
    assert (child.data.tags["mlflow.parentRunId"], child.data.params["variant"]) == (parent.info.run_id, "same")
    assert len(tracker.client.list_artifacts(parent.info.run_id)) == 5
    tracker.close_sweep(parent.info.run_id, "FAILED")
    assert tracker.client.get_run(parent.info.run_id).info.end_time == parent.info.end_time


def test_another_seed_trains_only_what_is_missing_and_the_report_gives_its_spread(swept, scenes):
    file, home, _ = swept
    arguments = [
        "sweep",
        file,
        "--data",
        scenes,
        "--home",
        home,
        *making.QUICK,
        f"variants=[base, '{ODD_NAME}']",
        "seeds=[0,1]",
    ]
    listed = run_sweep(load_sweep(file, arguments[6:]), scenes, home, dry_run=True)
    assert [trial.status for trial in listed.trials] == ["done", "pending"] * 2
    written = Path(Run(listed.trials[0].run).weights).stat().st_mtime_ns
    assert "Difference from base" in satdet(*arguments).stdout
    assert Path(Run(listed.trials[0].run).weights).stat().st_mtime_ns == written

    base, odd = satdet_json("report", listed.sweep)
    values = [Run(trial.run).read(Result).metrics.iou for trial in listed.trials[:2]]
    assert (base["metrics"]["iou"]["mean"], base["metrics"]["iou"]["std"]) == pytest.approx(
        (np.mean(values), np.std(values, ddof=1))
    )
    assert odd["difference"]["map50"]["low"] is not None and odd["fps"] > 0 and odd["cost"]["parameters"] > 1e6
    with open(f"{listed.sweep}/report.csv", newline="") as table:
        assert {row["variant"] for row in csv.DictReader(table)} == {"base", f"'{ODD_NAME}"}
    assert Image.open(f"{listed.sweep}/curves.png").width > 1000
    run_sweep(load_sweep(file, [*arguments[6:-1], "seeds=[1]"]), scenes, home)
    assert [row.seeds for row in read_rows(Folder(listed.sweep))] == [[0, 1]] * 2


def test_beside_the_test_split_the_report_gives_validation_to_choose_by(tmp_path):
    stored = Path(__file__).parents[2] / "stored"
    shutil.copytree(stored / "home-1", tmp_path, dirs_exist_ok=True)
    [epoch] = Run(str(stored / "run-1")).read(History).epochs
    for run in Home.at(tmp_path).runs():
        run.write(run.read(Result).model_copy(update={"split": "test", "epoch": 2}))
        scores = (epoch.metrics.model_copy(update={"map50": map50}) for map50 in (0.1, 0.75, 0.2))
        run.write(History(epochs=[epoch.model_copy(update={"metrics": each}) for each in scores]))
    write_report(Folder(sweep := str(tmp_path / "sweeps/search")))
    report = Path(sweep, "report.md").read_text()
    assert "| validation mAP50 |" in report and "| 75.0 |" in report and "Choose between variants by the val" in report
    with open(f"{sweep}/report.csv", newline="") as table:
        assert next(csv.DictReader(table))["validation_map50_mean"] == "0.75"


@pytest.mark.drill
def test_a_trial_of_two_workers_fits_on_two_cores(scenes, tmp_path):
    arguments = ["dcff_ablation", "--data", scenes, "--home", tmp_path, *making.QUICK, "variants=[dcff]", "seeds=[0]"]
    assert [trial["status"] for trial in satdet_json("sweep", *arguments, "workers=2")["trials"]] == ["done"]


@pytest.mark.drill
def test_a_search_stops_laggards_and_confirms_its_winner_on_fresh_seeds(scenes, tmp_path):
    space = {"recipe.lr": {"log": [1e-5, 0.03]}, "model.upsample": ["nearest", "dysample"]}
    file = sweep_file(
        tmp_path, json.dumps({"model": "yolov8s", "seeds": [0], "search": {"space": space, "winners": 1}})
    )
    arguments = [
        "sweep",
        file,
        "--data",
        scenes,
        "--home",
        tmp_path,
        *making.QUICK,
        "recipe.epochs=12",
        "recipe.crop=96",
        "search.trials=6",
    ]
    outcome = satdet_json(*arguments)
    best, *others = read_probes(Folder(outcome["sweep"]))
    assert len(others) == 5 and best.complete and not others[-1].complete
    baseline, winner = outcome["trials"]
    assert f"lr={best.settings['recipe.lr']}" in winner["name"] and not winner["run"].endswith(best.run)
    assert (baseline["name"], winner["status"]) == ("baseline", "done")
    assert satdet_json(*arguments, "search.trials=7")["sweep"] == outcome["sweep"]
    extended = read_probes(Folder(outcome["sweep"]))
    assert len(extended) == 7 and best in extended
