"""Turns a ModelSpec into a network."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from detectors.backbones.staged import StagedBackbone
from detectors.heads.anchor import AnchorHead
from detectors.heads.anchor_matching import fit_anchors
from detectors.heads.distribution import DistributionHead
from detectors.layers.attention import CBAM, SSCA
from detectors.layers.context import ContextBlock
from detectors.layers.convolution import ConvUnit
from detectors.layers.csp import C3, SPPF, C2f, Residual
from detectors.layers.dysample import DySample
from detectors.layers.mdrc import MDRC
from detectors.model import Detector
from detectors.necks.pan import PAN
from detectors.spec import ModelSpec
from detectors.structures import Array

STEM_WIDTH = {"n": 16, "s": 32, "m": 48, "l": 64}
DEPTH = {"n": 1, "s": 1, "m": 2, "l": 3}
STAGE_DEPTHS = {"yolov5": (1, 2, 3, 1), "yolov8": (1, 2, 2, 1)}
YOLOV8_MAX_WIDTH = {"n": 256, "s": 512, "m": 576, "l": 512}
UNFITTED_ANCHORS = tuple((side, side) for side in (12.0, 18.0, 28.0, 42.0, 64.0, 96.0, 144.0, 216.0, 324.0))
ATTENTION = {"ssca": SSCA, "cbam": CBAM}


class ModelSize(NamedTuple):
    parameters: int
    gflops: float


def build_model(spec: ModelSpec, bands: int, classes: int) -> Detector:
    backbone = _backbone(spec, bands)
    neck = PAN(backbone.channels, partial(_neck_block, spec), partial(_upsampler, spec), spec.family == "yolov5")
    if spec.family == "yolov5":
        return Detector(backbone, neck, AnchorHead(neck.channels, classes, spec.anchors or UNFITTED_ANCHORS))
    return Detector(backbone, neck, DistributionHead(neck.channels, classes))


def fit_to_boxes(spec: ModelSpec, sizes: Array) -> ModelSpec:
    """The spec with anchors fitted to (n, 2) box sizes, if its head has anchors and none are given."""
    if spec.family == "yolov5" and spec.anchors is None:
        return spec.model_copy(update={"anchors": fit_anchors(sizes)})
    return spec


def measure_size(spec: ModelSpec, bands: int = 3, classes: int = 3, side: int = 640) -> ModelSize:
    """Counted with batch norm folded, at two operations for each multiply-add."""
    with torch.device("meta"):
        model = build_model(spec, bands, classes).folded()
        with FlopCounterMode(display=False) as counter:
            model(torch.empty(1, bands, side, side))
    return ModelSize(sum(parameter.numel() for parameter in model.parameters()), counter.get_total_flops() / 1e9)


def _backbone(spec: ModelSpec, bands: int) -> StagedBackbone:
    widths = [STEM_WIDTH[spec.scale] * 2**stage for stage in range(5)]
    if spec.family == "yolov8":
        widths[-1] = YOLOV8_MAX_WIDTH[spec.scale]
    stages = [_downsampler(spec, bands, widths[0], kernel=6 if spec.family == "yolov5" else 3)]
    for stage, depth in enumerate(STAGE_DEPTHS[spec.family], 1):
        layers = _downsampler(spec, widths[stage - 1], widths[stage], kernel=3)
        if spec.context == "backbone" and stage >= 2:
            layers.extend(ContextBlock(widths[stage], spec.context_fusion) for _ in range(depth * DEPTH[spec.scale]))
        else:
            layers.append(_csp(spec, widths[stage], widths[stage], depth, in_backbone=True))
        stages.append(layers)
    stages[-1].append(SPPF(widths[-1]))
    return StagedBackbone(stages, widths)


def _downsampler(spec: ModelSpec, inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    layers = nn.Sequential(
        MDRC(inputs, outputs, spec.dilations, 2) if spec.mdrc == "conv" else ConvUnit(inputs, outputs, kernel, 2)
    )
    if spec.mdrc == "after_conv":
        layers.append(MDRC(outputs, outputs, spec.dilations))
    if spec.attention != "none" and spec.attention_site == "conv":
        layers.append(ATTENTION[spec.attention](outputs))
    return layers


def _csp(spec: ModelSpec, inputs: int, outputs: int, depth: int, in_backbone: bool) -> nn.Module:
    block = C3 if spec.family == "yolov5" else C2f
    return block(inputs, outputs, depth * DEPTH[spec.scale], partial(_bottleneck, spec, in_backbone))


def _bottleneck(spec: ModelSpec, in_backbone: bool, width: int) -> nn.Module:
    if spec.context == "bottlenecks":
        return ContextBlock(width, spec.context_fusion)
    layers: list[nn.Module] = [
        ConvUnit(width, width, 1 if spec.family == "yolov5" else 3),
        MDRC(width, width, spec.dilations) if in_backbone and spec.mdrc == "c3" else ConvUnit(width, width, 3),
    ]
    if in_backbone and spec.attention_site == "c3":
        layers.append(ATTENTION[spec.attention](width))
    return Residual(*layers) if in_backbone else nn.Sequential(*layers)


def _neck_block(spec: ModelSpec, inputs: int, outputs: int) -> nn.Module:
    block = _csp(spec, inputs, outputs, 1, in_backbone=False)
    return block if spec.neck_attention == "none" else nn.Sequential(block, ATTENTION[spec.neck_attention](outputs))


def _upsampler(spec: ModelSpec, channels: int) -> nn.Module:
    return DySample(channels) if spec.upsample == "dysample" else nn.Upsample(scale_factor=2)
