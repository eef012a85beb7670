"""The user's own parts, from their file to their weights."""

import json
import pickle
import subprocess
import sys

import pytest
import torch

import satdet
from detectors import registry
from detectors.errors import InputError
from detectors.user_parts import UserParts
from ray_jobs.experiment import load_experiment
from ray_jobs.imports import import_files
from ray_jobs.store.runs import Description, Run
from tests import making
from tests.ray_jobs.training.test_train import mlflow_runs, run

GAIN = """
import satdet
import torch

@satdet.register("attention", "gain")
class Gain(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x):
        return x * self.gain
"""
EVERY_KIND = """
import satdet
import torch
from torch import nn
from detectors.heads.distribution import DistributionHead

satdet.register("block", "own")(lambda channels: nn.Conv2d(channels, channels, 3, padding=1))
satdet.register("upsampler", "own")(lambda channels: nn.ConvTranspose2d(channels, channels, 2, 2))
satdet.register("neck", "own")(lambda channels: nn.Identity())

@satdet.register("attention", "own")
class Partly(nn.Module):
    def __init__(self, channels, spec):
        super().__init__()
        self.unused, self.fixed = nn.Linear(32, 32), nn.Conv2d(channels, channels, 1).requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.gain + self.fixed(x)

@satdet.register("backbone", "own")
class Strided(nn.Module):
    channels = (8, 8, 8, 8)

    def __init__(self, bands):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(bands, 8, stride, stride) for stride in (4, 8, 16, 32))

    def forward(self, x):
        return [level(x) for level in self.levels]

@satdet.register("head", "own")
class Own(DistributionHead):
    pass

@satdet.register("loss", "own")
def relative(predicted, true):
    return ((predicted - true).abs() / (true[:, 2:] - true[:, :2]).repeat(1, 2)).mean(1)
"""


@pytest.mark.parametrize(
    "settings",
    [
        "model.attention=own model.neck_attention=own model.block=own model.upsample=own",
        "model.backbone=own model.neck=own model.head=own recipe.loss=own",
        "model.head=anchor recipe.loss=own",
        "model.head=decoupled recipe.loss=own",
    ],
)
def test_every_kind_of_part_learns(tmp_path, settings):
    imports = f"imports=[{making.write(tmp_path / 'mine.py', EVERY_KIND)}]"
    learner = making.learner("yolov8s", imports, "recipe.lr=0.001", *settings.split())
    batch = making.batch([making.truth((8, 8, 30, 40)), making.truth()])
    losses = [float(sum(making.step(learner, batch, start, start + 0.1).values())) for start in [0.5] * 8]
    assert losses[-1] < losses[0] and learner.is_finite()
    kinds = {type(layer).__name__ for layer in learner.model.modules()}
    assert ("Partly" in kinds) == ("attention" in settings) and ("Own" in kinds) == ("backbone" in settings)


@pytest.mark.parametrize("model", ["yolov5s", "yolov8s"])
def test_a_loss_gets_pixels_and_the_bundled_ciou_equals_the_heads_own(model):
    batch, seen = making.batch([making.truth((8, 8, 30, 40))]), []
    satdet.register("loss", "spy")(lambda *boxes: seen.append(boxes[1]) or registry.make("loss", "ciou", *boxes))
    own, chosen = (making.step(making.learner(model, *more), batch)["box"] for more in ([], ["recipe.loss=spy"]))
    assert float(chosen) == pytest.approx(float(own), rel=1e-4) and seen[0][0].tolist() == [8, 8, 30, 40]


@pytest.mark.drill
def test_a_layer_in_a_file_trains_on_workers_and_then_needs_that_file(scenes, tmp_path):
    making.write(tmp_path / "mine.py", GAIN)
    settings = [*making.QUICK, "recipe.epochs=1", "imports=[mine.py]", "model.attention=gain", "workers=2"]
    done = making.satdet("train", "yolov5s", "--data", scenes, *settings, "--verbose", "--json", cwd=tmp_path)
    trained = Run(json.loads(done.stdout)["run"])
    assert "rank-1: " in done.stderr and "Epoch 1 in" in open(f"{trained.logs}/rank-1.log").read()  # noqa: SIM115
    with pytest.raises(InputError, match=r"needs the attention 'gain'.*imports=\[mine\.py\]"):
        satdet.load(trained.uri)
    scene = next(tmp_path.parent.glob("scenes*/images/val/*.png"))
    making.satdet("heatmap", trained.uri, scene, "imports=[mine.py]", "--out", "heat.png", cwd=tmp_path)
    model = satdet.load(trained.uri, imports=[f"{trained.uri}/imports/mine.py"])
    assert len(model.predict(scene, confidence=0)) > 0


def name_of(tmp_path, text, helper="FACTOR = 1"):
    making.write(tmp_path / "helper.py", helper), making.write(tmp_path / "mine.py", text)
    imports = f"imports=[{tmp_path}/helper.py, {tmp_path}/mine.py]"
    sys.modules.pop("mine", None)
    return UserParts(load_experiment("yolov5s", [imports, "model.attention=gain"]).parts()).digest


def test_the_source_of_a_part_and_of_what_it_imports_is_in_the_runs_name(tmp_path):
    text = f"from helper import FACTOR\n{GAIN}"
    first = name_of(tmp_path, text)
    assert name_of(tmp_path, f'"""A docstring."""\n{text}  # a comment') == first
    assert len({first, name_of(tmp_path, text.replace("x * ", "x + ")), name_of(tmp_path, text, "FACTOR = 2")}) == 3


def test_the_file_that_registers_a_part_counts_even_if_a_library_defines_it(tmp_path):
    text = (
        "import satdet, functools, torch\nsatdet.register('attention', 'gain')(functools.partial(torch.nn.Identity, 1))"
    )
    assert None is not name_of(tmp_path, text) != name_of(tmp_path, text.replace("1", "2"))


def test_a_part_in_a_script_is_named_by_what_it_uses_and_reaches_another_process():
    def packed(factor, unrelated):
        script = {"__name__": "__main__"}
        exec(f"FACTOR, OTHER = {factor}, {unrelated}\n{GAIN.replace('x * ', 'FACTOR * x * ')}", script)
        return UserParts([registry.Part("attention", "gain")])

    assert packed(2, 0).digest == packed(2, 1).digest != packed(3, 1).digest
    script = (
        "import pickle, sys; pickle.load(sys.stdin.buffer); from detectors.registry import make\n"
        "print(make('attention', 'gain', 1)(1).item())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(packed(3, 0))) == b"3.0\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("import torch", "import torch\n1 +"), r"mine\.py: SyntaxError"),
        (("import torch", "import torch\n1 / 0"), r"mine\.py, line 4: ZeroDivisionError"),
        (('"gain"', '"ssca"'), "has already registered the attention 'ssca'"),
        (('"gain"', '"gains"'), r"no attention named 'gain'\. Did you mean gains\?"),
        (('"attention"', '"layer"'), "no kind of part named 'layer'"),
        (("channels, 1, 1", "7, 1, 1"), r"the attention 'gain' fails at .*mine\.py, line 12: RuntimeError"),
    ],
)
def test_a_mistake_in_a_part_is_named_before_training(scenes, tmp_path, change, message):
    path = making.write(tmp_path / "mine.py", GAIN.replace(*change))
    with pytest.raises(InputError, match=message):
        run(scenes, tmp_path, f"imports={path}", "model.attention=gain")
    assert not (tmp_path / "runs").exists()


def test_a_file_may_not_hide_a_module(tmp_path):
    with pytest.raises(InputError, match="name of the module torch"):
        import_files([str(making.write(tmp_path / "torch.py", ""))])
    assert sys.modules["torch"] is torch


def test_a_failure_leaves_its_traceback_in_the_log_and_shows_in_the_list(scenes, tmp_path):
    path = making.write(
        tmp_path / "mine.py", GAIN.replace("return x", "assert not self.training, 'broken'\n        return x")
    )
    with pytest.raises(
        satdet.RunError, match=r"Rank 0 failed with AssertionError: broken.* log is in .*/logs"
    ) as caught:
        run(scenes, tmp_path, f"imports={path}", "model.attention=gain")
    [listed] = satdet.runs(tmp_path)
    assert (listed.state, listed.failure) == ("failed", str(caught.value))
    assert 'mine.py", line 12, in forward' in next(tmp_path.glob("runs/*/logs/rank-0.log")).read_text()
    client, [view] = mlflow_runs(tmp_path)
    assert [file.path for file in client.list_artifacts(view.info.run_id)] == ["rank-0.log"]
    assert f"imports=[{listed.run}/imports/mine.py]" in Run(listed.run).read(Description).arguments
