"""Batch norm and its activation as Triton kernels, for channels-last maps on a GPU.

A map is a matrix with a row for each pixel. Each direction takes three kernels: the first sums a
share of the rows in each program, the second adds up those sums, and the third writes the result.
So the order of the additions is fixed. Nothing is kept between the norm and the activation: the
backward pass computes it again from the input.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

ROWS, CHANNELS = tl.constexpr(32), tl.constexpr(32)
"""The tile that a program reads at a time."""
SUMMING_PROGRAMS = 1024
"""Enough to fill a large GPU, and few enough that adding up their sums costs little."""
SHARES_AT_ONCE = tl.constexpr(256)

# Triton would otherwise compile a kernel again for each kind of number.
kernel = triton.jit(do_not_specialize=["rows", "shares", "frozen"])


def normalise(x: Tensor, norm: nn.BatchNorm2d, silu: bool) -> Tensor:
    """SiLU or ReLU of `norm(x)`, with the same effect on the running statistics."""
    if norm.training and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
    y: Tensor = _Normalise.apply(x, norm.weight, norm.bias, norm, silu)
    return y


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d, silu: bool) -> Tensor:
        shape, (tiles, shares, blocks), sums = _layout(x)
        y, moments, frozen = torch.empty_like(x), weight.new_empty(2, len(weight)), int(not norm.training)
        if norm.training:
            _sum_inputs[shares, blocks](x, sums, *shape)
        running = norm.running_mean, norm.running_var, norm.momentum, norm.eps
        _find_moments[1, blocks](x, sums, moments, *running, *shape, shares, frozen)
        _write_outputs[tiles, blocks](x, y, moments, weight, bias, *shape, silu)
        context.save_for_backward(x, moments, weight, bias)
        context.frozen, context.silu = frozen, silu
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *affine = context.saved_tensors
        (shape, (tiles, shares, blocks), sums), [dy] = _layout(x), gradients
        # The gradient of one part of a concatenation is read where it lies, with its rows apart.
        (_, channels, height, width), pitch = x.shape, dy.stride(3)
        if dy.stride() != (height * width * pitch, 1, width * pitch, pitch):
            dy, pitch = dy.contiguous(memory_format=torch.channels_last), channels
        dx, (dweight, dbias) = torch.empty_like(x), map(torch.empty_like, affine[1:])
        shared = x, dy, *affine, *shape, pitch, context.silu
        _sum_gradients[shares, blocks](*shared, sums)
        _total_gradients[1, blocks](sums, dweight, dbias, channels, shares)
        _write_gradients[tiles, blocks](*shared, dx, dweight, dbias, context.frozen)
        return dx, dweight, dbias, None, None


def _layout(x: Tensor) -> tuple[tuple[int, int], tuple[int, int, int], Tensor]:
    """The matrix's shape; its numbers of tiles, shares and channel blocks; room for the sums."""
    rows, channels = x.numel() // x.shape[1], x.shape[1]
    tiles, blocks = -(-rows // ROWS.value), -(-channels // CHANNELS.value)
    shares = min(tiles, max(SUMMING_PROGRAMS // blocks, 1))
    return (rows, channels), (tiles, shares, blocks), x.new_empty(shares, 2, channels, dtype=torch.float32)


@triton.jit
def _own_channels(channels):
    own = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return own, own < channels


@triton.jit
def _tile(start, rows, channels, pitch, height: tl.constexpr):
    """The places of this program's channels in the rows from `start`, and which of them exist."""
    own, real = _own_channels(channels)
    row = start + tl.arange(0, height)[:, None]
    return row.to(tl.int64) * pitch + own, (row < rows) & real


@triton.jit
def _store_sums(sums, first, second, channels):
    own, real = _own_channels(channels)
    places = sums + tl.program_id(0) * 2 * channels + own
    tl.store(places, tl.sum(first, 0, keep_dims=True), real)
    tl.store(places + channels, tl.sum(second, 0, keep_dims=True), real)


@triton.jit
def _totals(sums, channels, shares):
    first = tl.zeros((SHARES_AT_ONCE, CHANNELS), tl.float32)
    second = tl.zeros((SHARES_AT_ONCE, CHANNELS), tl.float32)
    for start in range(0, shares, SHARES_AT_ONCE):
        places, inside = _tile(start, shares, channels, 2 * channels, SHARES_AT_ONCE)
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
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        places, inside = _tile(start, rows, channels, channels, ROWS)
        values = tl.where(inside, tl.load(x + places, inside).to(tl.float32) - origin, 0.0)
        plain += values
        squared += values * values
    _store_sums(sums, plain, squared, channels)


@kernel
def _find_moments(x, sums, moments, means, variances, momentum, eps, rows, channels, shares, frozen):
    """Writes each channel's mean and inverse deviation, and moves the running statistics."""
    own, real = _own_channels(channels)
    mean, variance = tl.load(means + own, real, 0.0), tl.load(variances + own, real, 0.0)
    if frozen == 0:
        plain, squared = _totals(sums, channels, shares)
        shift = plain / rows
        own_mean = tl.load(x + own, real).to(tl.float32) + shift
        own_variance = tl.abs(squared / rows - shift * shift)
        tl.store(means + own, (1 - momentum) * mean + momentum * own_mean, real)
        tl.store(variances + own, (1 - momentum) * variance + momentum * own_variance * rows / (rows - 1), real)
        mean, variance = own_mean, own_variance
    tl.store(moments + own, mean, real)
    tl.store(moments + channels + own, 1 / tl.sqrt(variance + eps), real)


@triton.jit
def _affine(moments, weight, bias, channels):
    own, real = _own_channels(channels)
    mean, inverse = tl.load(moments + own, real, 0.0), tl.load(moments + channels + own, real, 0.0)
    return mean, inverse, tl.load(weight + own, real, 0.0), tl.load(bias + own, real, 0.0)


@kernel
def _write_outputs(x, y, moments, weight, bias, rows, channels, silu: tl.constexpr):
    mean, inverse, gain, offset = _affine(moments, weight, bias, channels)
    places, inside = _tile(tl.program_id(0) * ROWS, rows, channels, channels, ROWS)
    z = (tl.load(x + places, inside, 0.0).to(tl.float32) - mean) * inverse * gain + offset
    tl.store(y + places, z * tl.sigmoid(z) if silu else tl.where(z < 0, 0.0, z), inside)


@triton.jit
def _before_activation(x, dy, start, rows, channels, pitch, mean, inverse, gain, offset, silu: tl.constexpr):
    """A tile's standardised inputs, and the gradient at the norm's outputs."""
    places, inside = _tile(start, rows, channels, channels, ROWS)
    standard = (tl.load(x + places, inside, 0.0).to(tl.float32) - mean) * inverse
    gradient = tl.load(dy + _tile(start, rows, channels, pitch, ROWS)[0], inside, 0.0).to(tl.float32)
    z = standard * gain + offset
    gate = tl.sigmoid(z)
    return standard, gradient * gate * (1 + z * (1 - gate)) if silu else tl.where(z > 0, gradient, 0.0)


@kernel
def _sum_gradients(x, dy, moments, weight, bias, rows, channels, pitch, silu: tl.constexpr, sums):
    mean, inverse, gain, offset = _affine(moments, weight, bias, channels)
    plain, weighted = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        standard, dz = _before_activation(x, dy, start, rows, channels, pitch, mean, inverse, gain, offset, silu)
        plain += dz
        weighted += dz * standard
    _store_sums(sums, plain, weighted, channels)


@kernel
def _total_gradients(sums, dweight, dbias, channels, shares):
    own, real = _own_channels(channels)
    plain, weighted = _totals(sums, channels, shares)
    tl.store(dbias + own, plain, real)
    tl.store(dweight + own, weighted, real)


@kernel
def _write_gradients(
    x, dy, moments, weight, bias, rows, channels, pitch, silu: tl.constexpr, dx, dweight, dbias, frozen
):
    (own, real), start = _own_channels(channels), tl.program_id(0) * ROWS
    mean, inverse, gain, offset = _affine(moments, weight, bias, channels)
    share = (1.0 - frozen) / rows  # running statistics don't depend on the input
    plain, weighted = share * tl.load(dbias + own, real, 0.0), share * tl.load(dweight + own, real, 0.0)
    standard, dz = _before_activation(x, dy, start, rows, channels, pitch, mean, inverse, gain, offset, silu)
    places, inside = _tile(start, rows, channels, channels, ROWS)
    tl.store(dx + places, gain * inverse * (dz - plain - standard * weighted), inside)
