"""Joins and halves feature maps along their channels.

In channels-last memory a range of channels is a view with gaps, and a CPU takes up to eight times
as long over such a view. So there each part, and each part's gradient, is copied into memory of its
own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def join(parts: Sequence[Tensor]) -> Tensor:
    joined: Tensor = _DenseJoin.apply(*parts) if parts[0].is_cpu and parts[0].requires_grad else torch.cat([*parts], 1)
    return joined


def halves(x: Tensor) -> list[Tensor]:
    """The first half is only ever joined again, so it stays a view."""
    first, second = x.chunk(2, 1)
    return [first, _dense(second) if x.is_cpu else second]


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _DenseJoin(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *parts: Tensor) -> Tensor:
        context.widths = [part.shape[1] for part in parts]
        return torch.cat(parts, 1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(_dense, gradients[0].split(context.widths, 1)))
