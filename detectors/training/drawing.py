"""Draws a step's images on the device: cropping, zoom, flips and gain."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from detectors.hardware import Hardware
from detectors.samples import Canvas


class Step(NamedTuple):
    """One rank's input to one step, on its device. `batch` is the number of images over all ranks.

    `tensors` are the columns of the images' `Views` and of the head's candidates. The pixels come
    from the `atlas` of all the chips, or else from `windows` among those tensors.
    """

    canvas: Canvas
    batch: int
    tensors: Mapping[str, Tensor]
    atlas: Tensor | None = None


def draw(step: Step, hardware: Hardware) -> Tensor:
    """The network's input."""
    canvas, tensors = step.canvas, step.tensors
    windows = tensors["windows"] if step.atlas is None else _gather(step.atlas, tensors, canvas.window)
    places, weights = _filters(tensors["first"], tensors["pitch"], canvas)
    # float16 holds a pixel's value to an eighth of a level, where bfloat16 would lose a whole one.
    # Compiled, the values between the passes take little memory anyway.
    halved = hardware.precision != "float32" and not torch.compiler.is_compiling()
    weights = weights.to(torch.float16 if halved else torch.float32)
    rows_done = _mix_rows(windows, places[:, 1], weights[:, 1])
    turned = _mix_rows(rows_done.mT, places[:, 0], weights[:, 0])
    gain = tensors["gain"].to(weights.dtype)[:, None, None, None]
    turned = turned.mul_(gain).div_(255).clamp_(max=1) if windows.dtype == torch.uint8 else turned.mul_(gain)
    images = torch.where(tensors["turned"][:, None, None, None], turned, turned.mT) if canvas.turns else turned.mT
    return images.to(getattr(torch, hardware.precision), memory_format=hardware.layout)


def _gather(atlas: Tensor, tensors: Mapping[str, Tensor], side: int) -> Tensor:
    """(images, bands, side, side), and 0 where there is no chip.

    `addresses` (images, parts, bands) are those of each window's first pixel, as if its chip had no
    edges.
    """
    along, runs = torch.arange(side, device=atlas.device), atlas.unfold(0, side, 1)
    starts = tensors["addresses"][..., None] + (tensors["widths"][..., None] * along)[:, :, None]
    shown = tensors["shown"][..., None]
    inside = (along >= shown[:, :, :2]) & (along < shown[:, :, 2:])
    windows = atlas.new_zeros(())
    for part_starts, part in zip(starts.clamp(0, len(runs) - 1).unbind(1), inside.unbind(1), strict=True):
        windows = torch.where(part[:, None, 1, :, None] & part[:, None, 0, None, :], runs[part_starts], windows)
    return windows


def _filters(first: Tensor, pitch: Tensor, canvas: Canvas) -> tuple[Tensor, Tensor]:
    """Places in the window and their weights, both (images, axes, taps, side).

    The filter is a triangle that widens when the image shrinks: antialiased bilinear, as in
    prediction.
    """
    first, pitch = first[..., None, None], pitch[..., None, None]
    centres = first + pitch * torch.arange(canvas.side, device=first.device)
    reach = pitch.abs().clamp(min=1)
    places = (centres - reach).floor() + torch.arange(1, canvas.taps + 1, device=first.device)[:, None]
    weights = (1 - (places - centres).abs() / reach).clamp(min=0)
    inside = places.clamp(0, canvas.window - 1)
    return inside.long(), weights / weights.sum(2, keepdim=True) * (inside == places)


def _mix_rows(images: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Each new row is a weighted sum of whole rows, which are the fastest thing to gather."""
    count, bands, height, width = images.shape
    rows = images.reshape(-1, width)
    tops = torch.arange(0, len(rows), height, device=rows.device).view(count, bands, 1)
    mixed = None
    for place, weight in zip(places[:, None].unbind(2), weights[:, None, :, :, None].unbind(2), strict=True):
        tap = rows.index_select(0, (tops + place).flatten()).view(count, bands, -1, width).to(weight.dtype)
        mixed = tap.mul_(weight) if mixed is None else mixed.addcmul_(tap, weight)
    assert mixed is not None
    return mixed
