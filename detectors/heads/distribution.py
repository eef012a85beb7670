"""YOLOv8's anchor-free head.

Each side of a box is a distribution over distances (DFL, arXiv 2006.04388).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from detectors.heads import base
from detectors.heads.base import Head, LossTerm, Objects, RawOutput, Rows, Tables
from detectors.heads.overlap import complete_iou, iou
from detectors.heads.task_aligned import assign, candidate_pairs, ranking_tables

BINS = 16
BOX_GAIN, CLASS_GAIN, DISTRIBUTION_GAIN = 7.5, 0.5, 1.5


class DistributionHead(Head):
    """YOLOv8's head.

    `geometry` is (images, cells, 4 x BINS) for the left, top, right and bottom; `logits` are the
    classes'.
    """

    def __init__(self, channels: Sequence[int], classes: int) -> None:
        super().__init__(len(channels))
        self.classes = classes
        box_width, class_width = max(channels[0] // 4, 4 * BINS), max(channels[0], min(classes, 100))
        # Boxes start about three cells wide. From a flat distribution they would start at fifteen,
        # and overlap a small object too little to give it a target score.
        near_first = -0.5 * torch.arange(BINS).repeat(4)
        self.box_branches = nn.ModuleList(base.branch(inputs, box_width, near_first) for inputs in channels)
        self.class_branches = nn.ModuleList(
            base.branch(inputs, class_width, torch.full((classes,), base.prior_logit(5 / classes, stride)))
            for inputs, stride in zip(channels, base.strides(len(channels)), strict=True)
        )

    def forward(self, pyramid: Sequence[Tensor], tables: Tables | None = None) -> RawOutput:
        geometry, logits = (
            base.run_branches(branches, pyramid) for branches in (self.box_branches, self.class_branches)
        )
        return RawOutput(geometry, logits, base.grids_of(pyramid))

    def decode(self, raw: RawOutput) -> tuple[Tensor, Tensor]:
        centres, strides = base.cell_centres(raw.grids, raw.logits.device)
        return centres.repeat(1, 2) + _boxes(raw.geometry) * strides, raw.logits.float().sigmoid()

    def candidates(self, objects: Objects, tiny_boxes: bool) -> list[Rows]:
        grids = base.square_grids(objects.side, self.levels)
        pairs = candidate_pairs(objects.boxes, grids, tiny_boxes)
        slots, wanted = base.locate(objects, pairs.box, pairs.cell, grids)
        batch = objects.batch[pairs.box]
        groups, picks = ranking_tables(pairs, batch)
        entries = slots * self.classes + objects.labels[pairs.box]
        return [Rows(batch, {"slots": slots, "entries": entries, "wanted": wanted, "groups": groups}), picks]

    def loss(self, raw: RawOutput, tables: Tables, tiny_boxes: bool) -> dict[str, LossTerm]:
        slots, entries, wanted = tables["slots"], tables["entries"], tables["wanted"]
        geometry, logits = raw.geometry.flatten(0, 1), raw.logits.float().flatten()

        with torch.no_grad():
            guesses = _boxes(geometry.index_select(0, slots))
            # CIoU is below zero for many a cell beside a tiny box, which would then never be
            # picked.
            overlaps = iou(guesses, wanted) if tiny_boxes else complete_iou(guesses, wanted).clamp(min=0)
            chosen, targets = assign(tables, logits[entries].sigmoid(), overlaps, len(geometry))

        wanted, picked = wanted[chosen], geometry.index_select(0, slots[chosen]).float()
        guesses = _boxes(picked)
        box = (
            self.chosen_box_loss(raw, slots[chosen], guesses, wanted)
            if self.box_loss
            else 1 - complete_iou(guesses, wanted)
        )
        # Binary cross-entropy is softplus(logit) - target x logit, and few targets are not zero.
        against = (
            functional.softplus(logits).view(-1, self.classes)
            * base.counted(tables, slots[chosen], targets.sign())[:, None]
        )
        classification = against.sum() - (targets * logits.index_select(0, entries[chosen])).sum()
        count = targets.sum()
        return {
            "box": LossTerm(BOX_GAIN * (targets * box).sum(), count),
            "class": LossTerm(CLASS_GAIN * classification, count),
            "distribution": LossTerm(
                DISTRIBUTION_GAIN * (targets * _distribution_loss(picked, _mirrored(wanted))).sum(), count
            ),
        }


def _boxes(geometry: Tensor) -> Tensor:
    """(..., 4 x BINS) -> (..., 4), as seen from the cell:
    each side lies at its distribution's mean distance.
    """
    chances = geometry.float().unflatten(-1, (4, BINS)).softmax(-1)
    return _mirrored((chances * torch.arange(BINS, device=geometry.device)).sum(-1))


def _mirrored(values: Tensor) -> Tensor:
    """Turns the distances to the left, top,
    right and bottom into a box around the origin, and back.
    """
    return torch.cat([-values[..., :2], values[..., 2:]], -1)


def _distribution_loss(geometry: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy against the two bins around each distance, weighted by nearness:
    (n, 4 x BINS), (n, 4) -> (n,).
    """
    bins = torch.arange(BINS, device=geometry.device)
    shares: Tensor = (1 - (distances.clamp(0, BINS - 1.01)[..., None] - bins).abs()).clamp(min=0)
    return -(shares * functional.log_softmax(geometry.unflatten(1, (4, BINS)), 2)).sum(2).mean(1)
