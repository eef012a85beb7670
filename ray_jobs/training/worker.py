"""What each rank does, under Ray or in a plain process."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Literal

import numpy as np
import torch

from data_io import pictures, storage
from data_io.loader import HELD_OUT_PIXELS, Loader
from detectors import boxes as box_ops
from detectors.build import build_model, fit_to_boxes
from detectors.checkpoint import Checkpoint
from detectors.errors import DamagedError, InputError, PreemptedError, RunError, WorkerError
from detectors.hardware import Hardware
from detectors.spec import ModelSpec
from detectors.structures import Array
from detectors.training.learner import Learner
from detectors.training.ranks import Ranks
from detectors.training.trainer import Trainer
from detectors.transfer import transfer
from detectors.weights import Weights, WeightsHeader
from ray_jobs.prediction.predictor import BATCH_PIXELS, Predictor, load_weights
from ray_jobs.store.lease import LeaseLostError, require_lease
from ray_jobs.store.logs import logging_to
from ray_jobs.store.runs import Result, Run
from ray_jobs.terminal import log, say
from ray_jobs.training.checkpoint_writer import CheckpointWriter
from ray_jobs.training.plan import Plan

PICTURED_CHIPS = 4

RankTask = Callable[[Plan, Run, int], None]
"""What each rank runs, given its number of cores."""


def make_trainer(plan: Plan, cores: int) -> tuple[Trainer, Loader, ModelSpec]:
    """This rank's trainer before its first step,
    with its data and the spec as fitted to that data.
    """
    Hardware.detect(plan.hardware.kind)  # the plan may have been made on another node
    on_cpu = plan.hardware.kind == "cpu"
    torch.set_num_threads(cores if on_cpu else 1)
    ranks, manifest = Ranks(), plan.dataset.manifest
    start = load_weights(plan.start.uri, plan.start.sha256) if plan.start else None
    loader = Loader(
        plan.dataset,
        plan.preprocessing,
        plan.recipe,
        plan.amounts(),
        seed=plan.seed,
        rank=ranks.rank,
        ranks=ranks.size,
        threads=1 if on_cpu else min(cores, 8),
        held_out_pixels=HELD_OUT_PIXELS if on_cpu else BATCH_PIXELS["cuda"],
        seen=start.scenes if start else None,
    )
    spec = fit_to_boxes(plan.model, box_ops.sides(loader.readers["train"].index.boxes) * plan.preprocessing.scale)
    torch.manual_seed(plan.seed)
    model = build_model(spec, plan.preprocessing.bands, len(manifest.classes))
    if start:
        transfer(start, model, manifest.classes, plan.preprocessing.bands)
    has_test = "test" in manifest.splits and len(loader.labelled("test")) > 0
    learner = Learner(model, plan.recipe, plan.hardware, ranks, plan.sync_norm, plan.compile)
    return Trainer(learner, loader, has_test, plan.seed), loader, spec


def train_rank(plan: Plan, run: Run, cores: int, token: str) -> None:
    """Trains from the run's checkpoint, if it has one, and stores the result. `token` is its lease.

    A failure is logged, and raised as an error that needs no traceback and that points to the log.
    """
    rank = Ranks().rank
    with logging_to(run, f"rank-{rank}"):
        try:
            _train(plan, run, cores, token)
        except (InputError, LeaseLostError, PreemptedError):
            raise
        except RunError as error:
            raise type(error)(f"{error} The log is in {run.logs}.") from error
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise WorkerError(f"Rank {rank} failed with {cause} The log is in {run.logs}.") from error


def _train(plan: Plan, run: Run, cores: int, token: str) -> None:
    trainer, loader, spec = make_trainer(plan, cores)
    ranks, recipe, manifest = trainer.learner.ranks, plan.recipe, plan.dataset.manifest
    # Read once for all ranks: a worker of an earlier attempt may still be replacing it.
    if saved := ranks.first(_whole_checkpoint(run) if ranks.rank == 0 else None):
        trainer.restore(Checkpoint.from_bytes(saved, run.checkpoint))
    del saved
    resumed_from_epoch = len(trainer.history)
    log.debug(
        "Training from epoch %.2f with torch %s, %d core(s): %s",
        trainer.progress,
        torch.__version__,
        cores,
        plan.parameters(),
    )

    with (
        closing(trainer.learner),
        CheckpointWriter(run, token, trainer) if ranks.rank == 0 else nullcontext() as writer,
    ):
        for record in trainer.epochs():
            losses = ", ".join(f"{name} {value:.4g}" for name, value in record.losses.items())
            log.debug(
                "Epoch %d in %.1f s: %s; mAP50 %.3f", record.epoch, record.train_seconds, losses, record.metrics.map50
            )
            if writer:
                writer.save()
    metrics = trainer.conclude()
    if ranks.rank != 0:
        return

    header = WeightsHeader(
        spec=spec,
        bands=plan.preprocessing.bands,
        classes=manifest.classes,
        preprocessing=plan.preprocessing.model_dump(),
        largest_object=box_ops.sides(loader.readers["train"].index.boxes).max(),
        confidence=metrics.confidence,
        nms_iou=recipe.nms_iou,
        data=manifest.settings.given(),
        files=list(plan.parts.files),
    )
    weights = Weights(trainer.learner.ema, header, _scenes_learned(loader))
    require_lease(run, token)
    storage.write_bytes(run.weights, data := weights.to_bytes())
    storage.write_bytes(run.picture, _picture(Predictor(weights, plan.hardware), loader))
    train_seconds = sum(record.train_seconds for record in trainer.history)
    split: Literal["val", "test"] = "test" if trainer.choose_best else "val"
    index = loader.readers[split].index
    run.write(
        Result(
            metrics=metrics,
            split=split,
            epoch=trainer.chosen().epoch,
            resumed_from_epoch=resumed_from_epoch,
            images_per_second=manifest.splits["train"].chips * recipe.epochs / train_seconds,
            seen_scenes=index.scenes_outside(loader.scored[split]),
            weights_sha256=hashlib.sha256(data).hexdigest(),
        )
    )
    storage.remove(run.earlier_checkpoint)


def _whole_checkpoint(run: Run) -> bytes | None:
    """The latest that matches its checksum."""
    for uri in filter(storage.exists, (run.checkpoint, run.earlier_checkpoint)):
        try:
            Checkpoint.from_bytes(data := storage.read_bytes(uri), uri)
            return data
        except DamagedError:
            say(f"{uri} is damaged, so its epochs are trained again.")
            storage.remove(uri)  # or it would take the place of the one before it
    return None


def _scenes_learned(loader: Loader) -> Array | None:
    """The thumbnails of this training's scenes, and of the starting weights'.

    A data set of format 1 has none.
    """
    known = [each for each in (loader.readers["train"].index.thumbnails, loader.seen) if each is not None and len(each)]
    return np.unique(np.concatenate(known), axis=0) if known else None


def _picture(predictor: Predictor, loader: Loader) -> bytes:
    reader, panels = loader.readers["val"], []
    for chip in pictures.spread(loader.labelled("val"), PICTURED_CHIPS):
        pixels, truth = reader[chip]
        [found] = predictor.detect_windows([pixels])
        title = f"{len(found)} found, {len(truth)} labelled in {reader.index.scene[chip].decode()}"
        panels.append(pictures.panel(pictures.as_image(pixels, predictor.preprocessing.stretch), found, title))
    return pictures.sheet(panels, loader.classes)
