import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from data_io import digests
from detectors.errors import InputError
from detectors.hardware import Hardware
from ray_jobs.cluster.resources import Machines
from ray_jobs.experiment import load_data_settings, load_experiment
from ray_jobs.store.home import Home
from ray_jobs.training import release
from ray_jobs.training.plan import Plan
from tests import making

ROOT = Path(__file__).parents[2]


def plan(dataset, model="dcff", *settings):
    experiment = load_experiment(model, ["model.scale=n", *settings])
    preprocessing = dataset.preprocessing(experiment.data.resize)
    return Plan(experiment.model, experiment.recipe, dataset, preprocessing, experiment.seed, 1, making.EXACT)


def test_each_paper_has_its_own_recipe():
    dcat, dcff = (load_experiment(name, ["recipe=paper"]) for name in ("dcat", "dcff"))
    assert (dcat.recipe.epochs, dcat.recipe.mosaic, dcat.recipe.decay, dcat.data.resize) == (100, True, "cosine", 640)
    assert (dcff.recipe.epochs, dcff.recipe.flips, dcff.recipe.nms_iou, dcff.data.resize) == (300, "none", 0.5, None)
    assert load_experiment("yolov5s", ["recipe=paper"]).recipe == dcat.recipe


@pytest.mark.parametrize("rates", ["[2,4]", "2,4", "[2, 4]"])
def test_settings_apply_in_any_order_and_as_typed(rates):
    experiment = load_experiment("dcat", ["recipe.lr=1e-3", f"model.dilations={rates}", "recipe=paper", "seed=010"])
    assert (experiment.recipe.lr, experiment.model.dilations, experiment.seed) == (0.001, (2, 4), 10)


def test_a_users_files_state_only_what_differs(tmp_path):
    model = making.write(tmp_path / "mine.yaml", "\ufefffamily: yolov5\r\nmdrc: c3\r\ndilations: 3\r\n")
    recipe = making.write(
        tmp_path / "short.yml", "recipe:\n  epochs: 3\n  lr: 1e-3\n  flips: none\ndata: {tile: 512}\n"
    )
    experiment = load_experiment(str(model), [f"recipe={recipe}"])
    assert (experiment.model_name, experiment.model.dilations, experiment.data.tile) == ("mine", (3,), 512)
    assert (
        experiment.recipe == load_experiment("dcat", ["recipe.epochs=3", "recipe.lr=0.001", "recipe.flips=none"]).recipe
    )


def test_data_settings_come_from_a_bundled_name_or_a_file(tmp_path):
    xview = load_data_settings(["data=xview", "data.max_side=40"])
    assert (list(xview.classes), xview.max_side) == (["vehicle", "ship", "airplane"], 40)
    own = making.write(tmp_path / "own.yaml", "classes:\n  no: [on, 007]\n")
    assert load_data_settings([f"data={own}"]).classes == {"no": ("on", "007")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dcf"], "no model named 'dcf'. Use one of afpn, .*dcat, dcff"),
        (["dcff", "recipe.epoch=3"], r"Did you mean recipe\.epochs\?"),
        (["dcff", "lr=0.1"], r"Did you mean recipe\.lr\?"),
        (["dcff", "recipe=papers"], "Use one of fast, paper"),
        (["dcff", "recipe.epochs"], "Expected key=value"),
        (["dcff", "recipe.lr=nan"], r"recipe\.lr: "),
        (["dcff", "recipe.epochs=0"], r"recipe\.epochs: "),
        (["dcff", "model.scale=x"], r"model\.scale: .*'n', 's', 'm' or 'l'"),
        (["dcff", "model.dilations=[4]"], r"model\.dilations has no effect without model\.mdrc"),
        (["dcff", "model.dilations=[2,3]"], r"model\.dilations has no effect without model\.mdrc"),
        (["dcat", "model.context_fusion=gate"], "has no effect"),
        (["dcff", "recipe=paper", "recipe.object_share=0.5"], "has no effect"),
        (["dcff", "recipe.batch=2", "workers=3"], "cannot feed 3 workers"),
    ],
)
def test_a_wrong_or_idle_setting_is_an_error(arguments, message):
    with pytest.raises(InputError, match=message):
        load_experiment(arguments[0], arguments[1:])


def test_every_setting_that_shapes_a_result_changes_the_runs_name(dataset):
    base = plan(dataset)
    other_data = replace(dataset, manifest=dataset.manifest.model_copy(update={"classes": ["a", "b", "c"]}))
    settings = ["seed=1", "recipe.lr=0.001", "recipe=paper", "model.context_fusion=gate", "data.resize=256"]
    plans = [
        base,
        plan(other_data),
        replace(base, workers=2),
        replace(base, hardware=Hardware("cpu", "bfloat16")),
        *(plan(dataset, "dcff", setting) for setting in settings),
    ]
    assert len({each.name() for each in plans}) == len(plans)


def test_one_model_under_two_names_is_one_run(dataset):
    assert plan(dataset, "dcat").name() == plan(dataset, "yolov5s", "model.mdrc=conv", "model.attention=ssca").name()


def test_edited_code_renames_a_run_and_comments_and_docstrings_do_not(dataset, tmp_path, monkeypatch):
    released = plan(dataset).name()
    for package in release.TRAINING_CODE:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(digests, "ROOT", tmp_path)
    monkeypatch.setattr(release, "code_digest", digests.code_digest.__wrapped__)
    anchors = tmp_path / "detectors/heads/anchor_matching.py"
    anchors.write_text(anchors.read_text().replace('"""k-means', '"""Lloyd') + "# only a comment\n")
    assert plan(dataset).name() == released
    anchors.write_text(anchors.read_text().replace("range(30)", "range(3)"))
    assert plan(dataset).name() != released


def test_the_default_is_every_gpu_of_one_node():
    nodes = Machines(cores=(48, 48), gpus=(4, 4), hardware=Hardware("cuda", "bfloat16"))
    assert (nodes.workers(load_experiment("dcff")), nodes.cores_per_worker(4)) == (4, 12)
    assert nodes.workers(load_experiment("dcff", ["workers=8"])) == 8
    with pytest.raises(InputError, match="workers=9 needs a GPU each, and there are 8"):
        nodes.workers(load_experiment("dcff", ["workers=9"]))


def test_a_relative_home_is_refused_inside_a_ray_job(monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(InputError, match="absolute path"):
        Home.at()
    assert Home.at("/data/home/").uri == "/data/home"
    assert "Pass --out with" in making.satdet("prepare", "/data", "--out", "set", expect=2).stderr
