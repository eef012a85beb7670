"""What each epoch shows, as a function of the seed and the epoch alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from data_io.augment import Augmentation
from data_io.dataset import ChipIndex
from data_io.preprocessing import Preprocessing
from detectors import boxes as box_ops
from detectors.structures import COARSEST_STRIDE, Array

POOL_SHARDS = 64
"""Chips are shuffled among this many shards at a time,
so that a data set larger than the cache streams through it.
"""
MIN_CROP = 64
CROP_IN_OBJECTS = 1.5
"""An automatic crop is this many times the side that nine objects in ten stay under."""
MAX_STEPS = 50_000
"""Small crops buy more steps from the same pixels.

Past this many they would only leave a GPU waiting, so they grow.
"""


class Amounts(NamedTuple):
    """The batches are totals over all ranks.

    `full_size_batch` is for the whole chips that follow crops.
    """

    epochs: int
    batch: int
    full_size_batch: int


@dataclass(frozen=True)
class EpochPlan:
    """Sample i is drawn from `chips[i]`, four for a mosaic,
    and shows box `focus[i]` unless that is -1.

    It needs only the shards in `pools[pool[i]]`.
    """

    side: int
    chips: Array
    focus: Array
    pool: Array
    pools: list[Array]


class Sampler:
    """Crops first, if objects are small beside the chips, and whole chips for the last epochs."""

    def __init__(
        self, index: ChipIndex, preprocessing: Preprocessing, settings: Augmentation, amounts: Amounts, seed: int
    ) -> None:
        self._index, self._settings, self._amounts, self._seed = index, settings, amounts, seed
        epochs, batch, _ = amounts
        self._full_side = preprocessing.side
        self._areas = box_ops.sides(index.window).prod(axis=1) * preprocessing.scale**2
        self._owners = index.owners()
        self._crop_epochs = epochs - math.ceil(round(epochs * settings.full_size_share, 6))
        if settings.crop == "auto":
            large = np.percentile(box_ops.sides(index.boxes).max(axis=1), 90) * preprocessing.scale
            economical = math.sqrt(self._areas.sum() * epochs / (batch * MAX_STEPS))
            crop = math.ceil(max(CROP_IN_OBJECTS * large, economical, MIN_CROP) / COARSEST_STRIDE) * COARSEST_STRIDE
        else:
            crop = self._full_side if settings.crop == "none" else settings.crop
        self.crop = min(crop, self._full_side)

    def side(self, epoch: int) -> int:
        return self.crop if epoch < self._crop_epochs else self._full_side

    def follows_crops(self, epoch: int) -> bool:
        return self.side(epoch) > self.side(0)

    def batch(self, epoch: int) -> int:
        return self._amounts.full_size_batch if self.follows_crops(epoch) else self._amounts.batch

    def steps(self, epoch: int) -> int:
        """An epoch is as many pixels as the split has, rounded up to whole batches."""
        side = self.side(epoch)
        samples = len(self._index) if side == self._full_side else self._areas.sum() / side**2
        return math.ceil(samples / self.batch(epoch))

    def plan(self, epoch: int) -> EpochPlan:
        random = np.random.default_rng([self._seed, epoch])
        side, total = self.side(epoch), self.steps(epoch) * self.batch(epoch)
        # From a stream of its own, so that a data set that fits in one pool trains the same however
        # it is sharded.
        shards = np.random.default_rng([self._seed, epoch, 2]).permutation(self._index.shard.max() + 1)
        pools = np.array_split(shards, math.ceil(len(shards) / POOL_SHARDS))
        members = [np.flatnonzero(np.isin(self._index.shard, pool)) for pool in pools]
        ends = np.cumsum([len(chips) for chips in members]) * total // len(self._index)
        counts = np.diff(ends, prepend=0)
        drawn = [self._draw(*pool, side < self._full_side, random) for pool in zip(members, counts, strict=True)]
        chips, focus = (np.concatenate(column) for column in zip(*drawn, strict=True))
        return EpochPlan(side, chips, focus, np.repeat(np.arange(len(pools)), counts), pools)

    def _draw(self, members: Array, count: int, cropped: bool, random: np.random.Generator) -> tuple[Array, Array]:
        chips = np.resize(random.permutation(members), count)
        focus = np.full(count, -1)
        objects = np.flatnonzero(np.isin(self._owners, members))
        if cropped and len(objects):
            centred = random.random(count) < self._settings.object_share
            focus[centred] = np.resize(random.permutation(objects), centred.sum())
            chips[centred] = self._owners[focus[centred]]
            # The others fall anywhere, in chips with no object too: that is how the model learns
            # background.
            areas = self._areas[members]
            chips[~centred] = random.choice(members, (~centred).sum(), p=areas / areas.sum())
        partners = random.choice(members, (count, 3 if self._settings.mosaic else 0))
        return random.permuted(np.column_stack([chips, partners]), axis=1), focus
