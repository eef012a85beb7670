"""Multi Dilated Residual Convolution (YOLO-DCAT, section 4.1)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from detectors.layers.convolution import ConvUnit
from detectors.layers.joining import join


class MDRC(nn.Module):
    """Eq. 1-4: parallel dilated 3x3 convolutions, concatenated,
    reduced by a 1x1 and added to the input.

    The equations keep the shape. With a stride, the branches carry it and are half as wide, and the
    shortcut pools before its 1x1: a strided branch with an even rate reads one pixel in four, and
    so would a strided 1x1.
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
        y: Tensor = self.shortcut(x) + self.reduce(join([_run(branch, x) for branch in self.branches]))
        return y


def _run(branch: Any, x: Tensor) -> Tensor:
    rate = branch.dilation[0]
    if branch.stride == (2, 2) and rate % 2 == 0 and x.is_cpu and x.requires_grad:
        # It reads only even pixels. On those alone the rate halves, and oneDNN's gradient is up to
        # 3x as fast.
        even = x.permute(0, 2, 3, 1)[:, ::2, ::2].contiguous().permute(0, 3, 1, 2)
        return functional.conv2d(even, branch.weight, None, 1, rate // 2, rate // 2)
    y: Tensor = branch(x)
    return y
