"""A variant's size, and its speed split as in the DCFF paper's eq. 12."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
import torch

from data_io.loader import ChipReader
from detectors.build import measure_size
from detectors.inference.detect import propose, select
from ray_jobs.prediction.predictor import load_weights
from ray_jobs.store.runs import Cost, Run
from ray_jobs.training.plan import Plan
from ray_jobs.training.planner import Planned

WARM_UP_CHIPS, MIN_CHIPS, MAX_CHIPS, SECONDS = 2, 3, 200, 1.0


def measure_costs(variants: Sequence[Sequence[Planned]], on_cluster: bool) -> None:
    """Times one trained seed of each variant that has no timing yet,
    one at a time and after all training.
    """
    for trials in variants:
        done = [planned for planned in trials if planned.run.is_done()]
        if not done or any(planned.run.read(Cost) for planned in done):
            continue
        plan, run, cores = done[0].plan, done[0].run, done[0].machines.cores_per_worker(1)
        if on_cluster:
            import ray

            # A whole GPU, or all of a node's cores, so that nothing runs beside it.
            task = ray.remote(_measure).options(num_cpus=cores, num_gpus=int(plan.hardware.kind == "cuda"))
            run.write(ray.get(task.remote(plan, run, cores)))
        else:
            run.write(_measure(plan, run, cores))


def _measure(plan: Plan, run: Run, cores: int) -> Cost:
    torch.set_num_threads(cores)
    weights, hardware, preprocessing = load_weights(run.weights), plan.hardware, plan.preprocessing
    header, model = weights.header, hardware.place(weights.model.folded())
    reader, laps = ChipReader(plan.dataset, "val", preprocessing), list[list[float]]()
    while len(laps) < WARM_UP_CHIPS + MIN_CHIPS or (
        len(laps) < MAX_CHIPS and laps[-1][-1] - laps[WARM_UP_CHIPS][0] < SECONDS
    ):
        pixels, lap = reader[len(laps) % len(reader.index)].pixels, [time.perf_counter()]
        images, extents = preprocessing.framed([pixels])
        batch = hardware.network_input(images, model.device)
        getattr(torch, hardware.kind).synchronize()
        lap.append(time.perf_counter())
        guesses = propose(model, hardware, batch)
        getattr(torch, hardware.kind).synchronize()
        lap.append(time.perf_counter())
        select(guesses, extents, header.confidence, header.nms_iou)
        laps.append([*lap, time.perf_counter()])
    preparing, inference, selecting = 1000 * np.diff(laps[WARM_UP_CHIPS:]).mean(axis=0)
    device = torch.cuda.get_device_name() if hardware.kind == "cuda" else f"{cores} CPU core(s)"
    return Cost(
        **measure_size(header.spec, header.bands, len(header.classes))._asdict(),
        device=f"{device}, {hardware.precision}, {preprocessing.side} px",
        preparing_ms=preparing,
        inference_ms=inference,
        selecting_ms=selecting,
    )
