"""Overlap of boxes paired row by row.

torchvision's paired CIoU indexes with a mask, which makes the host wait for the device.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

EPSILON = 1e-7


def iou(first: Tensor, second: Tensor) -> Tensor:
    """(n, 4), (n, 4) -> (n,)."""
    shared = (torch.minimum(first[:, 2:], second[:, 2:]) - torch.maximum(first[:, :2], second[:, :2])).clamp(min=0)
    intersection = _area(shared)
    return intersection / (_area(_sides(first)) + _area(_sides(second)) - intersection + EPSILON)


def complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU less the penalties for centre distance
    and aspect ratio (Zheng et al. 2020, arXiv 1911.08287).
    """
    plain = iou(first, second)
    hull = torch.maximum(first[:, 2:], second[:, 2:]) - torch.minimum(first[:, :2], second[:, :2])
    apart = (first[:, :2] + first[:, 2:] - second[:, :2] - second[:, 2:]) / 2
    distance = apart.square().sum(1) / (hull.square().sum(1) + EPSILON)
    aspect = (4 / math.pi**2) * (_angle(_sides(first)) - _angle(_sides(second))).square()
    trade_off = (aspect / (1 - plain + aspect + EPSILON)).detach()
    return plain - distance - trade_off * aspect


def _sides(boxes: Tensor) -> Tensor:
    return boxes[:, 2:] - boxes[:, :2]


def _area(sides: Tensor) -> Tensor:
    return sides[:, 0] * sides[:, 1]


def _angle(sides: Tensor) -> Tensor:
    return torch.atan(sides[:, 0] / (sides[:, 1] + EPSILON))
