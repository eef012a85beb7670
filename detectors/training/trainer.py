"""The training loop. A Ray worker and a plain process both iterate `Trainer.epochs()`."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice

import torch
from torch import Tensor

from detectors.checkpoint import Checkpoint, Unfinished
from detectors.errors import DeviceMemoryError, RunError
from detectors.evaluation.metrics import Metrics, compute_metrics
from detectors.hardware import generator
from detectors.inference.detect import SCORING_CONFIDENCE, detect
from detectors.structures import Detections, HeldOutBatch, Truth
from detectors.training.feed import Feed, Source
from detectors.training.history import EpochRecord
from detectors.training.learner import Learner
from detectors.training.replay import Losses

MEASURED_PIXELS = 256 * 64**2
TRIAL_BATCHES, FREEZING_TOLERANCE = 3, 1.05


@dataclass
class _Epoch:
    """An epoch under way. The sums of its losses stay on the device."""

    started: float
    frozen: bool
    steps: int
    sums: dict[str, Tensor]

    def so_far(self) -> Unfinished:
        sums, seconds = {name: float(total) for name, total in self.sums.items()}, time.perf_counter() - self.started
        return Unfinished(steps=self.steps, sums=sums, seconds=seconds, frozen=self.frozen)


class Trainer:
    """Trains a model epoch by epoch, and validates it.

    With `choose_best` the result is the epoch with the best validation mAP50:95, and otherwise the
    last.
    """

    def __init__(self, learner: Learner, data: Source, choose_best: bool, seed: int = 0) -> None:
        self.learner, self.data, self.choose_best, self._seed = learner, data, choose_best, seed
        self.feed = Feed(data, learner.model.head, learner.settings.tiny_boxes, learner.ranks, learner.model.device)
        self.history: list[EpochRecord] = []
        self.progress = 0.0
        """Epochs done, with the fraction of the current one."""
        self.interruption: Exception | None = None
        """Another thread may set this, and the next step raises it."""
        self.between_steps: Callable[[], None] = lambda: None
        """Called after each step of `epochs`, when a checkpoint may be taken."""
        self._best: dict[str, Tensor] = {}
        self._under_way: _Epoch | None = None
        self._resumed: Unfinished | None = None

    def epochs(self) -> Iterator[EpochRecord]:
        """Trains and validates the epochs that are left, and yields after each."""
        for epoch in range(len(self.history), self.learner.settings.epochs):
            losses, started = self._train(epoch)
            trained = time.perf_counter()
            record = EpochRecord(
                epoch=epoch + 1,
                losses=losses,
                lr=self.learner.settings.lr_for(*self._marks(epoch)[-2:]),
                metrics=self.evaluate("val"),
                train_seconds=trained - started,
                validation_seconds=time.perf_counter() - trained,
                finished_at=time.time(),
                capture_failure=self.learner.capture_failure,
            )
            self.history.append(record)
            if self.choose_best and self.chosen() is record:
                self._best = copy.deepcopy(self.learner.ema.state_dict())
            yield record

    def steps(self, epoch: int, may_freeze: bool = True, first: int = 0) -> Iterator[Losses]:
        """Takes the epoch's steps from the one numbered `first`, and yields after each."""
        # Whole chips are mostly background. Their statistics would upset weights that were learned
        # on crops.
        self.learner.freeze_statistics(may_freeze and self.data.follows_crops(epoch))
        marks = self._marks(epoch)
        schedule = self.learner.schedule(marks)
        with self._fitting_a_batch(epoch):
            for number, step in enumerate(self.feed.steps(epoch, first), first):
                if self.interruption:
                    raise self.interruption
                self._seed_layers(epoch, number)
                losses = self.learner.step(step, schedule[number])
                self.progress = marks[number + 1]
                yield losses

    def _seed_layers(self, epoch: int, step: int) -> None:
        """For the layers that draw: stochastic depth, and a two-stage head's samples."""
        generator(self.learner.model.device).manual_seed(hash((self._seed, epoch, step, self.learner.ranks.rank)))

    def _measure_statistics(self, epoch: int) -> None:
        """Sets batch norm's running statistics from the final weights on many
        of this epoch's crops.

        A running average lags behind the weights, and small batches hide the variance between
        images.
        """
        with self._fitting_a_batch(epoch), closing(self.feed.steps(epoch)) as steps:
            first = next(steps)
            count = MEASURED_PIXELS * self.learner.ranks.size // (first.batch * first.canvas.side**2)
            self.learner.measure_statistics(chain([first], islice(steps, max(count - 1, 0))))

    def _freezing_is_harmless(self, epoch: int) -> bool:
        """Whether the running statistics serve the epoch's first batches about
        as well as their own do.

        Early in a training they may not, and freezing would then multiply the loss.
        """
        self._seed_layers(epoch, 0)
        with self._fitting_a_batch(epoch):
            trials = [
                [self.learner.trial_loss(step, frozen) for frozen in (True, False)]
                for step in islice(self.feed.steps(epoch), TRIAL_BATCHES)
            ]
        frozen, unfrozen = map(sum, zip(*trials, strict=True))
        return frozen <= FREEZING_TOLERANCE * unfrozen

    def _fitting_a_batch(self, epoch: int) -> AbstractContextManager[None]:
        batch = "recipe.full_size_batch" if self.data.follows_crops(epoch) else "recipe.batch"
        return _fitting_in_memory(f"{batch} or data.tile")

    def _marks(self, epoch: int) -> list[float]:
        """The fractional epochs at which its steps start and end."""
        steps = self.data.steps(epoch)
        return [epoch + step / steps for step in range(steps + 1)]

    def _begin(self, epoch: int) -> _Epoch:
        started, resumed, self._resumed = time.perf_counter(), self._resumed, None
        if resumed:
            device = self.learner.model.device
            sums = {name: torch.tensor(total, device=device) for name, total in resumed.sums.items()}
            return _Epoch(started - resumed.seconds, resumed.frozen, resumed.steps, sums)
        on_whole_chips = self.data.follows_crops(epoch)
        if on_whole_chips and not self.data.follows_crops(epoch - 1):
            self._measure_statistics(epoch - 1)
        return _Epoch(started, on_whole_chips and self._freezing_is_harmless(epoch), 0, {})

    def _train(self, epoch: int) -> tuple[dict[str, float], float]:
        """The epoch's mean losses, and when it would have started had nothing interrupted it."""
        own = self._under_way = self._begin(epoch)
        for losses in self.steps(epoch, own.frozen, own.steps):
            own.sums = {name: loss + own.sums.get(name, 0) for name, loss in losses.items()}
            own.steps += 1
            self.between_steps()
        self._under_way = None
        means = torch.stack(list(own.sums.values())) / own.steps
        if not all(self.learner.ranks.gather(bool(means.isfinite().all()) and self.learner.is_finite())):
            kept = f"The checkpoint of epoch {epoch} is kept. " if epoch else ""
            raise RunError(
                f"The loss or the weights became NaN or infinite in epoch {epoch + 1}. {kept}Lower recipe.lr."
            )
        self.learner.share_statistics()
        return dict(zip(own.sums, means.tolist(), strict=True)), own.started

    def evaluate(self, split: str, confidence: float | None = None) -> Metrics:
        """Scores the averaged weights.

        Each rank detects in its share of the images, and all get the result.
        """
        shares = self.learner.ranks.gather(self.detect(self.data.held_out(split)))
        everyone = {index: pair for share in shares for index, pair in share.items()}
        truths, detections = zip(*(everyone[index] for index in sorted(everyone)), strict=True)
        return compute_metrics(truths, detections, self.data.classes, confidence)

    def detect(self, batches: Iterable[HeldOutBatch]) -> dict[int, tuple[Truth, Detections]]:
        """Each image's objects and the averaged weights' detections, by its place in its split."""
        hardware, nms_iou = self.learner.hardware, self.learner.settings.nms_iou
        model = hardware.place(self.learner.ema.folded())
        results: dict[int, tuple[Truth, Detections]] = {}
        for batch in batches:
            with _fitting_in_memory("data.tile"):
                found = detect(model, hardware, batch.images, batch.extents, SCORING_CONFIDENCE, nms_iou)
            results.update(zip(batch.indices, zip(batch.truths, found, strict=True), strict=True))
        return results

    def chosen(self) -> EpochRecord:
        """The epoch whose weights are the result so far. The later one wins a tie."""
        if self.choose_best:
            return max(reversed(self.history), key=lambda record: record.metrics.map50_95)
        return self.history[-1]

    def conclude(self) -> Metrics:
        """Puts the chosen weights in `learner.ema`,
        and scores them on images that did not choose them.
        """
        validation = self.chosen().metrics
        if not self.choose_best:
            return validation
        self.learner.ema.load_state_dict(self._best)
        return self.evaluate("test", validation.confidence)

    def checkpoint(self) -> Checkpoint:
        """Rank 0's is all that any rank needs to go on, also from the middle of an epoch."""
        groups, scaler = self.learner.state()
        unfinished = self._under_way.so_far() if self._under_way else self._resumed
        return Checkpoint(groups | {"best": self._best}, scaler, self.history, unfinished)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.learner.restore(checkpoint.groups, checkpoint.scaler)
        self._best = checkpoint.groups.get("best", {})
        self.history, self._resumed, self._under_way = list(checkpoint.history), checkpoint.unfinished, None
        epoch = len(self.history)
        self.progress = self._marks(epoch)[self._resumed.steps] if self._resumed else float(epoch)


@contextmanager
def _fitting_in_memory(settings: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise DeviceMemoryError(f"A batch does not fit in the GPU's memory. Lower {settings}.") from None
