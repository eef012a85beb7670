"""Divides the machines between a sweep's trials. Nothing here needs Ray."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from detectors.errors import InputError
from ray_jobs.cluster.resources import Machines, Placement
from ray_jobs.training.planner import Planned

DDP_EFFICIENCY = 0.6
"""A GPU's speed at a quarter of a batch, as a share of its speed at the whole one.

docs/performance.md has the measurement.
"""


def trial_placement(planned: Planned, count: int, per_gpu: int = 1) -> Placement:
    """What each of `count` trials like this one takes.

    On CPUs, many one-core trials do more than a few wide ones, so a worker gets only the cores left
    over. Threads change rounding, so in a cluster that grows they follow from one node.
    """
    machines, workers = planned.machines, planned.plan.workers
    alone = machines.placement(workers)
    if per_gpu > 1 and (workers > 1 or not alone.gpus):
        raise InputError("per_gpu has no effect without one-worker trials on GPUs.")
    if alone.gpus:
        return replace(alone, cores=alone.cores // per_gpu, gpus=1 / per_gpu)
    cores = max(machines.cores) if machines.grows else sum(machines.cores)
    return replace(alone, cores=max(min(alone.cores, cores // (count * workers)), 1))


def describe_placement(trials: Sequence[Planned], pending: Sequence[Planned], per_gpu: int | None) -> Iterator[str]:
    """For `--dry-run`: a line for each kind of trial, and advice where there is a faster way."""
    kinds = Counter((trial_placement(each, len(trials), per_gpu or 1), each.machines) for each in pending)
    for (placement, machines), count in kinds.items():
        at_once = min(machines.slots(placement), count)
        more = ", and more as the cluster grows" if machines.grows and at_once < count else ""
        yield f"{count} trial(s) take {placement}. {at_once} run at once{more}."
        if placement.gpus and placement.workers > 1 and _sooner_alone(placement, machines, count):
            yield "With workers=1, each trial has one GPU, and the sweep should finish sooner on these GPUs."


def _sooner_alone(placement: Placement, machines: Machines, count: int) -> bool:
    speed_up: float = placement.workers * DDP_EFFICIENCY ** math.log(placement.workers, 4)
    return math.ceil(count / sum(machines.gpus)) < math.ceil(count / machines.slots(placement)) / speed_up
