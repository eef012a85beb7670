"""DySample (Liu et al. 2023, arXiv 2308.15085): upsampling by sampling at learned points."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from detectors.hardware import predicting_on_cpu
from detectors.layers.roles import readout

GROUPS = 4
OFFSET_SCALE = 0.25


class DySample(nn.Module):
    """(n, c, h, w) -> (n, c, 2h, 2w). With zero offsets it is bilinear upsampling."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.offsets = readout(nn.Conv2d(channels, GROUPS * 2 * 4, 1))  # group, (x, y), output pixel of the 2 x 2
        nn.init.normal_(self.offsets.weight, std=1e-3)
        nn.init.zeros_(self.offsets.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        # Positions are float32: bf16 cannot tell neighbouring pixels apart on a large map.
        offsets = functional.pixel_shuffle(self.offsets(x), 2).float() * OFFSET_SCALE
        across, down = offsets.reshape(count * GROUPS, 2, 2 * height, 2 * width).unbind(1)
        columns = (torch.arange(2 * width, device=x.device) + 0.5) / 2
        rows = (torch.arange(2 * height, device=x.device)[:, None] + 0.5) / 2
        if predicting_on_cpu(x):
            return _look_up(x, columns + across, rows + down)
        points = torch.stack([(columns + across) * (2 / width) - 1, (rows + down) * (2 / height) - 1], 3)
        groups = x.float().reshape(count * GROUPS, channels // GROUPS, height, width)
        sampled = functional.grid_sample(groups, points, padding_mode="border", align_corners=False)
        return sampled.reshape(count, channels, 2 * height, 2 * width).to(x.dtype, memory_format=torch.channels_last)


def _look_up(x: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    """What `grid_sample` gives, for positions (n x GROUPS, 2h, 2w) in pixels,
    in a fifth of its time on a CPU.

    In channels-last memory a group's channels are one row of a table, and a sample is a weighted
    sum of four rows.
    """
    count, channels, height, width = x.shape

    def neighbours(positions: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        # A diverged network's NaN must not become an index.
        positions = (positions - 0.5).nan_to_num().clamp(0, size - 1).unflatten(0, (count, GROUPS)).permute(0, 2, 3, 1)
        before, share = positions.long(), positions.frac()
        return [(before, 1 - share), ((before + 1).clamp(max=size - 1), share)]

    first_rows = torch.arange(count)[:, None, None, None] * (height * width * GROUPS) + torch.arange(GROUPS)
    corners = [
        (first_rows + (row * width + column) * GROUPS, down * across)
        for (row, down), (column, across) in product(neighbours(rows, height), neighbours(columns, width))
    ]
    entries, shares = (torch.stack(each, 4).reshape(-1, 4) for each in zip(*corners, strict=True))
    table = x.permute(0, 2, 3, 1).reshape(-1, channels // GROUPS)
    sampled = functional.embedding_bag(entries, table, mode="sum", per_sample_weights=shares.to(x.dtype))
    return sampled.view(count, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
