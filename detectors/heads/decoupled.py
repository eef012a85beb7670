"""YOLOX's decoupled head and its SimOTA assignment (Ge et al. 2021, arXiv 2107.08430)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detectors import boxes as box_ops
from detectors.heads import base
from detectors.heads.base import Grid, Head, LossTerm, Objects, RawOutput, Rows, Tables
from detectors.heads.overlap import iou
from detectors.heads.task_aligned import sole_winners
from detectors.layers.convolution import ConvUnit
from detectors.structures import Array

BOX_GAIN, OVERLAP_COST, TOP_K = 5.0, 3.0, 10
GAIN = 1 / 64
"""YOLOX states its rate for the mean loss of 64 images."""
PRIOR = math.log(0.01 / 0.99)


class DecoupledHead(Head):
    """YOLOX's head.

    `geometry` is (images, cells, 4): the centre's shift and the log of the size, in cells.

    `logits` are (images, cells, 1 + classes), objectness first.
    """

    def __init__(self, channels: Sequence[int], classes: int) -> None:
        super().__init__(len(channels))
        width = channels[0]
        self.stems = nn.ModuleList(ConvUnit(inputs, width) for inputs in channels)
        self.box_branches, self.class_branches = (
            nn.ModuleList(base.branch(width, width, torch.tensor(bias)) for _ in channels)
            for bias in ([0.0] * 4 + [PRIOR], [PRIOR] * classes)
        )

    def forward(self, pyramid: Sequence[Tensor], tables: Tables | None = None) -> RawOutput:
        levels = [stem(level) for stem, level in zip(self.stems, pyramid, strict=True)]
        values = torch.cat([base.run_branches(each, levels) for each in (self.box_branches, self.class_branches)], 2)
        return RawOutput(values[..., :4].float(), values[..., 4:].float(), base.grids_of(pyramid))

    def decode(self, raw: RawOutput) -> tuple[Tensor, Tensor]:
        chances = raw.logits.sigmoid()
        centres, strides = base.cell_centres(raw.grids, chances.device)
        return centres.repeat(1, 2) + _boxes(raw.geometry) * strides, chances[..., :1] * chances[..., 1:]

    def candidates(self, objects: Objects, tiny_boxes: bool) -> list[Rows]:
        """A row is a box, with the cells around its centre.

        So every box has some, whatever `tiny_boxes` says.
        """
        grids = base.square_grids(objects.side, self.levels)
        near, inside = _central_cells(objects.boxes, grids)
        slots, wanted = base.locate(objects, np.arange(len(near))[:, None], near, grids)
        return [Rows(objects.batch, {"slots": slots, "wanted": wanted, "inside": inside, "labels": objects.labels})]

    def loss(self, raw: RawOutput, tables: Tables, tiny_boxes: bool) -> dict[str, LossTerm]:
        slots, logits = tables["slots"], raw.logits.flatten(0, 1)
        guesses = _boxes(raw.geometry.flatten(0, 1).index_select(0, slots.flatten()))
        overlaps = iou(guesses, tables["wanted"].flatten(0, 1)).view_as(slots)
        picked = logits.index_select(0, slots.flatten()).unflatten(0, slots.shape)
        classes = base.one_hot(tables["labels"], logits.shape[1] - 1)[:, None]

        with torch.no_grad():
            chances = (picked[..., :1].sigmoid() * picked[..., 1:].sigmoid()).sqrt()
            class_costs = -torch.where(classes > 0, chances, 1 - chances).clamp(min=1e-8).log().sum(2)
            won = _simota(class_costs, overlaps, tables["inside"], slots, len(logits))

        errors = functional.binary_cross_entropy_with_logits(
            picked[..., 1:], classes * overlaps.detach()[..., None], reduction="none"
        )
        box = 1 - overlaps.square()
        if self.box_loss:
            box = self.chosen_box_loss(raw, slots.flatten(), guesses, tables["wanted"].flatten(0, 1)).view_as(slots)
        against = functional.softplus(logits[:, 0]) * base.counted(tables, slots.flatten(), won.flatten().float())
        totals = {
            "box": BOX_GAIN * (won * box).sum(),
            "objectness": against.sum() - (won * picked[..., 0]).sum(),
            "class": (won * errors.sum(2)).sum(),
        }
        return {name: LossTerm(GAIN * total, won.sum().float()) for name, total in totals.items()}


def _central_cells(boxes: Array, grids: Sequence[Grid]) -> tuple[Array, Array]:
    """(boxes, 9 x levels): the 3 x 3 cells around each centre,
    and whether each lies on its grid.
    """
    heights, widths, strides, starts = np.array(grids).T[:, :, None]
    around = np.mgrid[-1:2, -1:2].reshape(2, 1, 1, 9)
    column, row = (box_ops.centres(boxes).T[:, :, None, None] // strides).astype(np.int64) + around
    inside = (column >= 0) & (column < widths) & (row >= 0) & (row < heights)
    shape = len(boxes), 9 * len(grids)
    return np.where(inside, starts + row * widths + column, 0).reshape(shape), inside.reshape(shape)


def _simota(class_costs: Tensor, overlaps: Tensor, inside: Tensor, slots: Tensor, slot_count: int) -> Tensor:
    """A box takes its k cheapest cells, where k is the sum of its ten best overlaps.

    The cheaper box gets a cell.
    """
    costs = (class_costs - OVERLAP_COST * (overlaps + 1e-8).log()).masked_fill(~inside, math.inf)
    counts = (overlaps * inside).topk(TOP_K, 1).values.sum(1, keepdim=True).floor().clamp(min=1)
    claimed = inside & (costs.argsort(dim=1, stable=True).argsort(1) < counts)
    claims = (claimed / (1 + costs.clamp(min=0))).flatten()
    return claimed & sole_winners(claims, slots.flatten(), slot_count).view_as(claimed)


def _boxes(geometry: Tensor) -> Tensor:
    """Decodes boxes relative to their cells."""
    centre, half = geometry[..., :2], geometry[..., 2:].clamp(max=10).exp() / 2
    return torch.cat([centre - half, centre + half], -1)
