"""The Context Convolution block (DCFF-YOLO, section 3.2)."""

from __future__ import annotations

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from detectors.layers.convolution import ConvUnit, batch_norm
from detectors.layers.joining import join
from detectors.layers.pooling import channel_mlp, spatial_mean


class ContextBlock(nn.Module):
    """Eq. 1-3 inside a residual.

    `gate` multiplies by the sigmoid of eq. 2, where the paper adds it.
    """

    def __init__(self, channels: int, fusion: Literal["add", "gate"] = "add") -> None:
        super().__init__()
        half = channels // 2
        self.fusion = fusion
        self.reduce = ConvUnit(channels, half)
        self.local = nn.Conv2d(half, half, 3, padding=1, groups=half, bias=False)
        self.surrounding = nn.Conv2d(half, half, 3, padding=2, dilation=2, groups=half, bias=False)
        self.norm = batch_norm(channels)
        self.mlp = channel_mlp(channels)

    def extra_repr(self) -> str:
        return f"fusion={self.fusion}"

    def forward(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        joint = self.norm(join([self.local(reduced), self._surroundings(reduced)])).relu_()
        weighted = self.mlp(spatial_mean(joint))[..., None, None]
        y: Tensor = x + (joint + weighted if self.fusion == "add" else joint * weighted.sigmoid())
        return y

    def _surroundings(self, x: Tensor) -> Tensor:
        if x.is_cpu and self.training and x.shape[2] % 2 == x.shape[3] % 2 == 0:
            # oneDNN has no fast gradient for a dilated depthwise kernel. The same sums come from an
            # undilated one on each of the four interleaved sub-grids.
            weight = self.surrounding.weight.repeat_interleave(4, dim=0)
            grids = functional.conv2d(functional.pixel_unshuffle(x, 2), weight, padding=1, groups=len(weight))
            return functional.pixel_shuffle(grids, 2)
        y: Tensor = self.surrounding(x)
        return y
