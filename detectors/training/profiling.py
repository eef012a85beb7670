"""Measures a few steps of a training: where their time goes,
and how much of a GPU's memory they take.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import torch
from pydantic import BaseModel
from torch.profiler import DeviceType, ProfilerActivity

from detectors.hardware import Hardware
from detectors.training.feed import WAITING
from detectors.training.learner import PARTS, STEP
from detectors.training.trainer import Trainer

WARM_UP_STEPS = 3
"""A GPU replays its graph from the third step on."""
MATRIX_SIDE = {"cpu": 2048, "cuda": 8192}


class StepTimes(BaseModel):
    """Milliseconds for one step of one worker.

    `total` is timed alone, and the others under the profiler.

    `device` is the time in kernels, and `host` the rest of the time that it takes to start them. On
    a GPU they overlap. `parts` split the time on the host's clock, and are empty when the step is
    one graph.
    """

    total: float
    waiting: float
    host: float
    device: float
    parts: dict[str, float]


def time_steps(trainer: Trainer, epoch: int, count: int, trace: Path) -> StepTimes:
    """Takes steps of that epoch, so the trainer is of no use for a training afterwards."""
    hardware, steps = trainer.learner.hardware, _endless(trainer, epoch)
    _seconds(lambda: list(islice(steps, WARM_UP_STEPS)), hardware)
    total = _seconds(lambda: list(islice(steps, count)), hardware)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports each start and stop on stderr
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (hardware.kind == "cuda")]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        _seconds(lambda: list(islice(steps, count)), hardware)
    profiler.export_chrome_trace(str(trace))
    events, scale = profiler.key_averages(), 1e-3 / count
    on_host = {event.key: event.cpu_time_total * scale for event in events if event.device_type == DeviceType.CPU}
    if hardware.kind == "cuda":
        kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
        device, host = sum(event.self_device_time_total for event in kernels) * scale, on_host[STEP]
    else:
        device = sum(event.self_cpu_time_total for event in events if event.key.startswith("aten::")) * scale
        host = max(on_host[STEP] - device, 0)
    parts = {part: on_host[part] for part in PARTS if part in on_host}
    return StepTimes(total=1000 * total / count, waiting=on_host[WAITING], host=host, device=device, parts=parts)


def peak_gflops(hardware: Hardware) -> float:
    """The speed of a large matrix product."""
    side = MATRIX_SIDE[hardware.kind]
    matrix = torch.randn(side, side, device=hardware.kind).to(getattr(torch, hardware.precision))
    return 2 * side**3 / 1e9 / min(_seconds(lambda: matrix @ matrix, hardware) for _ in range(6))


def memory_share(trainer: Trainer) -> float:
    """The share of its GPU that this process needs for the training,
    if nothing else is using that GPU.
    """
    for epoch in phases(trainer):
        list(islice(_endless(trainer, epoch), WARM_UP_STEPS))
    trainer.detect(islice(trainer.data.held_out("val"), 1))
    free, total = torch.cuda.mem_get_info()
    outside_torch = total - free - torch.cuda.memory_reserved()
    return (torch.cuda.max_memory_reserved() + outside_torch) / total


def phases(trainer: Trainer) -> list[int]:
    """An epoch of crops and one of whole chips, or just one if the training has only one kind."""
    last = trainer.learner.settings.epochs - 1
    return [0, last] if trainer.data.follows_crops(last) else [0]


def _endless(trainer: Trainer, epoch: int) -> Iterator[object]:
    while True:
        yield from trainer.steps(epoch)


def _seconds(call: Callable[[], object], hardware: Hardware) -> float:
    getattr(torch, hardware.kind).synchronize()
    started = time.perf_counter()
    call()
    getattr(torch, hardware.kind).synchronize()
    return time.perf_counter() - started
