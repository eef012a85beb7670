"""A data set as training needs it: planned samples, their chips, and held-out batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from data_io.augment import DRAWS, Augmentation, Composer
from data_io.cache import ShardCache
from data_io.dataset import ChipIndex, Dataset
from data_io.preprocessing import Preprocessing
from data_io.sampling import POOL_SHARDS, Amounts, EpochPlan, Sampler
from data_io.shards import SHARD_BYTES, StoredFile
from detectors import boxes as box_ops
from detectors.samples import Samples
from detectors.structures import Array, HeldOutBatch, Truth, Window
from detectors.threads import ahead

HELD_OUT_PIXELS = 2 * 640**2
"""The default size of a held-out batch.

Ranks take whole batches, so the arithmetic is the same at any world size.
"""
PLANNED_STEPS, PLANNED_PIXELS = 64, 2**26
"""Steps are planned this many at a time, or fewer if they would show more pixels."""


class Chip(NamedTuple):
    pixels: Array
    truth: Truth


class ChipReader:
    """The stretched chips of one split, by number."""

    def __init__(self, dataset: Dataset, split: str, preprocessing: Preprocessing) -> None:
        self.index, self.shards = dataset.index(split), dataset.manifest.splits[split].shards
        self.cache = ShardCache(dataset.uri, preprocessing)

    def __getitem__(self, chip: int) -> Chip:
        return Chip(self.pixels(chip), self.index.truth(chip))

    def pixels(self, chip: int) -> Array:
        return self.cache.chip(self.shards[self.index.shard[chip]], self.index.place[chip])


class Loader:
    """The samples depend on the seed, and not on ranks, threads or the cache.

    `seen` are the thumbnails of the scenes that the starting weights learned. They are not scored.
    """

    def __init__(
        self,
        dataset: Dataset,
        preprocessing: Preprocessing,
        augmentation: Augmentation,
        amounts: Amounts,
        *,
        seed: int,
        rank: int = 0,
        ranks: int = 1,
        threads: int = 1,
        held_out_pixels: int = HELD_OUT_PIXELS,
        seen: Array | None = None,
    ) -> None:
        self.classes, self.threads = dataset.manifest.classes, threads
        self.readers = {split: ChipReader(dataset, split, preprocessing) for split in dataset.manifest.splits}
        index, self.seen = self.readers["train"].index, seen
        self.scored = {
            split: _scored(own.index, index, seen) for split, own in self.readers.items() if split != "train"
        }
        self.chip_sizes = index.sizes()
        self.sampler = Sampler(index, preprocessing, augmentation, amounts, seed)
        self._composer = Composer(index, preprocessing.scale, augmentation)
        self._preprocessing, self._held_out_pixels = preprocessing, held_out_pixels
        self._seed, self._rank, self._ranks = seed, rank, ranks

    def labelled(self, split: str) -> Array:
        """The chips of a held-out split that are scored and hold an object."""
        return self.readers[split].index.with_objects(self.scored[split])

    def steps(self, epoch: int) -> int:
        return self.sampler.steps(epoch)

    def follows_crops(self, epoch: int) -> bool:
        return self.sampler.follows_crops(epoch)

    def blank_pixel(self) -> Array:
        """(bands,), in the chips' type."""
        return self._preprocessing.blank(1, 1).ravel()

    def chip(self, number: int) -> Array:
        """A training chip's pixels."""
        return self.readers["train"].pixels(number)

    def chips(self) -> Iterator[tuple[int, Array]]:
        """Every training chip with its number, shard after shard."""
        reader = self.readers["train"]
        for shard, _ in enumerate(ahead((partial(reader.cache.fetch, each) for each in reader.shards), self.threads)):
            for number in np.flatnonzero(reader.index.shard == shard).tolist():
                yield number, reader.pixels(number)

    def training(self, epoch: int, streamed: bool, first_step: int = 0) -> Iterator[Samples]:
        """Yields an epoch's planned samples, several steps at a time.

        If the chips are `streamed`, and so read for every step, their shards are fetched ahead of
        the steps, from `first_step` on.
        """
        plan, reader, batch = self.sampler.plan(epoch), self.readers["train"], self.sampler.batch(epoch)
        size = batch * int(np.clip(PLANNED_PIXELS // (batch * plan.side**2), 1, PLANNED_STEPS))
        starts = range(0, len(plan.chips), size)
        planned = ahead((partial(self._samples, plan, epoch, start, size) for start in starts), min(self.threads, 1))
        upcoming: list[Sequence[StoredFile]] = [[reader.shards[shard] for shard in pool] for pool in plan.pools]
        upcoming.append(self.readers["val"].shards[:POOL_SHARDS] if "val" in self.readers else [])
        # The next pool arrives while this one is in use, unless fetching it would push this one
        # out.
        lookahead = 2 if streamed and reader.cache.limit >= 4 * POOL_SHARDS * SHARD_BYTES else 0
        fetcher, requested = ThreadPoolExecutor(2), 0
        try:
            for start, samples in zip(starts, planned, strict=True):
                if start + size <= first_step * batch:
                    requested = plan.pool[start]
                    yield samples
                    continue
                for pool in upcoming[requested : plan.pool[start] + lookahead] if lookahead else ():
                    requested += 1
                    for shard in pool:
                        fetcher.submit(reader.cache.fetch, shard)  # a failure shows when the shard is needed
                yield samples
        except BaseException:
            fetcher.shutdown(cancel_futures=True)
            raise
        fetcher.shutdown(wait=False)  # the last steps have yet to run

    def _samples(self, plan: EpochPlan, epoch: int, start: int, size: int) -> Samples:
        chips, focus = plan.chips[start : start + size], plan.focus[start : start + size]
        # Each image has its own stretch of the epoch's random numbers, however many are planned
        # with it.
        random = np.random.Generator(np.random.PCG64([self._seed, epoch, 1]).advance(start * DRAWS))
        draws = random.random((len(chips), DRAWS))
        return self._composer.compose(plan.side, chips, focus, draws, self.sampler.batch(epoch))

    def held_out(self, split: str) -> Iterator[HeldOutBatch]:
        scored = self.scored.get(split, np.arange(len(self.readers[split].index))).tolist()
        size = max(self._held_out_pixels // self._preprocessing.side**2, 1)
        groups = [scored[start : start + size] for start in range(0, len(scored), size)]
        own = groups[self._rank :: self._ranks]
        return ahead((partial(self._held_out_batch, split, chips) for chips in own), self.threads)

    def _held_out_batch(self, split: str, chips: list[int]) -> HeldOutBatch:
        read = [self.readers[split][chip] for chip in chips]
        images, extents = self._preprocessing.framed([chip.pixels for chip in read])
        truths = [
            truth.mapped(partial(box_ops.move, source=Window.around(pixels), target=extent))
            for (pixels, truth), extent in zip(read, extents, strict=True)
        ]
        return HeldOutBatch(images, truths, chips, extents)


def _scored(held_out: ChipIndex, training: ChipIndex, seen: Array | None) -> Array:
    """Copies of training scenes are left out too, unless they are all there is:
    then that score was asked for.
    """
    unseen = held_out.chips_not_in(seen)
    new = np.intersect1d(unseen, held_out.chips_not_in(training.thumbnails))
    return new if len(held_out.with_objects(new)) else unseen
