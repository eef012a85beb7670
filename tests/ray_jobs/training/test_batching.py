import numpy as np
import pytest

from data_io.dataset import ChipIndex
from detectors.errors import InputError
from ray_jobs.experiment import load_experiment
from ray_jobs.store.runs import Description
from ray_jobs.training.batching import settled
from ray_jobs.training.planner import open_planner


def chosen(dataset, settings, workers=1, kind="cuda", chips=240, side=320):
    """For chips that each hold one object of 12 px."""
    windows, boxes = np.tile([0, 0, side, side], (chips, 1)), np.tile([9.0, 9, 21, 21], (chips, 1))
    index = ChipIndex(None, windows, np.zeros(chips), None, np.arange(chips + 1), boxes, *[None] * 5)
    preprocessing = dataset.preprocessing().model_copy(update={"window": side})
    recipe = settled(load_experiment("dcff", settings).recipe, index, preprocessing, workers, kind)
    return recipe.batch, recipe.full_size_batch, recipe.lr


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        (["recipe.epochs=500"], {"workers": 4}, (128, 16, 0.028)),
        ([], {"workers": 4}, (64, 16, 0.02)),
        (["recipe.epochs=4"], {"workers": 4}, (16, 16, 0.01)),
        ([], {"kind": "cpu"}, (32, 16, 0.014)),
        ([], {"kind": "cpu", "workers": 2}, (64, 16, 0.02)),
        (["recipe.crop=none"], {"chips": 20_000, "side": 800}, (16, 16, 0.01)),
        (["recipe.crop=none"], {"chips": 20_000, "side": 800, "workers": 8}, (32, 16, 0.014)),
        (["recipe.epochs=1"], {"workers": 24}, (24, 24, 0.012)),
        (["recipe=paper"], {"workers": 4}, (16, 16, 0.01)),
        (["recipe.optimiser=sgd"], {}, (64, 16, 0.01)),
        (["recipe.batch=4"], {}, (4, 4, 0.01)),
        (["recipe.batch=64", "recipe.full_size_batch=8", "recipe.lr=0.003"], {}, (64, 8, 0.003)),
    ],
)
def test_the_batch_grows_while_workers_are_idle_and_steps_are_many(dataset, settings, options, expected):
    assert chosen(dataset, settings, **options) == expected


def test_a_run_records_what_was_chosen_and_is_the_same_run_with_those_values_given(dataset, tmp_path):
    with open_planner(dataset.uri, tmp_path) as planner:
        planned = planner.plan(load_experiment("dcff", ["recipe.epochs=1000", "device=cpu"]))
        planned.describe()
        recorded = planned.run.read(Description).parameters
        given = [f"{key}={recorded[key]}" for key in ("recipe.batch", "recipe.full_size_batch", "recipe.lr")]
        assert given == ["recipe.batch=32", "recipe.full_size_batch=16", "recipe.lr=0.014"]
        assert planner.plan(load_experiment("dcff", ["recipe.epochs=1000", "device=cpu", *given])).run == planned.run


def test_every_worker_needs_a_whole_chip_too():
    with pytest.raises(InputError, match="full_size_batch=2 is the total, and cannot feed 3 workers"):
        load_experiment("dcff", ["recipe.full_size_batch=2", "workers=3"])
