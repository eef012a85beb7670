"""Muon (Jordan et al. 2024): each kernel steps along its orthogonalised momentum.

torch's own Muon refuses convolution kernels, and works one matrix at a time, always in bfloat16.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from detectors.layers.roles import hidden_layers
from detectors.training.flat import Flat
from detectors.training.ranks import Ranks

MOMENTUM = 0.95
UPDATE_RMS = 0.2
"""About that of AdamW's updates,
so that one learning rate serves both (Liu et al. 2025, arXiv 2502.16982).
"""
MIN_CHANNELS = 8
NEWTON_SCHULZ = ((3.9487, -2.9089, 0.5518), (3.3184, -2.4885, 0.5100), (2.3007, -1.6689, 0.4188))
"""The third to fifth polynomials of the Polar Express (Amsel et al. 2025, arXiv 2505.16932)."""
NEWTON_SCHULZ_REACH = 1.85
"""They take singular values up to 1.96. The margin is for rounding."""


class Shape(NamedTuple):
    """A kernel as a matrix with a row for each output. The order of its columns doesn't matter."""

    short: int
    long: int
    tall: bool

    @staticmethod
    def of(kernel: Tensor) -> Shape:
        rows, columns = len(kernel), kernel.numel() // len(kernel)
        return Shape(min(rows, columns), max(rows, columns), rows > columns)


class Stack(NamedTuple):
    """Views of the kernels of one shape: their directions and their updates,
    and where their Gram matrices go.
    """

    tall: bool
    directions: Tensor
    updates: Tensor
    places: slice


def kernels_for_muon(model: nn.Module) -> list[str]:
    """The names of the weights that Muon steps, with equal shapes together.

    At Muon's rate, AdamW would wreck a wide hidden layer. The narrow ones are stems or depthwise.
    """
    weights = (layer.weight for layer in hidden_layers(model) if layer.weight.requires_grad)
    hidden = {weight for weight in weights if min(weight.shape[:2]) >= MIN_CHANNELS}
    shapes = {name: Shape.of(weight) for name, weight in model.named_parameters() if weight in hidden}
    return sorted(shapes, key=shapes.__getitem__)


class Muon:
    """Steps the `kernels` of a flat buffer.

    Each rank orthogonalises a share of them, and sends that to the others.
    """

    def __init__(self, weights: Flat, kernels: Sequence[str], dtype: torch.dtype, ranks: Ranks) -> None:
        self._flat, self._span, self._ranks = weights, weights.span(kernels), ranks
        self._weights = weights.values[self._span]
        self.momentum = torch.zeros_like(self._weights)
        self._directions, self._updates = (torch.zeros_like(weights.values, dtype=dtype) for _ in range(2))
        self._shapes = {name: Shape.of(weights.tensors[name]) for name in kernels}
        flops = np.array([short**2 * (4 * long + 18 * short) for short, long, _ in self._shapes.values()])
        owners = (flops.cumsum() - flops / 2) * ranks.size // flops.sum()
        shares = [[kernels[number] for number in np.flatnonzero(owners == rank).tolist()] for rank in range(ranks.size)]
        self._shares = [weights.span(share) for share in shares]
        by_side = groupby(shares[ranks.rank], lambda name: self._shapes[name].short)
        self._groups = [self._group(list(names)) for _, names in by_side]

    def _group(self, names: list[str]) -> tuple[Tensor, Tensor, list[Stack]]:
        """For kernels whose Gram matrices are the same size:
        room for those, each update's scale, and their stacks.
        """
        side, stacks, count = self._shapes[names[0]].short, [], 0
        for (short, long, tall), equal in groupby(names, self._shapes.__getitem__):
            members = list(equal)
            directions, updates = (
                buffer[self._flat.span(members)]
                .view(len(members), -1)[:, : short * long]
                .unflatten(1, (long, short) if tall else (short, long))
                for buffer in (self._directions, self._updates)
            )
            stacks.append(Stack(tall, directions, updates, slice(count, count := count + len(members))))
        scales = self._updates.new_tensor([UPDATE_RMS * self._shapes[name].long ** 0.5 for name in names])
        return self._updates.new_empty(count, side, side), scales[:, None, None], stacks

    def step(self, gradient: Tensor, rate: Tensor, decay: float) -> None:
        """Takes one step of Muon.

        `gradient` is the whole buffer's, and is used up.
        """
        own = self._shares[self._ranks.rank]
        self.momentum.lerp_(gradient[self._span], 1 - MOMENTUM)
        self._directions[own] = gradient[own].lerp_(self.momentum[own], MOMENTUM)
        for grams, scales, stacks in self._groups:
            for tall, x, _, places in stacks:
                torch.bmm(*((x.mT, x) if tall else (x, x.mT)), out=grams[places])
            factors = orthogonalisers(grams) * scales
            for tall, x, updates, places in stacks:
                torch.bmm(*((x, factors[places].mT) if tall else (factors[places], x)), out=updates)
        for rank, share in enumerate(self._shares):
            self._ranks.copy_from(rank, self._updates[share])
        updates = gradient[self._span].copy_(self._updates[self._span]).add_(self._weights, alpha=decay)
        self._weights.addcmul_(updates, rate, value=-1)


def orthogonalisers(gram: Tensor) -> Tensor:
    """For the Gram matrices (n, rows, rows) of wide matrices,
    the factors that make those nearly orthogonal.

    Every singular value over a fiftieth of the largest is brought near 1.
    """
    # The Gram matrix bounds the largest singular value more tightly than the matrix's own norm,
    # which saves a step.
    bound = gram.norm(dim=(1, 2), keepdim=True) + 1e-16
    gram = gram / bound
    # Each step multiplies the matrix by a polynomial of its Gram matrix. A kernel is far wider than
    # it is tall, so the steps are joined on that small matrix, and the kernel is multiplied once.
    joined: Tensor = bound.rsqrt()
    for step, (linear, cubic, quintic) in enumerate(NEWTON_SCHULZ, 1):
        reach = NEWTON_SCHULZ_REACH if step == 1 else 1
        factor = torch.baddbmm(gram, gram, gram, beta=cubic * reach**3, alpha=quintic * reach**5)
        factor.diagonal(dim1=1, dim2=2).add_(linear * reach)
        joined = factor * joined if step == 1 else factor.bmm(joined)
        if step < len(NEWTON_SCHULZ):
            gram = factor.bmm(gram).bmm(factor)
    return joined
