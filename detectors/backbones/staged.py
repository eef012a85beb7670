"""The backbone of YOLOv5 and YOLOv8: five stages, each of which halves the resolution."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn


class StagedBackbone(nn.Module):
    """Returns the outputs of the last three stages, at strides 8, 16 and 32."""

    def __init__(self, stages: Sequence[nn.Module], widths: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.channels = tuple(widths[-3:])

    def forward(self, x: Tensor) -> list[Tensor]:
        pyramid = []
        for stage in self.stages:
            x = stage(x)
            pyramid.append(x)
        return pyramid[-3:]
