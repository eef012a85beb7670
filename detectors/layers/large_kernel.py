"""Large-kernel attention: LSKA (Lau et al. 2023, arXiv 2309.01439)
and LSK (Li et al. 2024, arXiv 2403.11735).
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from detectors.layers.pooling import channel_max_and_mean


def depthwise(channels: int, height: int, width: int, rate: int = 1) -> nn.Conv2d:
    padding = (height // 2 * rate, width // 2 * rate)
    return nn.Conv2d(channels, channels, (height, width), padding=padding, dilation=rate, groups=channels)


class LSKA(nn.Module):
    """A kernel of 11, as a 3 and a 5 at rate 2, each split into a row and a column.

    Its output weights the input.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        kernels = [(1, 3, 1), (3, 1, 1), (1, 5, 2), (5, 1, 2)]
        self.weights = nn.Sequential(
            *(depthwise(channels, *kernel) for kernel in kernels), nn.Conv2d(channels, channels, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = x * self.weights(x)
        return y


class SelectiveKernel(nn.Module):
    """Views of 5 and of 23 cells, mixed at each position by a spatial gate.

    The mix weights the input.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.near, self.far = depthwise(channels, 5, 5), depthwise(channels, 7, 7, rate=3)
        self.narrow_near, self.narrow_far = (nn.Conv2d(channels, channels // 2, 1) for _ in range(2))
        self.gate = nn.Conv2d(2, 2, 7, padding=3)
        self.widen = nn.Conv2d(channels // 2, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        near = self.near(x)
        near, far = self.narrow_near(near), self.narrow_far(self.far(near))
        shares = self.gate(channel_max_and_mean(torch.cat([near, far], 1))).sigmoid()
        y: Tensor = x * self.widen(near * shares[:, :1] + far * shares[:, 1:])
        return y
