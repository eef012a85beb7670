"""The path aggregation network (Liu et al. 2018, arXiv 1803.01534), as YOLOv5 and YOLOv8 use it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn

from detectors.layers.convolution import ConvUnit
from detectors.layers.joining import join

Block = Callable[[int, int], nn.Module]
"""Makes what follows a fusion, given the numbers of input and output channels."""


class PAN(nn.Module):
    """Mixes coarse levels into fine ones, then fine into coarse. Every level keeps its shape.

    With `narrow`, as in YOLOv5, a 1x1 brings a level to the width of the next finer one before it
    is passed on. `arriving` are the widths of all levels but the last, if they come in wider than
    they leave.
    """

    def __init__(
        self,
        channels: Sequence[int],
        block: Block,
        upsampler: Callable[[int], nn.Module],
        narrow: bool,
        arriving: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.channels = tuple(channels)
        self.laterals, self.upsamplers, self.top_down = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        self.downsamplers, self.bottom_up = nn.ModuleList(), nn.ModuleList()
        for (fine, coarse), inputs in zip(pairwise(channels), arriving or channels, strict=False):
            passed = fine if narrow else coarse
            self.laterals.append(ConvUnit(coarse, passed) if narrow else nn.Identity())
            self.upsamplers.append(upsampler(passed))
            self.top_down.append(block(passed + inputs, fine))
            self.downsamplers.append(ConvUnit(fine, fine, 3, 2))
            self.bottom_up.append(block(fine + passed, coarse))

    def forward(self, pyramid: Sequence[Tensor]) -> list[Tensor]:
        levels = list(pyramid)
        steps = range(len(levels) - 1)
        for fine in reversed(steps):
            levels[fine + 1] = self.laterals[fine](levels[fine + 1])
            levels[fine] = self.top_down[fine](join([self.upsamplers[fine](levels[fine + 1]), levels[fine]]))
        for fine in steps:
            joined = join([self.downsamplers[fine](levels[fine]), levels[fine + 1]])
            levels[fine + 1] = self.bottom_up[fine](joined)
        return levels
