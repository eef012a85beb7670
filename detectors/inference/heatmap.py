"""Where in an image a network finds its evidence."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from detectors.model import Detector
from detectors.structures import Array


def feature_response(model: Detector, pixels: Tensor) -> Array:
    """(1, bands, h, w) -> (h, w):
    the neck's features times their effect on the squared scores, where positive.

    This is Grad-CAM with a gradient for each position (HiResCAM, arXiv 2011.08891), summed over the
    levels.
    """
    with torch.no_grad():
        levels = model.neck(model.backbone(pixels))
    scores = model.head.decode(model.head([level.requires_grad_() for level in levels]))[1]
    gradients = torch.autograd.grad(scores.amax(2).square().sum(), levels, materialize_grads=True)
    maps = [
        (level.detach() * gradient).sum(1, keepdim=True).relu()
        for level, gradient in zip(levels, gradients, strict=True)
    ]
    total = torch.stack([functional.interpolate(each, pixels.shape[2:], mode="bilinear") for each in maps]).sum(0)
    return total[0, 0].cpu().numpy()
