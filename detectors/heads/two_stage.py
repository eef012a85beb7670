"""Mask R-CNN's proposal network and box branch (He et al. 2017, arXiv 1703.06870),
from torchvision's parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.models.detection import faster_rcnn, roi_heads, rpn
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import MultiScaleRoIAlign

from detectors.heads import base
from detectors.heads.base import Grid, Head, LossTerm, Objects, RawOutput, Rows, Tables
from detectors.layers.roles import readout

ANCHOR_SIDES = (8, 16, 32, 64, 128)
"""A quarter of the usual ones, for small objects."""
ASPECTS = (0.5, 1.0, 2.0)
PROPOSALS = {"training": 2000, "testing": 1000}
POOLED_SIDE = 7
GAIN = 1 / 8
"""Makes a rate of 0.01 on a loss summed over 16 images the paper's 0.02 on their mean."""


@dataclass(frozen=True)
class _Scored(RawOutput):
    losses: dict[str, Tensor] = field(default_factory=dict)


class TwoStageHead(Head):
    """A proposal network and a box branch.

    `geometry` is finished boxes (images, proposals, 4), and `logits` their classes' with the
    background first.

    The second stage trains on samples drawn against the truth, so `forward` computes the losses.
    """

    fixed_shapes = False

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(len(ANCHOR_SIDES) - 1)  # the last level is pooled from the one before
        anchors = rpn.AnchorGenerator([(side,) for side in ANCHOR_SIDES], [ASPECTS] * len(ANCHOR_SIDES))
        self.proposer = _Proposer(
            anchors, _Float32Proposals(width, len(ASPECTS)), 0.7, 0.3, 256, 0.5, PROPOSALS, PROPOSALS, 0.7
        )
        self.regions = _Regions(
            MultiScaleRoIAlign(["0", "1", "2", "3"], POOLED_SIDE, 2, canonical_scale=224 // 4),
            faster_rcnn.TwoMLPHead(width * POOLED_SIDE**2, 4 * width),
            _Float32Predictor(4 * width, 1 + classes),
            fg_iou_thresh=0.5,
            bg_iou_thresh=0.5,
            batch_size_per_image=512,
            positive_fraction=0.25,
            bbox_reg_weights=None,
            score_thresh=0.0,
            nms_thresh=1.0,
            detections_per_img=PROPOSALS["testing"],
        )

    def forward(self, pyramid: Sequence[Tensor], tables: Tables | None = None) -> RawOutput:
        grids, finest = base.grids_of(pyramid), pyramid[0]
        sizes = [(grids[0].height * grids[0].stride, grids[0].width * grids[0].stride)] * len(finest)
        images = ImageList(finest.new_empty(len(finest), 0, *sizes[0]), sizes)
        levels = [*pyramid, functional.max_pool2d(pyramid[-1], 1, 2)]
        features = {str(number): level.float() for number, level in enumerate(levels)}
        targets = [_objects_of(image, tables, grids[0]) for image in range(len(finest))] if tables else None
        proposals, losses = self.proposer(images, features, targets)
        if self.training:
            losses |= self.regions(features, proposals, sizes, targets)[1]
            return _Scored(finest.new_empty(len(finest), 0), finest.new_empty(len(finest), 0), grids, losses)
        regions = self.regions
        logits, shifts = regions.box_predictor(regions.box_head(regions.box_roi_pool(features, proposals, sizes)))
        likeliest = logits[:, 1:].argmax(1) + 1
        boxes = regions.box_coder.decode(shifts, proposals)[torch.arange(len(logits)), likeliest]
        # Padding is boxes with no area, which are dropped later.
        counts = [len(own) for own in proposals]
        boxes, logits = (pad_sequence(rows.split(counts), batch_first=True) for rows in (boxes, logits))
        return RawOutput(boxes, logits, grids)

    def decode(self, raw: RawOutput) -> tuple[Tensor, Tensor]:
        return raw.geometry, raw.logits.softmax(2)[..., 1:]

    def candidates(self, objects: Objects, tiny_boxes: bool) -> list[Rows]:
        """Every box has its best anchor whatever `tiny_boxes` says. Label 0 is the background."""
        return [Rows(objects.batch, {"boxes": objects.boxes, "labels": objects.labels + 1, "images": objects.image})]

    def loss(self, raw: RawOutput, tables: Tables, tiny_boxes: bool) -> dict[str, LossTerm]:
        assert isinstance(raw, _Scored)
        names = {"objectness": "objectness", "rpn_box_reg": "proposal", "classifier": "class", "box_reg": "box"}
        images = len(raw.logits)
        return {
            names[name.removeprefix("loss_")]: LossTerm(GAIN * images * mean, mean.new_full((), images))
            for name, mean in raw.losses.items()
        }


def _objects_of(image: int, tables: Tables, finest: Grid) -> dict[str, Tensor]:
    own = (tables["images"] == image) & (tables["labels"] > 0)
    taught = tables["taught"][image, : finest.height * finest.width].view(finest.height, finest.width)
    return {"boxes": tables["boxes"][own], "labels": tables["labels"][own], "taught": taught}


def _unsampled_where_ignored(labels: Tensor, boxes: Tensor, taught: Tensor) -> Tensor:
    """torchvision samples no box of label -1.

    Background gets that label if its centre is in an ignored region.
    """
    stride = base.strides(len(ANCHOR_SIDES) - 1)[0]
    column, row = ((boxes[:, :2] + boxes[:, 2:]) / (2 * stride)).long().clamp(0, len(taught) - 1).T
    return labels.masked_fill((labels == 0) & (taught[row, column] == 0), -1)


class _Proposer(rpn.RegionProposalNetwork):  # type: ignore[misc]
    def assign_targets_to_anchors(self, anchors: list[Tensor], targets: list[dict[str, Tensor]]) -> Any:
        labels, boxes = super().assign_targets_to_anchors(anchors, targets)
        return list(map(_unsampled_where_ignored, labels, anchors, (each["taught"] for each in targets))), boxes


class _Regions(roi_heads.RoIHeads):  # type: ignore[misc]
    def select_training_samples(self, proposals: list[Tensor], targets: list[dict[str, Tensor]]) -> Any:
        self._taught = [each["taught"] for each in targets]
        return super().select_training_samples(proposals, targets)

    def assign_targets_to_proposals(self, proposals: list[Tensor], *objects: list[Tensor]) -> Any:
        matches, labels = super().assign_targets_to_proposals(proposals, *objects)
        return matches, list(map(_unsampled_where_ignored, labels, proposals, self._taught))


# torchvision decodes boxes in the type of these outputs.
class _Float32Proposals(nn.Module):
    def __init__(self, width: int, anchors: int) -> None:
        super().__init__()
        self.head = rpn.RPNHead(width, anchors)
        readout(self.head.bbox_pred)

    def forward(self, levels: list[Tensor]) -> list[list[Tensor]]:
        return [[level.float().contiguous() for level in output] for output in self.head(levels)]


class _Float32Predictor(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.head = readout(faster_rcnn.FastRCNNPredictor(width, classes))

    def forward(self, regions: Tensor) -> list[Tensor]:
        return [output.float() for output in self.head(regions)]
