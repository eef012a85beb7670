"""A detector: backbone, neck and head."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from detectors.heads.base import Head, RawOutput, Tables
from detectors.layers.convolution import ConvUnit


class Detector(nn.Module):
    """Takes (images, bands, height, width), with sides that are multiples of 32."""

    def __init__(self, backbone: nn.Module, neck: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = backbone, neck, head

    def forward(self, images: Tensor, tables: Tables | None = None) -> RawOutput:
        raw: RawOutput = self.head(self.neck(self.backbone(images)), tables)
        return raw

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def folded(self) -> Detector:
        """A copy for inference, with batch norm moved into the convolutions."""
        twin = copy.deepcopy(self).eval()
        for module in twin.modules():
            if isinstance(module, ConvUnit):
                module.fold()
        return twin
