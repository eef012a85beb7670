"""torchvision's Swin Transformer and ResNet,
as stages at strides 4 to 32 for any number of bands.
"""

from __future__ import annotations

from torch import nn
from torchvision import models

SWIN_WIDTH_AND_DEPTH = {"n": (32, 2), "s": (96, 6), "m": (96, 18), "l": (128, 18)}
"""`s`, `m` and `l` are Swin-T, -S and -B. The depth is the third stage's."""
RESNETS = {"n": models.resnet18, "s": models.resnet50, "m": models.resnet101, "l": models.resnet152}


def swin_stages(scale: str, bands: int) -> tuple[list[nn.Module], list[int]]:
    """The stages, whose outputs are (n, h, w, c), and their widths."""
    width, depth = SWIN_WIDTH_AND_DEPTH[scale]
    widths = [width * 2**stage for stage in range(4)]
    heads = [each // 32 for each in widths]
    layers = models.SwinTransformer([4, 4], width, [2, 2, depth, 2], heads, [7, 7], num_classes=1).features
    layers[0][0] = nn.Conv2d(bands, width, 4, 4)
    return [layers[start : start + 2] for start in range(0, 8, 2)], widths


def resnet_stages(scale: str, bands: int) -> tuple[list[nn.Module], list[int]]:
    net = RESNETS[scale](num_classes=1, zero_init_residual=True)
    stem = nn.Sequential(nn.Conv2d(bands, 64, 7, 2, 3, bias=False), net.bn1, net.relu, net.maxpool, net.layer1)
    return [stem, net.layer2, net.layer3, net.layer4], [net.fc.in_features // 2**stage for stage in (3, 2, 1, 0)]
