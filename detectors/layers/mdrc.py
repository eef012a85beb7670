"""Multi Dilated Residual Convolution (YOLO-DCAT, section 4.1)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detectors.layers.convolution import ConvUnit


class MDRC(nn.Module):
    """Eq. 1-4: parallel dilated 3x3 convolutions, concatenated, reduced by a 1x1 and added to the input.

    The equations keep the shape. With a stride, the branches carry it and are half as wide, and the
    shortcut pools before its 1x1: a strided branch with an even rate reads one pixel in four, and so
    would a strided 1x1.
    """

    def __init__(self, inputs: int, outputs: int, rates: Sequence[int], stride: int = 1) -> None:
        super().__init__()
        width = outputs // stride
        self.branches = nn.ModuleList(
            nn.Conv2d(inputs, width, 3, stride, padding=rate, dilation=rate, bias=False) for rate in rates
        )
        self.reduce = ConvUnit(width * len(rates), outputs, activation=nn.ReLU)
        self.shortcut = (
            nn.Identity()
            if stride == 1
            else nn.Sequential(nn.AvgPool2d(stride), nn.Conv2d(inputs, outputs, 1, bias=False))
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.shortcut(x) + self.reduce(torch.cat([branch(x) for branch in self.branches], 1))
        return y
