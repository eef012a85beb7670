"""How many one-worker trials share a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

from detectors.build import measure_size
from detectors.errors import DeviceMemoryError
from detectors.training.profiling import memory_share
from ray_jobs.cluster.resources import Machines
from ray_jobs.training.plan import Plan
from ray_jobs.training.worker import make_trainer

MOST_TRIALS = 8
MARGIN = 1.25
"""For batches with more objects than those that were measured."""


def most_useful(machines: Machines, trials: int) -> int:
    """Each trial needs a core, and no GPU should be idle while another is shared."""
    return max(min(MOST_TRIALS, machines.cores_per_worker(1), math.ceil(trials / sum(machines.gpus))), 1)


def heaviest(plans: Sequence[Plan]) -> Plan:
    """The one with the most arithmetic in a step on whole chips, which stands for its memory."""
    gflops = {spec: measure_size(spec).gflops for spec in {plan.model for plan in plans}}
    return max(plans, key=lambda plan: gflops[plan.model] * plan.amounts().full_size_batch * plan.preprocessing.side**2)


def fitting(plan: Plan, cores: int) -> int:
    """How many such trials fit in a GPU's memory.

    It takes a few steps, and needs a process and a GPU to itself.
    """
    try:
        return max(int(1 / (MARGIN * memory_share(make_trainer(plan, cores)[0]))), 1)
    except DeviceMemoryError:  # the trial itself will report that
        return 1
