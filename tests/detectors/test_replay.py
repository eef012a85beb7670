"""The step as a recording of its operators. test_cuda.py does the same with CUDA graphs."""

from itertools import islice
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from detectors.checkpoint import Checkpoint
from detectors.hardware import Hardware, upload
from detectors.training.optimisers import Optimiser
from ray_jobs.training.progress import CaptureNotice
from tests import making
from tests.recording import Operators, Recording, Refusing

CROPS = ("recipe.crop=64", "recipe.batch=8", "recipe.full_size_batch=2")
"""Four steps on crops, and then four on whole chips."""


def trained(dataset, name, *settings, **options):
    trainer = making.trainer(dataset, name, *settings, **options)
    losses = [{key: float(loss) for key, loss in each.items()} for epoch in (0, 1) for each in trainer.steps(epoch)]
    return trainer.learner, losses


def assert_same(first, second):
    assert first[1] == second[1]
    torch.testing.assert_close(first[0].state(), second[0].state(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "settings", "precision"),
    [
        ("dcff", CROPS, making.HALF),
        ("dcat", CROPS, "float32"),
        ("yolox", CROPS, "float32"),
        ("swin", CROPS, "float32"),
        ("yolov5s", ("recipe=paper", "recipe.batch=2"), "float16"),
    ],
)
def test_a_recorded_step_replays_on_later_batches_with_the_eager_result(dataset, name, settings, precision):
    hardware = Hardware("cpu", precision)
    replayed = trained(dataset, name, *settings, hardware=hardware, graphs=Recording())
    assert replayed[0].capture_failure is None and replayed[0].replayer.replays >= 4
    assert_same(replayed, trained(dataset, name, *settings, hardware=hardware))


def rate_as_a_float(optimiser):
    optimiser.rate.fill_(optimiser.rate.tolist())


def rate_read_back(optimiser):
    optimiser.rate.fill_(optimiser.rate.item())


def copy_from_the_host(optimiser):
    optimiser.rate.mul_(upload(np.ones((), np.float32), optimiser.rate.device))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(rate_as_a_float, "another result"), (rate_read_back, "waits"), (copy_from_the_host, "host's data")],
)
def test_a_step_that_cannot_be_replayed_is_caught_and_goes_on_eagerly(dataset, fault, reason, monkeypatch):
    expected, step = trained(dataset, "yolov5s", *CROPS), Optimiser.step
    monkeypatch.setattr(Optimiser, "step", lambda optimiser: (fault(optimiser), step(optimiser)))
    actual = trained(dataset, "yolov5s", *CROPS, graphs=Recording())
    assert reason in actual[0].capture_failure and actual[0].replayer.replays == 0
    assert_same(actual, expected)


def test_a_failed_capture_is_kept_with_each_epoch_and_said_once(dataset, capsys):
    trainer, notice = making.trainer(dataset, graphs=Refusing()), CaptureNotice()
    for record in trainer.epochs():
        notice.see(record)
    history = Checkpoint.from_bytes(trainer.checkpoint().to_bytes(), "file").history
    assert [record.capture_failure for record in history] == ["no capture here"] * 2
    assert capsys.readouterr().err.count("runs eagerly") == 1


def test_size_classes_that_alternate_are_each_captured_again_at_most_once():
    random, graphs = np.random.default_rng(0), Recording()
    replayed, eager = making.learner("yolov5s", graphs=graphs), making.learner("yolov5s")
    for number, count in enumerate([3, 4, 5, 300, 310, 2, 320, 1, 330]):
        batch = making.batch([making.scattered(random, count, 64), making.truth()])
        for learner in (replayed, eager):
            making.step(learner, batch, number / 9, (number + 1) / 9)
    assert (graphs.captures, replayed.replayer.replays) == (3, 5)
    assert_same((replayed, None), (eager, None))


def test_a_checkpoint_restores_into_a_captured_step(dataset):
    trainer = making.trainer(dataset, "yolov5s", "recipe.batch=2", graphs=Recording())
    saved = [trainer.checkpoint().to_bytes() for _ in trainer.epochs()]
    trainer.restore(Checkpoint.from_bytes(saved[0], "file"))
    list(trainer.epochs())
    final = Checkpoint.from_bytes(saved[1], "file").groups
    torch.testing.assert_close(trainer.learner.state()[0], final, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dcat", "dcff"])
def test_a_whole_training_has_one_shape_of_step_for_crops_and_one_for_chips(dataset, name):
    trainer = making.trainer(dataset, name, *CROPS, "recipe.epochs=20")
    steps = [step for epoch in range(20) for step in trainer.feed.steps(epoch)]
    assert len({(step.canvas, *(tensor.shape for tensor in step.tensors.values())) for step in steps}) == 2


@pytest.mark.parametrize("name", ["dcat", "dcff"])
def test_a_step_makes_at_most_400_calls_outside_the_networks_two_passes(dataset, name):
    trainer = making.trainer(dataset, name, *CROPS, hardware=Hardware("cpu", "bfloat16"))
    [step], schedule = islice(trainer.feed.steps(0), 1), trainer.learner.schedule([0, 1])[0]
    with Operators() as operators:
        trainer.learner.step(step, schedule)
    outside = [parts for parts in operators.parts if not {"network", "backward"} & set(parts)]
    assert 100 < len(outside) <= 400


@pytest.mark.parametrize("name", ["dcat", "dcff", "yolox"])
def test_every_tensor_of_a_step_is_on_the_models_device(dataset, name, monkeypatch):
    """The meta device stands for a GPU. It has no values to read."""
    monkeypatch.setattr(Hardware, "place", lambda _, network: network.to("meta"))
    monkeypatch.setattr(torch.optim, "AdamW", lambda *_, **__: Mock(state={}))  # it has no kernel for that device
    trainer = making.trainer(dataset, name, *CROPS)
    [step], schedule = islice(trainer.feed.steps(0), 1), trainer.learner.schedule([0, 1])[0]
    with Operators() as operators:
        trainer.learner.step(step, schedule)
    assert {each.device.type for each in tree_leaves(operators.calls) if isinstance(each, torch.Tensor)} == {"meta"}
