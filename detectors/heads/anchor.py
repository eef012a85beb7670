"""YOLOv5's head: three anchors a cell, each with a box, an objectness and class scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detectors.hardware import upload
from detectors.heads import base
from detectors.heads.anchor_matching import PER_CELL, Anchors, match_anchors
from detectors.heads.base import Head, LossTerm, Objects, RawOutput, Rows, Tables
from detectors.heads.overlap import complete_iou
from detectors.layers.roles import readout

# The gains are YOLOv5's, which are stated for 80 classes and 640 px.
BOX_GAIN, OBJECT_GAIN, CLASS_GAIN = 0.05, 1.0, 0.5 / 80
LEVEL_BALANCE = (4.0, 1.0, 0.4)
OBJECTS_PER_IMAGE = 3
"""With `tiny_boxes`, objectness is averaged over objects, as if each image held this many."""


class AnchorHead(Head):
    """YOLOv5's anchor-based head.

    `geometry` is (images, cells, anchors, 4); `logits` (images, cells, anchors, 1 + classes),
    objectness first.
    """

    def __init__(self, channels: Sequence[int], classes: int, anchors: Anchors) -> None:
        super().__init__(len(channels))
        self.classes = classes
        self.anchors = np.array(anchors, np.float32)
        self.outputs = nn.ModuleList()
        for inputs, stride in zip(channels, base.strides(len(channels)), strict=True):
            output = readout(nn.Conv2d(inputs, PER_CELL * (5 + classes), 1))
            priors = [0.0] * 4 + [base.prior_logit(8, stride)] + [-math.log(classes)] * classes
            output.bias = nn.Parameter(torch.tensor(priors * PER_CELL))
            self.outputs.append(output)

    def forward(self, pyramid: Sequence[Tensor], tables: Tables | None = None) -> RawOutput:
        values = base.run_branches(self.outputs, pyramid).float().unflatten(2, (PER_CELL, -1))
        return RawOutput(values[..., :4], values[..., 4:], base.grids_of(pyramid))

    def decode(self, raw: RawOutput) -> tuple[Tensor, Tensor]:
        centres, strides = base.cell_centres(raw.grids, raw.logits.device)
        cells = [grid.height * grid.width for grid in raw.grids]
        anchors = upload(self.anchors.reshape(-1, PER_CELL, 2).repeat(cells, axis=0), raw.logits.device)
        centres, strides = centres.repeat(1, 2)[:, None], strides[:, None]
        boxes = centres + _boxes(raw.geometry, anchors / strides) * strides
        chances = raw.logits.sigmoid()
        scores = chances[..., :1] * chances[..., 1:] if self.classes > 1 else chances[..., :1]
        return boxes.flatten(1, 2), scores.flatten(1, 2)

    def candidates(self, objects: Objects, tiny_boxes: bool) -> list[Rows]:
        grids = base.square_grids(objects.side, self.levels)
        matches = match_anchors(objects.boxes, self.anchors, grids, tiny_boxes)
        cells, wanted = base.locate(objects, matches.box, matches.cell, grids)
        strides = np.array([grid.stride for grid in grids], np.float32)[matches.level, None]
        columns = {
            "slots": cells * PER_CELL + matches.anchor,
            "wanted": wanted,
            "anchors": self.anchors[matches.level * PER_CELL + matches.anchor] / strides,
            "labels": objects.labels[matches.box],
            "levels": np.eye(len(grids), dtype=np.float32)[matches.level],
            "first_of_box": (np.diff(matches.box, prepend=-1) > 0).astype(np.float32),
        }
        return [Rows(objects.batch[matches.box], columns)]

    def loss(self, raw: RawOutput, tables: Tables, tiny_boxes: bool) -> dict[str, LossTerm]:
        """Padding is on no level, and its box has no area, so it overlaps nothing."""
        images, slots, levels, logits = len(raw.logits), tables["slots"], tables["levels"], raw.logits.flatten(0, 2)
        guesses = _boxes(raw.geometry.flatten(0, 2).index_select(0, slots), tables["anchors"])
        overlaps = complete_iou(guesses, tables["wanted"])
        targets = logits.new_zeros(len(logits)).scatter_reduce_(0, slots, overlaps.detach(), "amax")
        objectness = functional.binary_cross_entropy_with_logits(logits[:, 0], targets, reduction="none")
        objectness = objectness.view(images, -1, PER_CELL)
        objectness = objectness * torch.maximum(tables["taught"][..., None], targets.view_as(objectness).sign())
        weights = [
            logits.new_full((grid.height * grid.width,), OBJECT_GAIN * balance * (grid.stride / 640) ** 2)
            for grid, balance in zip(raw.grids, LEVEL_BALANCE, strict=True)
        ]
        weighted = (objectness.mean(2) * torch.cat(weights)).sum()

        def mean_by_level(values: Tensor) -> LossTerm:
            return LossTerm((values[:, None] * levels).sum(0), levels.sum(0))

        # By image, the background's weight would grow with the input's size, and the boxes' would
        # not.
        share = tables["first_of_box"].sum() / OBJECTS_PER_IMAGE if tiny_boxes else logits.new_full((), images)
        box = self.chosen_box_loss(raw, slots // PER_CELL, guesses, tables["wanted"]) if self.box_loss else 1 - overlaps
        losses = {"box": mean_by_level(BOX_GAIN * box), "objectness": LossTerm(weighted, share)}
        if self.classes > 1:
            guessed = logits.index_select(0, slots)[:, 1:]
            errors = functional.binary_cross_entropy_with_logits(
                guessed, base.one_hot(tables["labels"], self.classes), reduction="none"
            )
            losses["class"] = mean_by_level(CLASS_GAIN * errors.sum(1))
        return losses


def _boxes(geometry: Tensor, anchors: Tensor) -> Tensor:
    """Decodes boxes relative to their cells.

    The centre moves by up to one cell, and a side is up to four anchors long.
    """
    doubled = 2 * geometry.sigmoid()
    centre, half = doubled[..., :2] - 1, doubled[..., 2:].square() * anchors / 2
    return torch.cat([centre - half, centre + half], -1)
