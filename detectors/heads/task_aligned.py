"""Task-aligned assignment (TOOD, arXiv 2108.07755) with YOLOv8's constants,
over real box-cell pairs only.

Which cells may answer for a box is geometry, so the host lists those pairs. The device then ranks
them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detectors import boxes as box_ops
from detectors.heads.base import Grid, Rows, Tables
from detectors.structures import Array, enumerate_groups

TOP_K = 10
SCORE_POWER, OVERLAP_POWER = 0.5, 6.0
TINY_REACH = 1.5
"""With `tiny_boxes`, a side counts as at least this many cells of the finest level."""


class Pairs(NamedTuple):
    """Candidates, grouped by box: the box, the cell within its image,
    and the pair's place in its group.
    """

    box: Array
    cell: Array
    rank: Array


def candidate_pairs(boxes: Array, grids: Sequence[Grid], tiny_boxes: bool) -> Pairs:
    """Every (box, cell) where the cell's centre lies inside the box."""
    if tiny_boxes:
        reach = np.maximum(box_ops.sides(boxes), TINY_REACH * grids[0].stride)
        boxes = box_ops.from_centres(box_ops.centres(boxes), reach)
    heights, widths, strides, starts = np.array(grids).T
    in_cells = boxes[:, None, :] / strides[:, None] - 0.5  # (boxes, levels, 4)
    first = np.maximum(np.floor(in_cells[..., :2]).astype(np.int64) + 1, 0)
    stop = np.minimum(np.ceil(in_cells[..., 2:]).astype(np.int64), np.stack([widths, heights], 1))
    spans = np.maximum(stop - first, 0)
    counts = spans.prod(axis=2)

    group, place = enumerate_groups(counts.ravel())
    box, level = np.divmod(group, len(grids))
    row, column = np.divmod(place, spans[box, level, 0])
    cell = starts[level] + (first[box, level, 1] + row) * widths[level] + first[box, level, 0] + column
    return Pairs(box, cell, enumerate_groups(counts.sum(axis=1))[1])


def ranking_tables(pairs: Pairs, batch: Array) -> tuple[Array, Rows]:
    """What `assign` needs: each pair's group, and the table of the places that it picks.

    `batch` is each pair's.

    A group stands for a box. Groups fall from the first box of a batch to the last and stay above
    0, so that a falling sort keeps each box's pairs in their places, and leaves the padding last.
    """
    counts = np.bincount(batch)
    _, place = enumerate_groups(counts)
    best = np.flatnonzero(pairs.rank < TOP_K)
    picks = Rows(batch[best], {"picks": place[best], "real_picks": np.ones(len(best), np.float32)})
    return counts[batch] - place + pairs.rank, picks


@torch.no_grad()
def assign(tables: Tables, scores: Tensor, overlaps: Tensor, slot_count: int) -> tuple[Tensor, Tensor]:
    """Picks each box's best candidates, and returns their pair numbers and target scores.

    `scores` and `overlaps` are those of each pair's prediction. A cell that two boxes pick goes to
    the one it overlaps more. The loser stays in the result with a target of 0, as padding does.
    """
    groups, real = tables["groups"], tables["real_picks"]
    alignment = scores.pow(SCORE_POWER) * overlaps.pow(OVERLAP_POWER)
    # The bits of floats that are not negative sort as their values do, so one sort ranks every
    # box's pairs.
    keys = torch.add(alignment.view(torch.int32), groups, alpha=2**32)
    chosen = keys.argsort(descending=True, stable=True)[tables["picks"]]
    box, overlaps = groups[chosen], overlaps[chosen] * real

    won = sole_winners(overlaps, tables["slots"][chosen], slot_count) * real
    alignment, group_count = alignment[chosen] * won, len(groups) + 1
    best_alignment = _group_max(alignment, box, group_count).clamp(min=torch.finfo(torch.float32).tiny)
    return chosen, alignment / best_alignment * _group_max(overlaps * won, box, group_count)


def sole_winners(claims: Tensor, slots: Tensor, slot_count: int) -> Tensor:
    """Marks one claim on each slot, the largest. No claim is negative."""
    ticket = torch.arange(1, len(claims) + 1, device=slots.device)  # settles ties
    ticket = ticket * (claims == _group_max(claims, slots, slot_count))
    return (ticket > 0) & (ticket == _group_max(ticket, slots, slot_count))


def _group_max(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Replaces each value with the largest in its group. No value may be negative."""
    return values.new_zeros(group_count).scatter_reduce_(0, groups, values, "amax")[groups]
