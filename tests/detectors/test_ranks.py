"""Real gloo process groups, compared with one process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from data_io import shards
from data_io.dataset import Dataset
from data_io.preparation.prepare import prepare
from data_io.synthetic.ground import write_ground_scenes
from detectors.checkpoint import Checkpoint
from detectors.training.ranks import Ranks
from tests import making
from tests.recording import Recording, Refusing


def gradients(name):
    """Five images do not divide among the ranks, and rank 1 gets no box."""
    random = np.random.default_rng(0)
    whole = making.batch([making.scattered(random, count, 64, 4, 50, 3) for count in (9, 0, 2, 0, 0)])
    learner = making.learner(name, "recipe.batch=5")
    learner.model.eval()  # freezes batch norm
    learner.backward(whole.step(learner))
    return list(making.gradients(learner).values())


def muon_step():
    """The change of the weights, and the products of matrices that this rank worked out for it."""
    optimiser = making.learner("dcff").optimiser
    before = optimiser.weights.values.clone()
    optimiser.gradient.normal_(generator=torch.Generator().manual_seed(0))
    optimiser.rate.fill_(0.01)
    with FlopCounterMode(display=False) as counter:
        optimiser.step()
    return optimiser.weights.values - before, counter.get_total_flops()


def replays(uri):
    """With a sound capture, and with one that fails on the last rank alone."""
    ranks, results = Ranks(), []
    for graphs in (None, Recording(), Refusing() if ranks.rank == ranks.size - 1 else Recording()):
        trainer = making.trainer(Dataset.find(uri), "yolov8s", graphs=graphs)
        list(trainer.steps(0)), list(trainer.steps(1))
        learner = trainer.learner
        results.append((learner.optimiser.weights.values, graphs and learner.replayer.replays, learner.capture_failure))
    return results


def validation(uri, folder):
    trainer = making.trainer(Dataset.find(uri), "yolov8s")
    trainer.learner.ema.load_state_dict(torch.load(folder / "trained.pt"))
    return trainer.evaluate("val").model_dump()


def resumes_exactly(uri):
    """From rank 0's checkpoint, in the middle of the second epoch."""
    unbroken, resumed = (making.trainer(Dataset.find(uri), "yolov8s") for _ in range(2))
    saved = []
    unbroken.between_steps = lambda: (
        unbroken.progress > 1 and not saved and saved.append(unbroken.checkpoint().to_bytes())
    )
    list(unbroken.epochs())
    resumed.restore(Checkpoint.from_bytes(Ranks().first(saved[0]), "file"))
    assert 1 < resumed.progress < 2
    list(resumed.epochs())
    first, second = (trainer.learner.ema.state_dict() for trainer in (unbroken, resumed))
    same_losses = unbroken.history[1].losses == resumed.history[1].losses
    return same_losses and all(torch.equal(first[name], second[name]) for name in first)


def measure(folder):
    five, one = str(folder / "five"), str(folder / "one")
    return {
        "gradients": {name: gradients(name) for name in ("dcat", "dcff")},
        "metrics": [validation(five, folder), validation(one, folder)],
        "resumes": resumes_exactly(five),
        "muon": muon_step(),
        "replays": replays(five),
    }


def run_ranks(size, folder):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "tests.detectors.test_ranks", str(folder), str(size)]
    processes = [
        subprocess.Popen([*command, str(rank)], env=environment, cwd=Path(__file__).parents[2]) for rank in range(size)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{size}-{rank}.pt") for rank in range(size)]


@pytest.fixture(scope="module")
def results(tmp_path_factory, scenes):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 5 * 3 * 128**2)
        five = prepare(scenes, folder / "five")
    assert np.bincount(five.index("train").shard).tolist() == [5, 3]
    prepare(write_ground_scenes(str(folder / "scenes"), train=8, val=1, side=128), folder / "one")
    trainer = making.trainer(five, "yolov8s", "recipe.epochs=20", "recipe.crop=96")
    list(trainer.epochs())
    torch.save(trainer.learner.ema.state_dict(), folder / "trained.pt")
    return {1: [measure(folder)], **{size: run_ranks(size, folder) for size in (2, 3)}}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", ["dcat", "dcff"])
def test_ranks_give_the_gradients_of_one_process(results, size, name):
    for rank in results[size]:
        for actual, expected in zip(rank["gradients"][name], results[1][0]["gradients"][name], strict=True):
            assert (actual - expected).norm() <= 1e-3 * expected.norm() + 1e-10


@pytest.mark.parametrize("size", [2, 3])
def test_five_images_and_one_give_the_same_metrics_at_any_world_size(results, size):
    expected = results[1][0]["metrics"]
    assert all(metrics["map50"] > 0 for metrics in expected)
    assert [rank["metrics"] for rank in results[size]] == [expected] * size


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_train_on_unequal_shards_and_resume_exactly(results, size):
    assert all(rank["resumes"] for rank in results[size])


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_share_the_work_of_muon_and_take_the_step_of_one_process(results, size):
    change, flops = results[1][0]["muon"]
    for own_change, own_flops in (rank["muon"] for rank in results[size]):
        torch.testing.assert_close(own_change, change, atol=1e-6, rtol=0)
        assert 0 < own_flops < 1.4 * flops / size


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_replay_their_exchanges_and_all_go_on_eagerly_if_one_cannot(results, size):
    for (eager, _, _), replayed, refused in (rank["replays"] for rank in results[size]):
        assert replayed[0].equal(eager) and replayed[1:] == (6, None)
        assert refused[0].equal(eager) and refused[1:] == (0, "no capture here")


if __name__ == "__main__":
    folder, size, rank = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting-{size}", world_size=size, rank=rank)
    torch.save(measure(folder), folder / f"{size}-{rank}.pt")
    torch.distributed.destroy_process_group()
