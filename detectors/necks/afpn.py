"""The asymptotic feature pyramid network (Yang et al. 2023, arXiv 2306.15988)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detectors.layers.convolution import ConvUnit
from detectors.layers.csp import Residual

NARROWING = 4
RESIDUAL_UNITS = 4
WEIGHT_CHANNELS = 8


class AFPN(nn.Module):
    """Fuses the two finest levels, then those with the next,
    and so on, at a quarter of their widths.
    """

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        self.channels = tuple(channels)
        widths = [width // NARROWING for width in channels]
        self.narrow = nn.ModuleList(map(ConvUnit, channels, widths))
        self.rounds = nn.ModuleList(
            nn.ModuleList(_SpatialFusion(widths[:count], level) for level in range(count))
            for count in range(2, len(widths) + 1)
        )
        self.widen = nn.ModuleList(map(ConvUnit, widths, channels))

    def forward(self, pyramid: Sequence[Tensor]) -> list[Tensor]:
        levels = [narrow(level) for narrow, level in zip(self.narrow, pyramid, strict=True)]
        for count, fusions in enumerate(self.rounds, 2):
            levels[:count] = [fuse(levels[:count]) for fuse in fusions.children()]
        return [widen(level) for widen, level in zip(self.widen, levels, strict=True)]


class _SpatialFusion(nn.Module):
    """Brings every level to the shape of level `own`,
    and mixes them with softmax weights at each position.
    """

    def __init__(self, widths: Sequence[int], own: int) -> None:
        super().__init__()
        width = widths[own]
        self.resizers = nn.ModuleList(_resizer(inputs, width, own - level) for level, inputs in enumerate(widths))
        self.summaries = nn.ModuleList(ConvUnit(width, WEIGHT_CHANNELS) for _ in widths)
        self.weights = nn.Conv2d(WEIGHT_CHANNELS * len(widths), len(widths), 1)
        self.refine = nn.Sequential(ConvUnit(width, width, 3), *(_residual_unit(width) for _ in range(RESIDUAL_UNITS)))

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        resized = [resize(level) for resize, level in zip(self.resizers, levels, strict=True)]
        summaries = [summarise(level) for summarise, level in zip(self.summaries, resized, strict=True)]
        shares = self.weights(torch.cat(summaries, 1)).softmax(1).split(1, 1)
        y: Tensor = self.refine(sum(level * share for level, share in zip(resized, shares, strict=True)))
        return y


def _resizer(inputs: int, outputs: int, levels_down: int) -> nn.Module:
    if levels_down > 0:
        return nn.Sequential(nn.PixelUnshuffle(2**levels_down), ConvUnit(inputs * 4**levels_down, outputs))
    if levels_down < 0:
        return nn.Sequential(ConvUnit(inputs, outputs), nn.Upsample(scale_factor=2**-levels_down, mode="bilinear"))
    return nn.Identity()


def _residual_unit(width: int) -> nn.Module:
    convolutions = ConvUnit(width, width, 3, activation=nn.ReLU), ConvUnit(width, width, 3, activation=nn.Identity)
    return nn.Sequential(Residual(*convolutions), nn.ReLU())
