"""ASF-YOLO's neck (Kang et al. 2024, arXiv 2312.06458)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from detectors.layers.convolution import ConvUnit
from detectors.layers.pooling import REDUCTION, spatial_mean
from detectors.necks.pan import PAN, Block


class ASF(nn.Module):
    """Takes strides 4 to 32 and gives 8 to 32.

    Triple feature encoding: each top-down step of a PAN also sees the next finer level, pooled.
    Scale-sequence fusion and attention then act on the level at stride 8.
    """

    def __init__(self, channels: Sequence[int], block: Block) -> None:
        super().__init__()
        self.channels = _, middle, coarse = tuple(channels[1:])
        fine = channels[1]
        self.finer = nn.ModuleList(ConvUnit(*pair) for pair in pairwise(channels[:-1]))
        self.pan = PAN(self.channels, block, lambda _: nn.Upsample(scale_factor=2), True, (2 * fine, 2 * middle))
        self.to_sequence = nn.ModuleList([nn.Identity(), ConvUnit(middle, fine), ConvUnit(coarse, fine)])
        self.along_sequence = ConvUnit(fine, fine)
        self.attention = _ChannelAndPosition(fine)

    def forward(self, pyramid: Sequence[Tensor]) -> list[Tensor]:
        finer = (widen(level) for widen, level in zip(self.finer, pyramid, strict=False))
        pooled = (functional.max_pool2d(level, 2) + functional.avg_pool2d(level, 2) for level in finer)
        levels = self.pan([*(torch.cat(pair, 1) for pair in zip(pooled, pyramid[1:], strict=False)), pyramid[-1]])
        sequence = [
            functional.interpolate(narrow(level), scale_factor=2**step)
            for step, (narrow, level) in enumerate(zip(self.to_sequence, pyramid[1:], strict=True))
        ]
        # A 1x1x1 convolution and batch norm in three dimensions are those in two, with the scales
        # as more images.
        fused = self.along_sequence(torch.cat(sequence)).unflatten(0, (len(sequence), -1)).amax(0)
        return [self.attention(levels[0], fused), *levels[1:]]


class _ChannelAndPosition(nn.Module):
    """CPAM: weights for the detail's channels from their neighbours,
    then for the sum's rows and columns.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // REDUCTION, 4)
        self.neighbours = nn.Conv1d(1, 1, 5, padding=2, bias=False)
        self.squeeze = ConvUnit(channels, hidden, activation=nn.ReLU)
        self.rows, self.columns = nn.Conv2d(hidden, channels, 1), nn.Conv2d(hidden, channels, 1)

    def forward(self, detail: Tensor, scales: Tensor) -> Tensor:
        x = detail * self.neighbours(spatial_mean(detail)[:, None]).sigmoid().mT[..., None] + scales
        profiles = torch.cat([x.mean(3), x.mean(2)], 2)[..., None]
        rows, columns = self.squeeze(profiles).split(list(x.shape[2:]), 2)
        y: Tensor = x * self.rows(rows).sigmoid() * self.columns(columns).sigmoid().mT
        return y
