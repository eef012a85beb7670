"""What every head offers to the trainer and to prediction."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from detectors.layers.convolution import ConvUnit
from detectors.layers.roles import readout
from detectors.structures import COARSEST_STRIDE, Array

Tables = Mapping[str, Tensor]
"""One batch's columns of a head's `candidates`, on the device.

Each is padded with zeros, which must change nothing.

Beside them is `taught` (images, cells). Where it is 0, a cell that answers for no object adds
nothing to the loss.
"""


class Grid(NamedTuple):
    """One level of the pyramid. `start` is the number of cells in the finer levels."""

    height: int
    width: int
    stride: int
    start: int


@dataclass(frozen=True)
class RawOutput:
    """A head's outputs with the levels' cells in one row-major sequence.

    `geometry` is (images, cells, ...) and `logits` (images, cells, ...); the head defines the rest.
    """

    geometry: Tensor
    logits: Tensor
    grids: Sequence[Grid]


class LossTerm(NamedTuple):
    """A loss as `(total / divisor).sum()`.

    Kept apart so that the divisors can be summed over ranks first.
    """

    total: Tensor
    divisor: Tensor


class Objects(NamedTuple):
    """The objects of many batches of images of `side` px, batch after batch.

    `image` counts within a batch.
    """

    side: int
    boxes: Array
    labels: Array
    batch: Array
    image: Array


class Rows(NamedTuple):
    """A table for many batches: each row's batch, in rising order, and named columns."""

    batch: Array
    columns: dict[str, Array]


class Head(nn.Module, ABC):
    fixed_shapes = True
    """No shape in training depends on a value on the device, so a step can be captured."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels
        self.box_loss: Callable[[Tensor, Tensor], Tensor] | None = None
        """From `recipe.loss`, to take the place of the head's own loss on boxes."""

    def chosen_box_loss(self, raw: RawOutput, slots: Tensor, predicted: Tensor, true: Tensor) -> Tensor:
        """Applies `box_loss` to (n, 4) boxes that are relative to the cells in `slots`.

        It gets them in pixels, with unit boxes in place of the padding.
        """
        assert self.box_loss is not None
        centres, steps = (values[slots % len(values)] for values in cell_centres(raw.grids, slots.device))
        real, unit = (
            (true[:, 2:] > true[:, :2]).all(1, keepdim=True),
            (torch.arange(4, device=slots.device) > 1).float(),
        )
        boxes = (centres.repeat(1, 2) + steps * torch.where(real, each, unit) for each in (predicted, true))
        return self.box_loss(*boxes) * real[:, 0]

    @abstractmethod
    def candidates(self, objects: Objects, tiny_boxes: bool) -> list[Rows]:
        """All that the loss needs to know of the objects.

        It is geometry, so the host works it out in advance.

        With `tiny_boxes`, every box gets a candidate anchor however small it is.
        """

    @abstractmethod
    def forward(self, pyramid: Sequence[Tensor], tables: Tables | None = None) -> RawOutput:
        """Runs the head.

        `tables` are given in training, for a head that samples against the objects.
        """

    @abstractmethod
    def decode(self, raw: RawOutput) -> tuple[Tensor, Tensor]:
        """Float32 boxes (images, n, 4)
        and class scores (images, n, classes), before suppression.
        """

    @abstractmethod
    def loss(self, raw: RawOutput, tables: Tables, tiny_boxes: bool) -> dict[str, LossTerm]:
        """Named losses. Nothing here may read a value from the device, or copy one to it."""


def strides(levels: int) -> list[int]:
    return [COARSEST_STRIDE >> level for level in reversed(range(levels))]


def branch(inputs: int, width: int, bias: Tensor) -> nn.Sequential:
    """Two 3x3 convolutions, and a 1x1 whose outputs start at `bias`."""
    output = readout(nn.Conv2d(width, len(bias), 1))
    output.bias = nn.Parameter(bias.clone())
    return nn.Sequential(ConvUnit(inputs, width, 3), ConvUnit(width, width, 3), output)


def grids_of(pyramid: Sequence[Tensor]) -> list[Grid]:
    return _grids([(level.shape[2], level.shape[3]) for level in pyramid])


def square_grids(side: int, levels: int) -> list[Grid]:
    """The grids of an image of `side` px."""
    return _grids([(side // stride, side // stride) for stride in strides(levels)])


def _grids(shapes: Sequence[tuple[int, int]]) -> list[Grid]:
    grids, start = [], 0
    for (height, width), stride in zip(shapes, strides(len(shapes)), strict=True):
        grids.append(Grid(height, width, stride, start))
        start += height * width
    return grids


def locate(objects: Objects, box: Array, cell: Array, grids: Sequence[Grid]) -> tuple[Array, Array]:
    """Returns, for pairs of a box and a cell,
    the cell's slot in its batch and the box relative to that cell.

    That is from its centre and in units of its stride, which changes no overlap.
    """
    centres, steps = (values.numpy() for values in cell_centres(grids, torch.device("cpu")))
    seen = (objects.boxes[box] - np.tile(centres, 2)[cell]) / steps[cell]
    return objects.image[box] * len(centres) + cell, seen


def run_branches(branches: nn.ModuleList, pyramid: Sequence[Tensor]) -> Tensor:
    """Each level through its own branch, joined as (images, cells, outputs)."""
    levels = (own(level) for own, level in zip(branches, pyramid, strict=True))
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1)


def cell_centres(grids: Sequence[Grid], device: torch.device) -> tuple[Tensor, Tensor]:
    """Every cell's centre (cells, 2) in pixels, and its stride (cells, 1)."""
    centres, steps = [], []
    for grid in grids:
        columns, rows = (torch.arange(side, device=device) + 0.5 for side in (grid.width, grid.height))
        centres.append(torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2).flatten(0, 1) * grid.stride)
        steps.append(torch.full((grid.height * grid.width, 1), float(grid.stride), device=device))
    return torch.cat(centres), torch.cat(steps)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """(n,) -> (n, classes) in float32. On a CPU, torch's own reads the labels to check them."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


def counted(tables: Tables, slots: Tensor, answering: Tensor) -> Tensor:
    """(images x cells,): 1 for the cells whose scores the loss counts.

    `answering` is 1 for the slots with an object.
    """
    return tables["taught"].flatten().scatter_reduce(0, slots, answering, "amax")


def prior_logit(objects: float, stride: int) -> float:
    """The score of a cell when a 640 px image holds `objects`.

    Starting there keeps background from swamping.
    """
    return math.log(objects * (stride / 640) ** 2)
