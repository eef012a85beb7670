"""`train --profile`: times a few steps of a plan, apart from its training,
and stores what it finds with the run.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel

from data_io import storage
from detectors.build import measure_size
from detectors.training.profiling import StepTimes, peak_gflops, phases, time_steps
from ray_jobs.store.runs import Record, Run
from ray_jobs.training.plan import Plan
from ray_jobs.training.worker import make_trainer

TIMED_PIXELS = {"cpu": 2**21, "cuda": 2**27}
"""About a second's work for a worker."""
FEWEST_STEPS, MOST_STEPS = 2, 20
PASSES = 3
"""The backward pass has twice the arithmetic of the forward one."""


class Phase(BaseModel):
    """Rank 0's steps on `images` of `side` px. `gflops` is the network's arithmetic in a second."""

    side: int
    images: int
    times: StepTimes
    gflops: float
    trace: str


class Profile(Record):
    FILE = "profile.json"
    peak_gflops: float
    phases: list[Phase]
    capture_failure: str | None

    def lines(self) -> Iterator[str]:
        for phase in self.phases:
            times = phase.times
            yield (
                f"A step on {phase.images} images of {phase.side} px takes {times.total:.1f} ms, "
                f"at {phase.gflops / self.peak_gflops:.0%} of a matrix product's {self.peak_gflops:,.0f} GFLOP/s."
            )
            yield f"  Traced: waiting for data {times.waiting:.1f} ms, host {times.host:.1f}, device {times.device:.1f}"
            parts = ", ".join(f"{part} {milliseconds:.1f}" for part, milliseconds in times.parts.items())
            yield f"  By part: {parts}" if parts else "  It replays as one graph."
            yield f"  Trace: {phase.trace}"
        if self.capture_failure:
            yield f"The step could not be captured: {self.capture_failure}"


def profile_rank(plan: Plan, run: Run, cores: int) -> None:
    trainer, loader, spec = make_trainer(plan, cores)
    learner, found = trainer.learner, []
    with closing(learner), tempfile.TemporaryDirectory() as scratch:
        for epoch in phases(trainer):
            side, images = loader.sampler.side(epoch), -(-loader.sampler.batch(epoch) // plan.workers)
            count = min(max(TIMED_PIXELS[plan.hardware.kind] // (images * side**2), FEWEST_STEPS), MOST_STEPS)
            file = Path(scratch, f"trace-{side}.json.gz")
            times, trace = time_steps(trainer, epoch, count, file), storage.join(run.uri, file.name)
            work = PASSES * images * measure_size(spec, plan.preprocessing.bands, len(loader.classes), side).gflops
            found.append(Phase(side=side, images=images, times=times, gflops=1000 * work / times.total, trace=trace))
            if learner.ranks.rank == 0:
                storage.write_bytes(trace, file.read_bytes())
        failure = learner.capture_failure
    if learner.ranks.rank == 0:
        run.write(Profile(peak_gflops=peak_gflops(plan.hardware), phases=found, capture_failure=failure))
