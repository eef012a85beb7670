"""Runs the papers' five sweeps at a tiny budget on synthetic scenes,
then times a repeat and a trial's overhead.
"""

from __future__ import annotations

import json
import tempfile
from itertools import pairwise

import numpy as np

from benchmarks.commands import SATDET, Measured, measure
from data_io.synthetic.ground import write_ground_scenes
from detectors.threads import local_cores
from ray_jobs.store.runs import History, Run

SWEEPS = ("dcat_modules", "dcat_placement", "dcat_dilations", "dcff_ablation", "dcff_comparison")
BUDGET = ("model.scale=n", "recipe.epochs=1", "recipe.batch=4", "device=cpu", "--json")
TRIALS_PER_CORE = 10


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = write_ground_scenes(f"{scratch}/scenes", train=8, val=2, side=128)

        def sweep(name: str, *settings: str) -> Measured:
            return measure(
                *SATDET, "sweep", name, "--data", data, "--home", f"{scratch}/home", *BUDGET, *settings, scratch=scratch
            )

        for name in SWEEPS:
            first, again = sweep(name, "seeds=[0]"), sweep(name, "seeds=[0]")
            count = len(json.loads(first.output)["trials"])
            print(
                f"{name:16} {count:2} trials in {first.seconds:3.0f} s, repeated in {again.seconds:.1f} s", flush=True
            )

        seeds = list(range(1, 1 + TRIALS_PER_CORE * local_cores()))
        trials = json.loads(sweep("dcff_ablation", "variants=[baseline]", f"seeds={seeds}").output)["trials"]
        epochs = [history.epochs[0] for trial in trials if (history := Run(trial["run"]).read(History))]
    # Once every core is busy, one of them ends a trial at each of these gaps.
    ends = sorted(epoch.finished_at for epoch in epochs)[local_cores() :]
    period = np.mean([later - earlier for earlier, later in pairwise(ends)]) * local_cores()
    work = np.median([epoch.train_seconds + epoch.validation_seconds for epoch in epochs])
    print(f"A one-worker trial takes its core for {period:.1f} s, of which {period - work:.1f} s is not its epochs.")


if __name__ == "__main__":
    main()
