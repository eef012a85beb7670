"""The cross-stage blocks of YOLOv5 (C3) and YOLOv8 (C2f),
after CSPNet (arXiv 1911.11929), and SPPF.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from detectors.layers.convolution import ConvUnit
from detectors.layers.joining import halves, join

ShapeKeeper = Callable[[int], nn.Module]
"""Makes a layer that keeps its input's shape, given the number of channels."""


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        y = input
        for layer in self:
            y = layer(y)
        return input + y


class C3(nn.Module):
    """Half of the width goes through `depth` units and half goes around them."""

    def __init__(self, inputs: int, outputs: int, depth: int, unit: ShapeKeeper) -> None:
        super().__init__()
        hidden = outputs // 2
        self.through = nn.Sequential(ConvUnit(inputs, hidden), *(unit(hidden) for _ in range(depth)))
        self.around = ConvUnit(inputs, hidden)
        self.mix = ConvUnit(2 * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.mix(join([self.through(x), self.around(x)]))
        return y


class C2f(nn.Module):
    """Half of the width goes through `depth` units, and the output of every one of them is kept."""

    def __init__(self, inputs: int, outputs: int, depth: int, unit: ShapeKeeper) -> None:
        super().__init__()
        hidden = outputs // 2
        self.enter = ConvUnit(inputs, 2 * hidden)
        self.units = nn.ModuleList(unit(hidden) for _ in range(depth))
        self.mix = ConvUnit((2 + depth) * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        kept = halves(self.enter(x))
        for unit in self.units:
            kept.append(unit(kept[-1]))
        y: Tensor = self.mix(join(kept))
        return y


class SPPF(nn.Module):
    """Spatial pyramid pooling: three 5x5 max pools in a row see 5, 9 and 13 cells.

    `attention` weights them.
    """

    def __init__(self, channels: int, attention: ShapeKeeper = nn.Identity) -> None:
        super().__init__()
        self.enter = ConvUnit(channels, channels // 2)
        self.attention = attention(2 * channels)
        self.mix = ConvUnit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.enter(x)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        y: Tensor = self.mix(self.attention(join(pooled)))
        return y
