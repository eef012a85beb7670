"""YOLO-DCAT's two token-based rivals:
self-attention (arXiv 1706.03762) and ViT (arXiv 2010.11929).
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

HEADS = 4
POSITIONS = 20
"""Position embeddings are learned for this many patches a side, and interpolated to the input's."""


class _SelfAttention(nn.Module):
    """(n, tokens, c) -> the same.
    torch's own layer has an inference path that ignores autocast on CPUs.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.inputs, self.output = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.inputs(tokens).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y: Tensor = self.output(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return y


class TransformerBlock(nn.Module):
    """Self-attention over the flattened map, inside a residual."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(channels), _SelfAttention(channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + _as_map(self.attention(self.norm(_as_tokens(x))), x)


class ViTBlock(nn.Module):
    """Patch and position embedding, then a pre-norm encoder layer.

    Each token is added back to its patch's cells.
    """

    def __init__(self, channels: int, patch: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(channels, channels, patch, patch)
        self.positions = nn.Parameter(0.02 * torch.randn(1, channels, POSITIONS, POSITIONS))
        self.attention = nn.Sequential(nn.LayerNorm(channels), _SelfAttention(channels))
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels), nn.Linear(channels, 4 * channels), nn.GELU(), nn.Linear(4 * channels, channels)
        )
        self.spread = nn.Upsample(scale_factor=patch)

    def forward(self, x: Tensor) -> Tensor:
        patches = self.embed(x)
        tokens = _as_tokens(patches + functional.interpolate(self.positions, patches.shape[2:], mode="bilinear"))
        tokens = tokens + self.attention(tokens)
        y: Tensor = x + self.spread(_as_map(tokens + self.mlp(tokens), patches))
        return y


def _as_tokens(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _as_map(tokens: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(tokens, 1, like.shape[2:]).permute(0, 3, 1, 2).to(like.dtype)
