"""Times each model's training step and prediction, then a short whole training.

Needs neither Ray nor MLflow.
"""

from __future__ import annotations

import argparse
import platform
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from benchmarks.steps import Batch, synthetic_batch
from data_io.synthetic.ground import write_ground_scenes
from detectors.build import build_model, measure_size
from detectors.hardware import Hardware
from detectors.inference.detect import propose
from detectors.threads import local_cores
from detectors.training.learner import Learner
from detectors.training.profiling import peak_gflops
from detectors.training.ranks import Ranks
from ray_jobs.experiment import Experiment, load_experiment
from ray_jobs.train import train

WARM_UP_CALLS, ROUNDS = 3, 5


def seconds_in_turn(
    calls: Mapping[str, Callable[[], object]], hardware: Hardware, repeats: int = 1
) -> dict[str, float]:
    """Each call's median over the rounds. They take turns, so that a slow minute slows them all."""

    def timed(call: Callable[[], object], count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            call()
        getattr(torch, hardware.kind).synchronize()
        return (time.perf_counter() - started) / count

    rounds = [[timed(call, count) for call in calls.values()] for count in (WARM_UP_CALLS, *[repeats] * ROUNDS)]
    return dict(zip(calls, np.median(rounds[1:], axis=0).tolist(), strict=True))


def training_step(experiment: Experiment, hardware: Hardware, batch: Batch) -> Callable[[], object]:
    """Drawing, forward, loss, backward, optimiser and average, as late in a training."""
    model = build_model(experiment.model, 3, 3)
    learner = Learner(model, experiment.recipe, hardware, Ranks(), compiled=experiment.compile)
    return partial(learner.step, batch.step(learner), learner.schedule([1.0, 1.001])[0])


def prediction(experiment: Experiment, hardware: Hardware, batch: Batch) -> Callable[[], object]:
    model = hardware.place(build_model(experiment.model, 3, 3).folded())
    return partial(propose, model, hardware, hardware.network_input(batch.images, model.device))


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="key=value, as for `satdet train`")
    parser.add_argument("--models", default="yolov5s,dcat,yolov8s,dcff", help="whose steps are timed")
    parser.add_argument("--side", type=int, default=640, help="of the images in the timed step")
    parser.add_argument("--batch", type=int, default=16 if on_gpu else 4, help="of the timed step")
    parser.add_argument("--steps", type=int, default=20 if on_gpu else 1, help="in each round")
    parser.add_argument("--data", help="for the whole training; the default is synthetic scenes")
    arguments = parser.parse_intermixed_args()

    short = load_experiment("dcff", ["model.scale=n", "recipe.epochs=10", *arguments.settings])
    hardware = Hardware.detect(short.device, short.precision)
    device = torch.cuda.get_device_name() if hardware.kind == "cuda" else f"{local_cores()} {platform.machine()} cores"
    batch, peak = synthetic_batch(arguments.batch, arguments.side), peak_gflops(hardware)
    print(f"{device}, {hardware.precision}, torch {torch.__version__}. A matrix product: {peak:,.0f} GFLOP/s")
    experiments = {name: load_experiment(name, arguments.settings) for name in arguments.models.split(",")}
    # The backward pass costs about twice the forward one.
    for title, make, passes in (("Training step", training_step, 3), ("Prediction", prediction, 1)):
        print(f"{title}, {arguments.batch} synthetic images of {arguments.side} px:")
        calls = {name: make(experiment, hardware, batch) for name, experiment in experiments.items()}
        for name, seconds in seconds_in_turn(calls, hardware, arguments.steps).items():
            speed = arguments.batch / seconds
            share = passes * measure_size(experiments[name].model, side=arguments.side).gflops * speed / peak
            print(f"  {name:10} {seconds * 1000:7.0f} ms {speed:8.1f} images/s {share:5.0%} of that peak", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        data = arguments.data or write_ground_scenes(f"{scratch}/scenes")
        outcome = train(short, data, f"{scratch}/home", in_process=True, track=False)
    print(
        f"dcff ({short.model.scale}), {short.recipe.epochs} epochs on {arguments.data or 'synthetic scenes'}: "
        f"{outcome.seconds:.0f} s, {outcome.images_per_second:.1f} images/s, "
        f"mAP50 {outcome.metrics.map50:.3f}, mAP50:95 {outcome.metrics.map50_95:.3f}"
    )


if __name__ == "__main__":
    main()
