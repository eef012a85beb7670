"""What only a GPU can show.

`make gpu` runs these, also on a host with no Ray, MLflow or rasterio.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from data_io.dataset import Dataset
from detectors.checkpoint import Checkpoint
from detectors.errors import InputError
from detectors.hardware import Hardware
from detectors.inference.detect import Proposals, select
from detectors.layers.convolution import triton_works
from detectors.training.optimisers import Optimiser
from detectors.training.profiling import memory_share, time_steps
from tests import making
from tests.detectors.test_norm_kernels import SHAPES, fused_norm_errors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CROPS = ("recipe.crop=64", "recipe.batch=8", "recipe.full_size_batch=2", "recipe.epochs=10")


def on_gpu(dataset, name, *settings, precision=None):
    return making.trainer(dataset, name, *CROPS, *settings, hardware=Hardware.detect("cuda", precision))


def learns(trainer):
    losses = [sum(record.losses.values()) for record in trainer.epochs()]
    return losses[-2] < 0.9 * losses[0]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("settings", [CROPS, ("recipe=paper",)])
def test_a_gpu_draws_what_a_cpu_draws(dataset, settings, streamed):
    loader = making.loader(dataset, *settings, model="dcat", resize=96, threads=2)
    on_device = making.drawn(loader, streamed=streamed, hardware=Hardware("cuda", "float32"))
    for actual, expected in zip(on_device, making.drawn(loader), strict=True):
        np.testing.assert_allclose(actual.images, expected.images, atol=1e-4)


@pytest.mark.parametrize("name", ["dcat", "dcff"])
def test_a_gpu_has_the_gradient_of_a_cpu(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    batch = making.batch([making.scattered(np.random.default_rng(seed), 9, 96, 4, 50, 3) for seed in range(4)], 96)
    cpu, gpu = (making.learner(name, hardware=Hardware(kind, "float32")) for kind in ("cpu", "cuda"))
    for learner in (cpu, gpu):
        learner.backward(batch.step(learner))
    expected, actual = (torch.cat([each.flatten() for each in making.gradients(one).values()]) for one in (cpu, gpu))
    assert (actual.cpu() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("name", "settings", "precision"),
    [
        ("dcff", (), None),
        ("dcat", (), None),
        ("yolox", (), "float32"),
        ("swin", (), None),
        ("yolov8s", ("recipe.optimiser=sgd", "recipe.weight_decay=0.0005"), "float16"),
    ],
)
def test_a_training_replays_as_a_graph_and_learns(dataset, name, settings, precision):
    trainer = on_gpu(dataset, name, *settings, precision=precision)
    assert learns(trainer)
    assert (trainer.learner.capture_failure, trainer.learner.replayer.replays) == (None, 36)


@pytest.mark.parametrize(
    "wait", [lambda rate: rate.item(), lambda rate: torch.cuda.synchronize()], ids=["torch", "cuda"]
)
def test_after_a_failed_capture_a_training_learns_eagerly(dataset, wait, monkeypatch):
    """torch refuses the first wait, and CUDA the second. The model draws random numbers."""
    step = Optimiser.step
    monkeypatch.setattr(Optimiser, "step", lambda optimiser: (wait(optimiser.rate), step(optimiser)))
    trainer = on_gpu(dataset, "swin")
    assert learns(trainer) and trainer.learner.capture_failure


def test_a_graph_that_differs_from_the_eager_step_is_caught(dataset, monkeypatch):
    step, capturing = Optimiser.step, torch.cuda.is_current_stream_capturing
    monkeypatch.setattr(Optimiser, "step", lambda each: (each.rate.mul_(0.5 if capturing() else 1), step(each)))
    trainer = on_gpu(dataset, "yolov5s")
    list(trainer.steps(0))
    assert "another result" in trainer.learner.capture_failure


def test_streamed_chips_train_and_a_checkpoint_restores_into_the_graph(dataset):
    trainer = on_gpu(dataset, "yolov5s", "recipe.epochs=4")
    trainer.feed.atlas = None
    saved = [trainer.checkpoint().to_bytes() for _ in trainer.epochs()]
    unbroken = trainer.history[2].losses
    trainer.restore(Checkpoint.from_bytes(saved[1], "file"))
    assert next(trainer.epochs()).losses == pytest.approx(unbroken, rel=0.1)
    assert trainer.learner.capture_failure is None


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.bfloat16, 4e-3), (torch.float16, 2e-3)])
def test_the_fused_norm_equals_torchs(dtype, error):
    """Among many values, rounding puts a few on the other side of ReLU's kink."""
    assert triton_works()
    assert max(fused_norm_errors("cuda", dtype, [*SHAPES, (8, 32, 100, 100)])) < error


def test_a_card_that_torch_cannot_use_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="There is an NVIDIA card here"):
        Hardware.detect()


def test_mask_rcnn_trains_eagerly(dataset):
    trainer = on_gpu(dataset, "mask_rcnn")
    assert np.isfinite(list(next(trainer.epochs()).losses.values())).all() and trainer.learner.replayer is None


def test_a_gpu_selects_what_a_cpu_selects():
    guesses, extents = making.crowded_guesses()
    on_device = select(Proposals(*(column.cuda() for column in guesses)), extents, 0.25, 0.5)
    for actual, expected in zip(on_device, select(guesses, extents, 0.25, 0.5), strict=True):
        np.testing.assert_equal(vars(actual), vars(expected))


def test_a_profile_sees_the_graphs_kernels_and_its_memory(dataset, tmp_path):
    trainer = on_gpu(dataset, "yolov5s")
    times = time_steps(trainer, 0, 8, tmp_path / "trace.json.gz")
    assert times.device > 0 and times.parts == {} and 0 < memory_share(trainer) < 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_replay_their_exchanges_and_keep_the_same_weights(dataset, tmp_path):
    command = [sys.executable, "-m", "tests.detectors.test_cuda", dataset.uri, str(tmp_path)]
    processes = [subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2]) for rank in range(2)]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first[:2] == second[:2] == (True, None) and first[2].equal(second[2])


if __name__ == "__main__":
    uri, folder, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", f"file://{folder}/meeting", world_size=2, rank=rank)
    trainer = on_gpu(Dataset.find(uri), "dcff")
    learner = trainer.learner
    torch.save(
        (learns(trainer), learner.capture_failure, learner.optimiser.weights.values.cpu()), f"{folder}/{rank}.pt"
    )
    learner.close()
    torch.distributed.destroy_process_group()
