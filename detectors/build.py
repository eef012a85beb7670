"""Turns a ModelSpec into a network, and registers the bundled parts."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from detectors.backbones.lsk import lsk_stages
from detectors.backbones.staged import LastLevels, StagedBackbone, norm_to_channels_first
from detectors.backbones.torchvision import resnet_stages, swin_stages
from detectors.errors import InputError
from detectors.heads.anchor import AnchorHead
from detectors.heads.anchor_matching import fit_anchors
from detectors.heads.decoupled import DecoupledHead
from detectors.heads.distribution import DistributionHead
from detectors.heads.overlap import complete_iou, iou
from detectors.heads.two_stage import TwoStageHead
from detectors.layers.attention import CBAM, SSCA
from detectors.layers.context import ContextBlock
from detectors.layers.convolution import ConvUnit
from detectors.layers.csp import C3, SPPF, C2f, Residual
from detectors.layers.dysample import DySample
from detectors.layers.large_kernel import LSKA
from detectors.layers.mdrc import MDRC
from detectors.layers.transformer import TransformerBlock, ViTBlock
from detectors.model import Detector
from detectors.necks.afpn import AFPN
from detectors.necks.asf import ASF
from detectors.necks.bifpn import BiFPN
from detectors.necks.fpn import FPN
from detectors.necks.hsfpn import HSFPN
from detectors.necks.pan import PAN
from detectors.registry import look_up, make, register
from detectors.spec import TOKEN_BLOCKS, ModelSpec
from detectors.structures import Array

STEM_WIDTH = {"n": 16, "s": 32, "m": 48, "l": 64}
DEPTH = {"n": 1, "s": 1, "m": 2, "l": 3}
STAGE_DEPTHS = {"yolov5": (1, 2, 3, 1), "yolov8": (1, 2, 2, 1), "yolox": (1, 3, 3, 1)}
YOLOV8_MAX_WIDTH = {"n": 256, "s": 512, "m": 576, "l": 512}
UNFITTED_ANCHORS = tuple((side, side) for side in (12.0, 18.0, 28.0, 42.0, 64.0, 96.0, 144.0, 216.0, 324.0))
LOCAL_PARTS = ("csp", "lsk", "pan", "afpn", "bifpn", "nearest", "dysample", "anchor", "distribution", "decoupled")
"""The parts whose outputs depend only on nearby pixels."""
LAST_STAGE = 4


class ModelSize(NamedTuple):
    parameters: int
    gflops: float


def build_model(spec: ModelSpec, bands: int, classes: int) -> Detector:
    if spec.family == "rcnn":
        resnet, width = StagedBackbone(*resnet_stages(spec.scale, bands)), 64 if spec.scale == "n" else 256
        return Detector(resnet, FPN(resnet.channels, width), TwoStageHead(width, classes))
    backbone = make("backbone", spec.backbone, bands, spec=spec)
    if not hasattr(backbone, "channels") or len(backbone.channels) < len(_level_widths(spec)):
        raise InputError(
            f"The backbone {spec.backbone!r} needs an attribute `channels`, with the widths of the "
            f"{len(_level_widths(spec))} or more maps that it returns."
        )
    if len(backbone.channels) > len(_level_widths(spec)):
        backbone = LastLevels(backbone, backbone.channels, len(_level_widths(spec)))
    neck = make("neck", spec.neck, tuple(backbone.channels), spec=spec)
    channels = tuple(getattr(neck, "channels", backbone.channels))
    return Detector(backbone, neck, make("head", spec.head_name, channels, classes, spec=spec))


def fit_to_boxes(spec: ModelSpec, sizes: Array) -> ModelSpec:
    """The spec with anchors fitted to (n, 2) box sizes,
    if its head has anchors and none are given.
    """
    if spec.head_name == "anchor" and spec.anchors is None:
        return spec.model_copy(update={"anchors": fit_anchors(sizes)})
    return spec


def sees_whole_window(spec: ModelSpec) -> bool:
    """Whether some layer may pool or attend over all of its input,
    so that the input's size changes every output.
    """
    return spec.family == "rcnn" or spec.context != "none" or any(name not in LOCAL_PARTS for _, name in spec.parts())


def measure_size(spec: ModelSpec, bands: int = 3, classes: int = 3, side: int = 640) -> ModelSize:
    """Counted with batch norm folded, at two operations for each multiply-add."""
    # Choosing proposals takes real values, and so may a user's part.
    needs_values = spec.family == "rcnn" or not all(look_up(part).is_bundled for part in spec.parts())
    with torch.device("cpu" if needs_values else "meta"), torch.no_grad():
        model = build_model(spec, bands, classes).folded().requires_grad_(False)
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, bands, side, side))
    return ModelSize(sum(parameter.numel() for parameter in model.parameters()), counter.get_total_flops() / 1e9)


def _stage_widths(spec: ModelSpec) -> list[int]:
    widths = [STEM_WIDTH[spec.scale] * 2**stage for stage in range(LAST_STAGE + 1)]
    return [*widths[:-1], YOLOV8_MAX_WIDTH[spec.scale]] if spec.family == "yolov8" else widths


def _level_widths(spec: ModelSpec) -> list[int]:
    """The widths of the maps that the neck takes."""
    return _stage_widths(spec)[-4 if spec.p2 or spec.neck == "asf" else -3 :]


@register("backbone", "csp")
def _csp_backbone(bands: int, spec: ModelSpec) -> StagedBackbone:
    return StagedBackbone(_csp_stages(spec, bands, _stage_widths(spec)), _level_widths(spec))


@register("backbone", "swin")
@register("backbone", "lsk")
def _rival_backbone(bands: int, spec: ModelSpec) -> StagedBackbone:
    """A 1x1 convolution brings each level to the family's width,
    so the neck and the head are the baseline's.
    """
    channels, is_swin = _level_widths(spec), spec.backbone == "swin"
    stages, own = (swin_stages if is_swin else lsk_stages)(spec.scale, bands)
    exits = [
        nn.Sequential(norm_to_channels_first(inputs) if is_swin else nn.Identity(), ConvUnit(inputs, outputs))
        for inputs, outputs in zip(own[-len(channels) :], channels, strict=True)
    ]
    exits[-1].append(_pooling(spec, channels[-1]))
    return StagedBackbone(stages, channels, exits)


def _csp_stages(spec: ModelSpec, bands: int, widths: list[int]) -> list[nn.Sequential]:
    stages = [_downsampler(spec, bands, widths[0], stage=0)]
    for stage, depth in enumerate(STAGE_DEPTHS[spec.family], 1):
        width, layers = widths[stage], _downsampler(spec, widths[stage - 1], widths[stage], stage)
        if spec.context == "backbone" and stage >= 2:
            layers.extend(ContextBlock(width, spec.context_fusion) for _ in range(depth * DEPTH[spec.scale]))
        elif spec.family == "yolox" and stage == LAST_STAGE:  # it pools first, and that block has no shortcuts
            layers.extend([_pooling(spec, width), _csp(spec, width, width, depth, in_backbone=False)])
        else:
            layers.append(_csp(spec, width, width, depth, in_backbone=True))
        stages.append(layers)
    if spec.family != "yolox":
        stages[-1].append(_pooling(spec, widths[-1]))
    return stages


def _pooling(spec: ModelSpec, width: int) -> nn.Module:
    return SPPF(width, LSKA if spec.pooling == "lska" else nn.Identity)


def _downsampler(spec: ModelSpec, inputs: int, outputs: int, stage: int) -> nn.Sequential:
    if spec.mdrc == "conv":
        layers = nn.Sequential(MDRC(inputs, outputs, spec.dilations, 2))
    elif stage == 0 and spec.family == "yolox":  # the Focus stem
        layers = nn.Sequential(nn.PixelUnshuffle(2), ConvUnit(4 * inputs, outputs, 3))
    else:
        layers = nn.Sequential(ConvUnit(inputs, outputs, 6 if stage == 0 and spec.family == "yolov5" else 3, 2))
    if spec.mdrc == "after_conv":
        layers.append(MDRC(outputs, outputs, spec.dilations))
    if spec.attention in TOKEN_BLOCKS:
        if stage > LAST_STAGE - spec.token_stages:
            layers.append(make("attention", spec.attention, outputs, patch=2 ** (LAST_STAGE - stage)))  # 32 px
    elif spec.attention != "none" and spec.attention_site == "conv":
        layers.append(make("attention", spec.attention, outputs, spec=spec))
    return layers


def _csp(spec: ModelSpec, inputs: int, outputs: int, depth: int, in_backbone: bool) -> nn.Module:
    block = C2f if spec.family == "yolov8" else C3
    return block(inputs, outputs, depth * DEPTH[spec.scale], partial(_bottleneck, spec, in_backbone))


def _bottleneck(spec: ModelSpec, in_backbone: bool, width: int) -> nn.Module:
    if name := "context" if spec.context == "bottlenecks" else spec.block:
        block: nn.Module = make("block", name, width, spec=spec)
        return block
    layers: list[nn.Module] = [
        ConvUnit(width, width, 3 if spec.family == "yolov8" else 1),
        MDRC(width, width, spec.dilations) if in_backbone and spec.mdrc == "c3" else ConvUnit(width, width, 3),
    ]
    if in_backbone and spec.attention_site == "c3":
        layers.append(make("attention", spec.attention, width, spec=spec))
    return Residual(*layers) if in_backbone else nn.Sequential(*layers)


def _neck_block(spec: ModelSpec, inputs: int, outputs: int) -> nn.Module:
    block = _csp(spec, inputs, outputs, 1, in_backbone=False)
    if spec.neck_attention == "none":
        return block
    return nn.Sequential(block, make("attention", spec.neck_attention, outputs, spec=spec))


@register("neck", "pan")
def _pan(channels: tuple[int, ...], spec: ModelSpec) -> PAN:
    upsampler = partial(make, "upsampler", spec.upsample, spec=spec)
    return PAN(channels, partial(_neck_block, spec), upsampler, narrow=spec.family != "yolov8")


register("attention", "ssca")(SSCA)
register("attention", "cbam")(CBAM)
register("attention", "transformer")(TransformerBlock)
register("attention", "vit")(ViTBlock)
register("block", "context")(lambda channels, spec: ContextBlock(channels, spec.context_fusion))
register("upsampler", "nearest")(lambda channels: nn.Upsample(scale_factor=2))
register("upsampler", "dysample")(DySample)
register("neck", "afpn")(AFPN)
register("neck", "asf")(lambda channels, spec: ASF(channels, partial(_neck_block, spec)))
register("neck", "bifpn")(lambda channels, spec: BiFPN(channels, partial(_neck_block, spec)))
register("neck", "hsfpn")(lambda channels, spec: HSFPN(channels, partial(_neck_block, spec)))
register("head", "anchor")(
    lambda channels, classes, spec: AnchorHead(channels, classes, spec.anchors or UNFITTED_ANCHORS)
)
register("head", "distribution")(DistributionHead)
register("head", "decoupled")(DecoupledHead)
register("loss", "iou")(lambda predicted, true: 1 - iou(predicted, true))
register("loss", "ciou")(lambda predicted, true: 1 - complete_iou(predicted, true))
