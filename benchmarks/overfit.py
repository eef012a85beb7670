"""Shows that every model of the bundled sweeps can learn four synthetic images by heart."""

from __future__ import annotations

import argparse
import sys

import numpy as np
import torch

from benchmarks.steps import Batch, synthetic_batch
from data_io.synthetic.ground import CLASSES
from detectors import boxes as box_ops
from detectors.build import build_model, fit_to_boxes
from detectors.evaluation.metrics import compute_metrics
from detectors.hardware import Hardware
from detectors.inference.detect import detect
from detectors.structures import Truth, Window
from detectors.training.learner import Learner
from detectors.training.ranks import Ranks
from ray_jobs.experiment import Experiment, bundled
from ray_jobs.sweeps.definition import load_sweep

IMAGES, SIDE = 4, 128
GOAL, CHECK_EVERY, MAX_STEPS = 0.9, 20, 400


def overfit(experiment: Experiment, batch: Batch) -> tuple[int, float]:
    """The steps taken, and the mAP50 reached on those same images."""
    hardware = Hardware.detect(experiment.device, experiment.precision)
    torch.manual_seed(0)
    model = build_model(fit_to_boxes(experiment.model, box_ops.sides(Truth.join(batch.truths).boxes)), 3, len(CLASSES))
    learner, epochs = Learner(model, experiment.recipe, hardware, Ranks()), experiment.recipe.epochs
    same = batch.step(learner)
    for step, schedule in enumerate(learner.schedule(np.linspace(0, epochs, MAX_STEPS + 1).tolist()), 1):
        learner.step(same, schedule)
        if step % CHECK_EVERY == 0:
            found = detect(learner.ema, hardware, batch.images, [Window(0, 0, SIDE, SIDE)] * IMAGES, 0.001, 0.5)
            if (reached := compute_metrics(batch.truths, found, CLASSES).map50) >= GOAL:
                break
    return step, reached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", default=bundled("sweeps"))
    batch, reached = synthetic_batch(IMAGES, SIDE), {}
    for name in parser.parse_args().sweeps:
        for variant in load_sweep(name, ["model.scale=n", f"recipe.batch={IMAGES}", "recipe.epochs=10"]).variants:
            if (spec := variant.experiment.model) not in reached:
                steps, reached[spec] = overfit(variant.experiment, batch)
                print(f"{name:16} {variant.name:18} {steps:4} steps  mAP50 {reached[spec]:.2f}", flush=True)
    sys.exit(min(reached.values()) < GOAL)


if __name__ == "__main__":
    main()
