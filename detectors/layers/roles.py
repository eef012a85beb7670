"""Tells the layers that make features from those whose values are read as scores,
positions or weights.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

_MARK = "is_readout"


def readout[Layer: nn.Module](layer: Layer) -> Layer:
    setattr(layer, _MARK, True)
    return layer


def hidden_layers(module: nn.Module) -> Iterator[nn.Conv2d | nn.Linear]:
    """Every convolution and linear layer that is no part of a `readout`."""
    if hasattr(module, _MARK):
        return
    if isinstance(module, nn.Conv2d | nn.Linear):
        yield module
    for child in module.children():
        yield from hidden_layers(child)
