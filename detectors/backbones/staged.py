"""A backbone as a chain of stages, each of which lowers the resolution.

The last ends at stride 32.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn
from torchvision.ops import Permute


class StagedBackbone(nn.Module):
    """Returns the outputs of the last stages, one for each of `channels`,
    each through its exit if there are any.
    """

    def __init__(self, stages: Sequence[nn.Module], channels: Sequence[int], exits: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.stages, self.channels = nn.ModuleList(stages), tuple(channels)
        self.exits = nn.ModuleList(exits or [nn.Identity() for _ in channels])

    def forward(self, x: Tensor) -> list[Tensor]:
        pyramid = []
        for stage in self.stages:
            x = stage(x)
            pyramid.append(x)
        return [leave(level) for leave, level in zip(self.exits, pyramid[-len(self.exits) :], strict=True)]


class LastLevels(nn.Module):
    """Only the coarsest `count` maps of a backbone whose maps have these widths."""

    def __init__(self, backbone: nn.Module, channels: Sequence[int], count: int) -> None:
        super().__init__()
        self.backbone, self.channels = backbone, tuple(channels[-count:])

    def forward(self, x: Tensor) -> list[Tensor]:
        return list(self.backbone(x))[-len(self.channels) :]


def norm_to_channels_first(channels: int) -> nn.Sequential:
    """Layer norm on (n, h, w, c), which leaves as (n, c, h, w)."""
    return nn.Sequential(nn.LayerNorm(channels), Permute([0, 3, 1, 2]))
