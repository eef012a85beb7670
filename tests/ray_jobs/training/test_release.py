"""What keeps a run's name from one release to the next, and what must change it."""

from pathlib import Path

import pytest

from data_io.dataset import Dataset
from data_io.digests import code_digest
from ray_jobs.store.runs import History, Run
from ray_jobs.training import release
from tests.ray_jobs.test_experiment import plan
from tests.ray_jobs.training.test_train import run

RECORDED = {
    1: {"dcat": [0.19466, 0.19917], "dcff": [10.4387, 10.4147]},
}
"""By training version: each model's summed loss in every epoch of a short training."""


def test_the_released_codes_digest_is_current():
    found = code_digest(*release.TRAINING_CODE)
    assert found == release.RELEASED_CODE, (
        f"The code has changed. To release it, set RELEASED_CODE to {found!r}, "
        "and raise TRAINING_VERSION if it trains to other weights."
    )


@pytest.mark.parametrize(("model", "optimiser"), [("dcat", "sgd"), ("dcff", "muon")])
def test_a_short_training_gives_what_its_version_recorded(scenes, tmp_path, model, optimiser):
    settings = "precision=float32", "recipe.crop=96", f"recipe.optimiser={optimiser}", "recipe.lr=0.002"
    history = Run(run(scenes, tmp_path, *settings, model=model, track=False).run).read(History)
    losses = [sum(record.losses.values()) for record in history.epochs]
    # Processors round differently, and a few small steps keep that small.
    assert losses == pytest.approx(RECORDED[release.TRAINING_VERSION][model], rel=2e-3)


def test_a_runs_name_stays_within_a_training_version():
    dataset = Dataset.find(str(Path(__file__).parents[2] / "stored/dataset-2"))
    assert plan(dataset).name() == {1: "121c4f348f972e26"}[release.TRAINING_VERSION]
