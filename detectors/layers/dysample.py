"""DySample (Liu et al. 2023, arXiv 2308.15085): upsampling by sampling at learned points."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

GROUPS = 4
OFFSET_SCALE = 0.25


class DySample(nn.Module):
    """(n, c, h, w) -> (n, c, 2h, 2w). With zero offsets it is bilinear upsampling."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(channels, GROUPS * 2 * 4, 1)  # group, (x, y), output pixel of the 2 x 2
        nn.init.normal_(self.offsets.weight, std=1e-3)
        nn.init.zeros_(self.offsets.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        # Positions are float32: bf16 cannot tell neighbouring pixels apart on a large map.
        offsets = functional.pixel_shuffle(self.offsets(x), 2).float() * OFFSET_SCALE
        across, down = offsets.reshape(count * GROUPS, 2, 2 * height, 2 * width).unbind(1)
        columns = (torch.arange(2 * width, device=x.device) + 0.5) / 2
        rows = (torch.arange(2 * height, device=x.device)[:, None] + 0.5) / 2
        points = torch.stack([(columns + across) * (2 / width) - 1, (rows + down) * (2 / height) - 1], 3)
        groups = x.float().reshape(count * GROUPS, channels // GROUPS, height, width)
        sampled = functional.grid_sample(groups, points, padding_mode="border", align_corners=False)
        return sampled.reshape(count, channels, 2 * height, 2 * width).to(x.dtype, memory_format=torch.channels_last)
