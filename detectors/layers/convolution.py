"""The convolution unit that every network here is made of."""

from __future__ import annotations

import subprocess
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3)


def norm_and_activate(x: Tensor, norm: nn.Module, activation: nn.Module) -> Tensor:
    """`activation(norm(x))`. A training step on a GPU does both in one pass over the map."""
    if x.is_cuda and x.requires_grad and not torch.compiler.is_compiling() and _fuses(x, norm, activation):
        from detectors.layers.norm_kernels import normalise

        assert isinstance(norm, nn.BatchNorm2d)
        return normalise(x, norm, type(activation) is nn.SiLU)
    y: Tensor = activation(norm(x))
    return y


def _fuses(x: Tensor, norm: nn.Module, activation: nn.Module) -> bool:
    is_usual = type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats and norm.momentum is not None
    is_dense = x.is_contiguous(memory_format=torch.channels_last) and x.numel() > x.shape[1]
    return is_usual and is_dense and type(activation) in (nn.SiLU, nn.ReLU) and triton_works()


@cache
def triton_works() -> bool:
    """Triton needs an Ampere card or later, and builds its launcher with a C compiler."""
    try:
        from triton.runtime import driver

        return bool(driver.active.get_current_target().arch >= 80)
    except (ImportError, RuntimeError, OSError, TypeError, subprocess.CalledProcessError):
        return False


class ConvUnit(nn.Module):
    """Convolution, batch norm, activation.

    The output's sides are the input's divided by `stride`.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, activation: type[nn.Module] = nn.SiLU
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
        self.norm: nn.Module = batch_norm(outputs)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return norm_and_activate(self.conv(x), self.norm, self.activation)

    def fold(self) -> None:
        """Moves the batch norm into the convolution, for inference."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()
        self.activation.inplace = True  # type: ignore[assignment]  # in training, that would cost a copy for the gradient
