"""The high-level screening feature pyramid of MFDS-DETR (Chen et al. 2024, arXiv 2401.00926)."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from detectors.layers.pooling import channel_mlp, pooled_gate
from detectors.necks.pan import Block


class HSFPN(nn.Module):
    """Channel attention selects from each level.

    Then each deeper map gates the next finer one, and is added to it.

    Every level has the finest one's width, and leaves through a `block`.
    """

    def __init__(self, channels: Sequence[int], block: Block) -> None:
        super().__init__()
        width = channels[0]
        self.channels = (width,) * len(channels)
        self.selectors = nn.ModuleList(map(channel_mlp, channels))
        self.narrow = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in channels)
        self.upsamplers = nn.ModuleList(nn.ConvTranspose2d(width, width, 3, 2, 1, 1) for _ in channels[1:])
        self.screens = nn.ModuleList(channel_mlp(width) for _ in channels[1:])
        self.blocks = nn.ModuleList(block(width, width) for _ in channels)

    def forward(self, pyramid: Sequence[Tensor]) -> list[Tensor]:
        parts = zip(self.narrow, self.selectors, pyramid, strict=True)
        levels = [narrow(level * pooled_gate(selector, level)) for narrow, selector, level in parts]
        for fine in reversed(range(len(levels) - 1)):
            deep = self.upsamplers[fine](levels[fine + 1])
            levels[fine] = levels[fine] * pooled_gate(self.screens[fine], deep) + deep
        return [block(level) for block, level in zip(self.blocks, levels, strict=True)]
