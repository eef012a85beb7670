"""Whole-map pooling for the attention blocks.

Each reduces a channels-last view, so that its gradient arrives in the layout that the convolutions
use. A sum's gradient is only a view, where a mean's is written out in full.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from detectors.hardware import predicting_on_cpu
from detectors.layers.roles import readout

REDUCTION = 16


def spatial_mean(x: Tensor) -> Tensor:
    """(n, c, h, w) -> (n, c)."""
    return x.permute(0, 2, 3, 1).sum(1).mean(1) / x.shape[2]  # one sum over both sides could overflow float16


def spatial_max(x: Tensor) -> Tensor:
    """(n, c, h, w) -> (n, c)."""
    return functional.adaptive_max_pool2d(x, 1).flatten(1)


def channel_max_and_mean(x: Tensor) -> Tensor:
    """(n, c, h, w) -> (n, 2, h, w)."""
    last = x.permute(0, 2, 3, 1)
    if predicting_on_cpu(x):  # several times as fast, but its gradient is slower
        wide = last.to(torch.promote_types(x.dtype, torch.float32))
        return torch.stack([wide.amax(3), wide.mean(3)], 3).to(x.dtype).permute(0, 3, 1, 2)
    return torch.stack([last.max(3).values, last.sum(3) / x.shape[1]], 3).permute(0, 3, 1, 2)


def pooled_gate(mlp: nn.Module, x: Tensor) -> Tensor:
    """(n, c, h, w) -> (n, c, 1, 1): CBAM's channel weights."""
    logits: Tensor = mlp(spatial_mean(x)) + mlp(spatial_max(x))
    return logits.sigmoid()[..., None, None]


def channel_mlp(channels: int) -> nn.Sequential:
    """Two layers without biases, with a ReLU on the narrow middle."""
    hidden = max(channels // REDUCTION, 1)
    return readout(
        nn.Sequential(nn.Linear(channels, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, channels, bias=False))
    )
