"""The parts of `benchmarks.gpu`.

Each gives rows of: what is measured, satdet, the peer, the ratio and the goal.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from benchmarks import accuracy, scene
from benchmarks.commands import SATDET, measure, train_peer
from benchmarks.throughput import Case
from data_io.dataset import Dataset
from data_io.preparation.prepare import prepare
from data_io.synthetic.ground import write_ground_scenes
from detectors.threads import local_cores
from ray_jobs.experiment import load_experiment
from ray_jobs.sweeps import sharing
from ray_jobs.training.plan import Plan
from ray_jobs.training.planner import open_planner

Rows = Iterator[tuple[str, str, str, str, str]]
SCENES_A_JOB = 12


class Size(NamedTuple):
    """`chips` of `side` px are for throughput,
    and `small_chips` of `small_side` px for the rest.
    """

    chips: int
    side: int
    small_chips: int
    small_side: int
    peer_epochs: int
    epochs: tuple[int, ...]
    trial_epochs: int


FULL = Size(912, 800, 240, 320, peer_epochs=50, epochs=(4, 8, 16), trial_epochs=10)
REHEARSAL = Size(24, 64, 12, 96, peer_epochs=1, epochs=(1,), trial_epochs=1)


class Bench(NamedTuple):
    scratch: Path
    size: Size
    data: str | None

    @property
    def source(self) -> str:
        return self.data or str(self.scratch / "small/data.yaml")

    def dataset(self) -> Dataset:
        return prepare(self.source, self.scratch / "prepared")


def write_data(bench: Bench) -> None:
    """The large scenes come from many processes, each in a folder of its own,
    and are then put together.
    """
    size, large = bench.size, bench.scratch / "large"
    with ProcessPoolExecutor(local_cores(), get_context("fork")) as pool:
        small = str(bench.scratch / "small"), size.small_chips, size.small_chips // 4, size.small_side
        jobs = [pool.submit(write_ground_scenes, *small)] + [
            pool.submit(write_ground_scenes, f"{large}-{job}", SCENES_A_JOB, int(job < 16), size.side, job)
            for job in range(size.chips // SCENES_A_JOB)
        ]
        descriptions = [Path(job.result()) for job in jobs[1:]]
    for job, description in enumerate(descriptions):
        for file in description.parent.glob("*/*/*"):
            target = large / file.parent.relative_to(description.parent) / f"{job}_{file.name}"
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
    shutil.copy(descriptions[0], large)


def tests(bench: Bench) -> Rows:
    command = [sys.executable, "-m", "pytest", "--numprocesses=4", "--dist=load", "-q", "tests/detectors/test_cuda.py"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.stdout)
    yield "CUDA tests", done.stdout.splitlines()[-1], "", "", ""


def throughput(bench: Bench, batch: int, goal: str, compiled: bool) -> Rows:
    """The second epoch's steps, with the data in memory."""
    case, size = Case(bench.scratch / "large", bench.size.side, batch, 2), bench.size
    ours, peer = case.run_satdet(f"compile={compiled}"), case.run_peer(sys.executable, {"compile": compiled})
    title = f"YOLOv8s at {size.side} px, batch {batch}{', both compiled' * compiled}: images a second"
    yield (
        title,
        f"{size.chips / ours.epoch:.0f}",
        f"{size.chips / peer.epoch:.0f}",
        f"{peer.epoch / ours.epoch:.1f}",
        goal,
    )


def time_to_accuracy(bench: Bench) -> Rows:
    dataset = bench.dataset()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        peer = accuracy.run_peer(sys.executable, dataset, bench.size.peer_epochs, scratch)
        for epochs in bench.size.epochs:
            ours = accuracy.run_satdet(bench.source, dataset, "yolov8s", f"recipe.epochs={epochs}")
            if ours.map50_95 >= peer.map50_95:
                break
    own_text, peer_text = (f"{each.seconds:.0f} s to {each.map50_95:.3f}" for each in (ours, peer))
    ratio = f"{peer.seconds / ours.seconds:.1f}" if ours.map50_95 >= peer.map50_95 else "not reached"
    yield "YOLOv8n: whole commands, to the peer's mAP50:95", own_text, peer_text, ratio, "5"


def trials(bench: Bench) -> Rows:
    """Whole commands of equal epochs. Both sides run as many at once as a sweep would choose."""
    settings, dataset = ["model.scale=n", f"recipe.epochs={bench.size.trial_epochs}"], bench.dataset()
    with open_planner(dataset.uri, bench.scratch / "home", in_process=True) as planner:
        planned = planner.plan(load_experiment("yolov8s", [*settings, "workers=1"]))
    count = _per_gpu(planned.plan) if planned.plan.hardware.kind == "cuda" else 2

    def ours(seed: int, scratch: str) -> None:
        places = "--data", dataset.uri, "--home", scratch
        measure(*SATDET, "train", "yolov8s", *places, "--in-process", *settings, f"seed={seed}", scratch=scratch)

    def peer(seed: int, scratch: str) -> None:
        options = {"imgsz": dataset.preprocessing().side, "epochs": bench.size.trial_epochs, **accuracy.TUNED}
        options |= {"seed": seed, "workers": max(local_cores() // count, 1)}
        train_peer(sys.executable, "yolov8n", f"{scratch}/data.yaml", options, scratch)

    folders, rates = [bench.scratch / f"trial-{seed}" for seed in range(count)], []
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(partial(accuracy.write_for_peer, dataset), folders))
        for trial in (ours, peer):
            started = time.perf_counter()
            list(pool.map(trial, range(count), map(str, folders)))
            rates.append(3600 * count / (time.perf_counter() - started))
    title = f"YOLOv8n, {bench.size.trial_epochs} epochs, {count} at once: trials an hour"
    yield title, f"{rates[0]:.0f}", f"{rates[1]:.0f}", f"{rates[0] / rates[1]:.1f}", "3"


def _per_gpu(plan: Plan) -> int:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # which gives its memory back when it ends
        return min(pool.submit(sharing.fitting, plan, local_cores()).result(), sharing.MOST_TRIALS, local_cores())


def large_scene(bench: Bench) -> Rows:
    settings = ["recipe.epochs=4"] if bench.size == FULL else ["recipe.epochs=1", "model.scale=n"]
    places = "--data", bench.source, "--home", bench.scratch / "home"
    done = measure(
        *SATDET, "train", "yolov8s", *places, "--in-process", "--json", *settings, scratch=str(bench.scratch)
    )
    with redirect_stdout(sys.stderr):
        results = scene.compare(json.loads(done.output)["weights"], bench.source, sys.executable, FULL.side, 1)
    ours, peer = next(iter(results.values())), results["SAHI, tuned"]
    own_text, peer_text = (f"{each.seconds[0]:.2f} s, mAP50:95 {each.metrics.map50_95:.3f}" for each in (ours, peer))
    yield (
        f"A {scene.SIDE:,} px scene, beside SAHI",
        own_text,
        peer_text,
        f"{peer.seconds[0] / ours.seconds[0]:.1f}",
        "5",
    )


PARTS: dict[str, Callable[[Bench], Rows]] = {
    "tests": tests,
    "batch-16": partial(throughput, batch=16, goal="2", compiled=False),
    "batch-4": partial(throughput, batch=4, goal="4", compiled=False),
    "accuracy": time_to_accuracy,
    "scene": large_scene,
    "trials": trials,
    "batch-16-compiled": partial(throughput, batch=16, goal="2", compiled=True),
    "batch-4-compiled": partial(throughput, batch=4, goal="4", compiled=True),
}
