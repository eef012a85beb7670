"""Trains on one synthetic data set from object storage and from disk in turn,
and compares speed and weights.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from data_io.preparation.prepare import prepare
from data_io.synthetic.ground import write_ground_scenes
from ray_jobs.experiment import load_experiment
from ray_jobs.store.runs import History, Run
from ray_jobs.train import train


def train_cold(data: str) -> tuple[float, bytes]:
    """From an empty cache: the seconds of the epochs after the first, and the weights."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SATDET_CACHE"] = f"{scratch}/cache"
        experiment = load_experiment("yolov8s", ["model.scale=n", "recipe.epochs=4"])
        outcome = train(experiment, data, scratch, in_process=True, track=False)
        history = Run(outcome.run).read(History)
        assert history is not None
        seconds = sum(record.train_seconds + record.validation_seconds for record in history.epochs[1:])
        return seconds, Path(outcome.weights).read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uri", help="an unused prefix, such as s3://bucket/benchmark; about 20 MB is left there")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source = write_ground_scenes(f"{scratch}/scenes", train=96)
        local, remote = (prepare(source, out).uri for out in (f"{scratch}/prepared", arguments.uri))
        ratios, weights = [], set()
        for number in range(arguments.rounds):
            results = {data: train_cold(data) for data in ((local, remote) if number % 2 else (remote, local))}
            ratios.append(results[local][0] / results[remote][0])
            weights |= {content for _, content in results.values()}
    print(f"Speed against disk: median {statistics.median(ratios):.0%}, from {min(ratios):.0%} to {max(ratios):.0%}")
    print("The weights are identical." if len(weights) == 1 else "The weights differ.")


if __name__ == "__main__":
    main()
