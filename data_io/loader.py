"""Streams one rank's share of a data set as batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from data_io.augment import Augmentation, Chip, compose
from data_io.cache import ShardCache
from data_io.dataset import Dataset
from data_io.preprocessing import Preprocessing
from data_io.sampling import POOL_SHARDS, EpochPlan, Sampler
from data_io.shards import SHARD_BYTES, StoredFile
from detectors import boxes as box_ops
from detectors.structures import Batch, HeldOutBatch, Truth, Window

HELD_OUT_PIXELS = 2 * 640**2
"""The size of a held-out batch. Ranks take whole batches, so the arithmetic is the same at any world size."""


class ChipReader:
    """The stretched chips of one split, by number."""

    def __init__(self, dataset: Dataset, split: str, preprocessing: Preprocessing) -> None:
        self.index, self.shards = dataset.index(split), dataset.manifest.splits[split].shards
        self.cache = ShardCache(dataset.uri, preprocessing)

    def __getitem__(self, chip: int) -> Chip:
        return Chip(
            self.cache.chip(self.shards[self.index.shard[chip]], self.index.place[chip]), self.index.truth(chip)
        )


class Loader:
    """`batch` is the total over all ranks. The batches depend on the seed, and not on ranks, threads or the cache."""

    def __init__(
        self,
        dataset: Dataset,
        preprocessing: Preprocessing,
        augmentation: Augmentation,
        *,
        epochs: int,
        batch: int,
        seed: int,
        rank: int = 0,
        ranks: int = 1,
        threads: int = 1,
    ) -> None:
        self.classes = dataset.manifest.classes
        self.readers = {split: ChipReader(dataset, split, preprocessing) for split in dataset.manifest.splits}
        self.sampler = Sampler(self.readers["train"].index, preprocessing, augmentation, epochs, batch, seed)
        self._preprocessing, self._augmentation = preprocessing, augmentation
        self._batch, self._seed, self._rank, self._ranks, self._threads = batch, seed, rank, ranks, threads

    def steps(self, epoch: int) -> int:
        return self.sampler.steps(epoch)

    def follows_crops(self, epoch: int) -> bool:
        return self.sampler.follows_crops(epoch)

    def training(self, epoch: int) -> Iterator[Batch]:
        plan, reader = self.sampler.plan(epoch), self.readers["train"]
        starts = range(0, len(plan.chips), self._batch)
        shares = (range(start + self._rank, start + self._batch, self._ranks) for start in starts)
        batches = self._ahead(partial(self._training_batch, plan, epoch, samples) for samples in shares)
        upcoming: list[Sequence[StoredFile]] = [[reader.shards[shard] for shard in pool] for pool in plan.pools]
        upcoming.append(self.readers["val"].shards[:POOL_SHARDS] if "val" in self.readers else [])
        # The next pool arrives while this one is in use, unless fetching it would push this one out.
        lookahead = 2 if reader.cache.limit >= 4 * POOL_SHARDS * SHARD_BYTES else 0
        fetcher, requested = ThreadPoolExecutor(2), 0
        try:
            for start, batch in zip(starts, batches, strict=True):
                for pool in upcoming[requested : plan.pool[start] + lookahead] if lookahead else ():
                    requested += 1
                    for shard in pool:
                        fetcher.submit(reader.cache.fetch, shard)  # a failure shows when the shard is needed
                yield batch
        finally:
            fetcher.shutdown(cancel_futures=True)

    def _training_batch(self, plan: EpochPlan, epoch: int, samples: range) -> Batch:
        reader = self.readers["train"]
        images, truths = self._preprocessing.blank(len(samples), plan.side), []
        for canvas, sample in zip(images, samples, strict=True):
            box = plan.focus[sample]
            focus = box_ops.centres(reader.index.boxes[box : box + 1])[0] if box >= 0 else None
            chips = [reader[chip] for chip in plan.chips[sample]]
            random = np.random.default_rng([self._seed, epoch, 1 + sample])
            truths.append(compose(canvas, chips, focus, self._preprocessing.scale, self._augmentation, random))
        return Batch(images, truths)

    def held_out(self, split: str) -> Iterator[HeldOutBatch]:
        count, size = len(self.readers[split].index), max(HELD_OUT_PIXELS // self._preprocessing.side**2, 1)
        groups = [range(start, min(start + size, count)) for start in range(0, count, size)]
        return self._ahead(partial(self._held_out_batch, split, chips) for chips in groups[self._rank :: self._ranks])

    def _held_out_batch(self, split: str, chips: range) -> HeldOutBatch:
        read = [self.readers[split][chip] for chip in chips]
        images, extents = self._preprocessing.framed([chip.pixels for chip in read])
        truths = [
            Truth(box_ops.move(truth.boxes, Window.around(pixels), extent), truth.labels)
            for (pixels, truth), extent in zip(read, extents, strict=True)
        ]
        return HeldOutBatch(images, truths, chips, extents)

    def _ahead[Made](self, makers: Iterable[Callable[[], Made]]) -> Iterator[Made]:
        """The makers' results in order, made by threads a little before they are needed."""
        if not self._threads:
            yield from (make() for make in makers)
            return
        pending: deque[Future[Made]] = deque()
        with ThreadPoolExecutor(self._threads) as pool:
            for make in makers:
                pending.append(pool.submit(make))
                if len(pending) > self._threads + 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
