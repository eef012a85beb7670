"""Runs what the README and docs/ show,
on synthetic data under the names that they use, at a tiny budget.
"""

import json
import re
import shlex
import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from PIL import Image
from typer.testing import CliRunner

import satdet.jobs
from data_io import storage
from data_io.synthetic import ground
from data_io.synthetic.granules import generate_granule, write_granule, write_labelled_granules, write_voc
from data_io.synthetic.ground import write_ground_scenes
from detectors.structures import Window
from infra.services import free_port
from ray_jobs import experiment
from ray_jobs.commands import submission, ui
from ray_jobs.commands.cli import app
from ray_jobs.sweeps import definition
from tests import making

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BUDGET = ["model.scale=n", "recipe.epochs=1", "recipe.batch=4"]


def commands(page):
    lines = re.findall(r"^    (satdet .*)", page.read_text().replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True)[1:] for line in lines]


def snippets(language):
    return [text for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def write_xview(folder, airports):
    features = []
    for number, picture in enumerate(sorted(airports.glob("images/*/*.png"))):
        making.raster(folder / f"train_images/{number}.tif", np.asarray(Image.open(picture)).transpose(2, 0, 1))
        features.append({"properties": {"image_id": f"{number}.tif", "type_id": 18, "bounds_imcoords": "9,9,21,18"}})
    making.write(folder / "xView_train.geojson", json.dumps({"features": features}))


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """The files that the docs name, with a trained run as NAME, A and B."""
    folder = tmp_path_factory.mktemp("desk")
    for seed, name in enumerate(("airports", "harbours", "leewaves")):
        write_ground_scenes(str(folder / name), train=4, val=2, side=96, seed=seed)
    write_labelled_granules(str(folder / "granules"), 3, 128, 128)
    write_granule(
        generate_granule(np.random.default_rng(9), 128, 128), str(folder / "granules"), "l1b", datetime(2021, 1, 1)
    )
    write_xview(folder / "xview", folder / "airports")
    shutil.copytree(folder / "xview/train_images", folder / "scenes")
    shutil.copy(folder / "scenes/0.tif", folder / "scene.tif")
    for name, text in (("mine.py", "python"), ("gain.yaml", "yaml")):
        making.write(folder / name, next(each for each in snippets(text) if each.startswith(f"# {name}")))
    outcome = making.satdet_json("train", "dcff", "--data", "airports", *BUDGET, cwd=folder)
    for name in ("NAME", "A", "B"):
        shutil.copytree(outcome["run"], folder / "satdet-runs/runs" / name)
    shutil.copy(outcome["weights"], folder)
    return folder, outcome["mlflow_run_id"]


@pytest.fixture
def here(desk, monkeypatch):
    monkeypatch.chdir(desk[0])


def run(arguments, monkeypatch, bucket):
    """A sweep is planned and not trained, a job is checked and then run here,
    and the UI is not served.

    Other tests do each of those.
    """
    arguments = [re.sub(r"s3://(bucket|satdet)", bucket, each) for each in arguments]
    monkeypatch.setattr(ui, "serve_ui", lambda *_: None)

    def send_job(job, *_):
        submission.stage(job, Path("job"))
        if job.files:
            shutil.copytree(f"job/{submission.USER_FOLDER}", submission.USER_FOLDER, dirs_exist_ok=True)
        return run(job.arguments, monkeypatch, bucket)

    monkeypatch.setattr(submission, "send_job", send_job)
    if arguments[0] in ("train", "sweep"):
        arguments += [*BUDGET, *(["workers=1"] if arguments[0] == "train" else ["--dry-run"])]
    arguments += ["--port", str(free_port())] if arguments[0] == "ui" else []
    with torch.compiler.set_stance("force_eager"):  # compiling takes minutes
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return 0


@pytest.mark.parametrize("s3_server", ["moto"], indirect=True)
def test_every_command_runs(here, s3, monkeypatch):
    for file in (*Path("granules").iterdir(), Path("scene.tif")):
        storage.write_bytes(f"{s3.uri}/{'2024/' * (file.suffix == '.tif')}{file}", file.read_bytes())
    shown = [arguments for page in (ROOT / "docs/data.md", *PAGES) for arguments in commands(page)]
    for arguments in dict.fromkeys(map(tuple, shown)):
        if "s3://bucket/home/runs/NAME" in arguments:  # it predicts in granules
            [weights] = [
                each.parent for each in Path("satdet-runs/runs").glob("*/weights*") if b'\\"gw' in each.read_bytes()
            ]
            storage.write_bytes(
                f"{s3.uri}/home/runs/NAME/weights.safetensors", (weights / "weights.safetensors").read_bytes()
            )
        run(arguments, monkeypatch, s3.uri)
        for patch in Path("patches").glob("*.png") if arguments[0] == "patches" else ():  # in place of LabelImg
            write_voc(str(patch.with_suffix(".xml").absolute()), making.truth((9, 9, 70, 60)), Window(0, 0, 128, 128))
    assert {arguments[0] for arguments in shown} >= {"prepare", "train", "sweep", "predict", "submit", "export"}
    assert json.loads(Path("found.geojson").read_text())["type"] == "FeatureCollection"
    assert storage.exists(f"{s3.uri}/waves.geojson") and Path("model.onnx").exists()


def notebook():
    cells = json.loads((ROOT / "docs/tour.ipynb").read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.mark.parametrize(
    "code",
    [*(each for each in snippets("python") if not each.startswith("# mine.py")), notebook()],
    ids=lambda code: code.split()[1],
)
def test_every_python_example_runs(desk, here, code, monkeypatch, capsys):
    load = experiment.load_experiment
    monkeypatch.setattr(satdet.jobs, "load_experiment", lambda name, settings: load(name, [*settings, *BUDGET]))
    monkeypatch.setattr(ground, "write_ground_scenes", lambda folder: write_ground_scenes(folder, 4, 2, 96))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{desk[0]}/satdet-runs/mlflow.db")
    if "runs/gain" in code and not Path("satdet-runs/runs/gain").exists():
        satdet.train("yolov5s", "airports", imports="mine.py", attention="gain", name="gain")
    exec(code, {"RUN_ID": desk[1], "__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.parametrize("text", snippets("yaml"), ids=lambda text: text.split()[1])
def test_every_sweep_file_loads(desk, text):
    assert definition.load_sweep(str(making.write(desk[0] / "sweep.yaml", text))).variants


def test_every_setting_and_command_is_documented():
    settings, everything = (ROOT / "docs/settings.md").read_text(), "".join(page.read_text() for page in PAGES)
    assert [key for key in (*experiment.KEYS, *definition.OWN_KEYS) if f"`{key}`" not in settings] == []
    assert [name for name in typer.main.get_command(app).commands if f"satdet {name}" not in everything] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else ()
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]
