"""Nearest-neighbour upsampling."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Nearest(nn.Upsample):
    """Keeps the map's own type.

    On a GPU, autocast would widen this map and those that it joins to float32.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cuda:
            return super().forward(input)
        with torch.autocast("cuda", enabled=False):
            return super().forward(input)
