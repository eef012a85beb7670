"""Batch norm and its activation as Triton kernels, for channels-last maps on a GPU.

A map is a matrix with a row for each pixel. Each direction takes two kernels: the first sums a
share of the rows in each program, and the second adds up those sums and writes the result. So the
order of the additions is fixed. Nothing is kept between the norm and the activation: the backward
pass computes it again from the input.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

ROWS, CHANNELS = tl.constexpr(128), tl.constexpr(32)
"""The tile that a program reads at a time."""
MOST_PROGRAMS, MOST_SHARES = 1056, 264
"""Enough programs to fill a large GPU, and few enough shares that adding them up costs little."""

# Triton would otherwise compile a kernel again for each kind of number.
kernel = triton.jit(do_not_specialize=["rows", "frozen"])


def normalise(x: Tensor, norm: nn.BatchNorm2d, silu: bool) -> Tensor:
    """SiLU or ReLU of `norm(x)`, with the same effect on the running statistics."""
    if norm.training and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
    y: Tensor = _Normalise.apply(x, norm.weight, norm.bias, norm, silu)
    return y


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d, silu: bool) -> Tensor:
        grid, shape, sums = _layout(x)
        y, moments, frozen = torch.empty_like(x), weight.new_empty(2, len(weight)), int(not norm.training)
        if norm.training:
            _sum_inputs[grid](x, sums, *shape)
        running = norm.running_mean, norm.running_var, norm.momentum, norm.eps
        _write_outputs[grid](x, y, sums, moments, weight, bias, *running, *shape, frozen, silu)
        context.save_for_backward(x, moments, weight, bias)
        context.frozen, context.silu = frozen, silu
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *affine = context.saved_tensors
        (grid, shape, sums), [dy] = _layout(x), gradients
        # The gradient of one part of a concatenation is read where it lies, with its rows apart.
        (_, _, height, width), pitch = x.shape, dy.stride(3)
        if dy.stride() != (height * width * pitch, 1, width * pitch, pitch):
            dy, pitch = dy.contiguous(memory_format=torch.channels_last), x.shape[1]
        dx, (dweight, dbias) = torch.empty_like(x), map(torch.empty_like, affine[1:])
        shared = x, dy, sums, *affine, *shape, pitch, context.silu
        _sum_gradients[grid](*shared)
        _write_gradients[grid](*shared, dx, dweight, dbias, context.frozen)
        return dx, dweight, dbias, None, None


def _layout(x: Tensor) -> tuple[tuple[int, int], tuple[int, int], Tensor]:
    """The grid of programs, the matrix's shape, and room for two sums of each share."""
    channels = x.shape[1]
    rows, blocks = x.numel() // channels, -(-channels // CHANNELS.value)
    shares = min(-(-rows // ROWS.value), MOST_SHARES, max(MOST_PROGRAMS // blocks, 1))
    return (blocks, shares), (rows, channels), x.new_empty(shares, 2, channels, dtype=torch.float32)


@triton.jit
def _own_channels(channels):
    own = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return own, own < channels


@triton.jit
def _in_first_share(channels):
    """A mask of the channels whose totals this program writes."""
    return _own_channels(channels)[0] < tl.where(tl.program_id(1) == 0, channels, 0)


@triton.jit
def _tile(start, rows, channels, pitch):
    """The places of this program's channels in the rows from `start`, and which of them exist."""
    own, real = _own_channels(channels)
    row = start + tl.arange(0, ROWS)[:, None]
    return row.to(tl.int64) * pitch + own, (row < rows) & real


@triton.jit
def _store_sums(sums, first, second, channels):
    own, real = _own_channels(channels)
    places = sums + tl.program_id(1) * 2 * channels + own
    tl.store(places, tl.sum(first, 0, keep_dims=True), real)
    tl.store(places + channels, tl.sum(second, 0, keep_dims=True), real)


@triton.jit
def _totals(sums, channels):
    first, second = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(0, tl.num_programs(1), ROWS):
        places, inside = _tile(start, tl.num_programs(1), channels, 2 * channels)
        first += tl.load(sums + places, inside, 0.0)
        second += tl.load(sums + channels + places, inside, 0.0)
    return tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True)


@kernel
def _sum_inputs(x, sums, rows, channels):
    """Sums the differences from the first pixel, since squares of the values would drown a small
    variance.
    """
    own, real = _own_channels(channels)
    origin = tl.load(x + own, real).to(tl.float32)
    plain, squared = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        places, inside = _tile(start, rows, channels, channels)
        values = tl.where(inside, tl.load(x + places, inside).to(tl.float32) - origin, 0.0)
        plain += values
        squared += values * values
    _store_sums(sums, plain, squared, channels)


@kernel
def _write_outputs(
    x, y, sums, moments, weight, bias, means, variances, momentum, eps, rows, channels, frozen, silu: tl.constexpr
):
    own, real = _own_channels(channels)
    writes = _in_first_share(channels)
    mean, variance = tl.load(means + own, real), tl.load(variances + own, real)
    if frozen == 0:
        plain, squared = _totals(sums, channels)
        shift = plain / rows
        own_mean = tl.load(x + own, real).to(tl.float32) + shift
        own_variance = tl.abs(squared / rows - shift * shift)
        tl.store(means + own, (1 - momentum) * mean + momentum * own_mean, writes)
        tl.store(variances + own, (1 - momentum) * variance + momentum * own_variance * rows / (rows - 1), writes)
        mean, variance = own_mean, own_variance
    inverse = 1 / tl.sqrt(variance + eps)
    tl.store(moments + own, mean, writes)
    tl.store(moments + channels + own, inverse, writes)
    gain, offset = inverse * tl.load(weight + own, real), tl.load(bias + own, real)
    for start in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        places, inside = _tile(start, rows, channels, channels)
        z = (tl.load(x + places, inside).to(tl.float32) - mean) * gain + offset
        tl.store(y + places, z * tl.sigmoid(z) if silu else tl.where(z < 0, 0.0, z), inside)


@triton.jit
def _affine(moments, weight, bias, channels):
    own, real = _own_channels(channels)
    mean, inverse = tl.load(moments + own, real, 0.0), tl.load(moments + channels + own, real, 0.0)
    return mean, inverse, tl.load(weight + own, real, 0.0), tl.load(bias + own, real, 0.0)


@triton.jit
def _before_activation(x, dy, start, rows, channels, pitch, mean, inverse, gain, offset, silu: tl.constexpr):
    """A tile's standardised inputs, and the gradient at the norm's outputs."""
    places, inside = _tile(start, rows, channels, channels)
    standard = (tl.load(x + places, inside, 0.0).to(tl.float32) - mean) * inverse
    gradient = tl.load(dy + _tile(start, rows, channels, pitch)[0], inside, 0.0).to(tl.float32)
    z = standard * gain + offset
    gate = tl.sigmoid(z)
    return standard, gradient * gate * (1 + z * (1 - gate)) if silu else tl.where(z > 0, gradient, 0.0)


@kernel
def _sum_gradients(x, dy, sums, moments, weight, bias, rows, channels, pitch, silu: tl.constexpr):
    mean, inverse, gain, offset = _affine(moments, weight, bias, channels)
    plain, weighted = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        standard, dz = _before_activation(x, dy, start, rows, channels, pitch, mean, inverse, gain, offset, silu)
        plain += dz
        weighted += dz * standard
    _store_sums(sums, plain, weighted, channels)


@kernel
def _write_gradients(
    x, dy, sums, moments, weight, bias, rows, channels, pitch, silu: tl.constexpr, dx, dweight, dbias, frozen
):
    own, _ = _own_channels(channels)
    mean, inverse, gain, offset = _affine(moments, weight, bias, channels)
    plain, weighted = _totals(sums, channels)
    tl.store(dbias + own, plain, _in_first_share(channels))
    tl.store(dweight + own, weighted, _in_first_share(channels))
    share = (1.0 - frozen) / rows  # running statistics don't depend on the input
    for start in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        standard, dz = _before_activation(x, dy, start, rows, channels, pitch, mean, inverse, gain, offset, silu)
        places, inside = _tile(start, rows, channels, channels)
        tl.store(dx + places, gain * inverse * (dz - share * plain - standard * (share * weighted)), inside)
