"""The GPU's fused batch norm, in Triton's interpreter. test_cuda.py runs it on a GPU."""

import copy
import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn

SHAPES = [(2, 5, 3, 3), (3, 48, 7, 9)]


def fused_norm_errors(device, dtype, shapes):
    """Relative to torch's layers in float64. The gradient is a part of a wider map's."""
    from detectors.layers.norm_kernels import normalise

    def noise(*shape):
        return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)

    torch.manual_seed(0)
    for (count, channels, *sides), (silu, training) in product(shapes, [(True, True), (False, True), (True, False)]):
        x = (2 * noise(count, channels, *sides) + 3).to(dtype).requires_grad_()
        gradient = noise(count, 2 * channels, *sides).to(dtype)[:, channels:]
        norm = nn.BatchNorm2d(channels, device=device).train(training)
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
        exact, exact_x = copy.deepcopy(norm).double(), x.detach().double().requires_grad_()
        y, exact_y = normalise(x, norm, silu), (nn.SiLU() if silu else nn.ReLU())(exact(exact_x))
        y.backward(gradient), exact_y.backward(gradient.double())
        actual, expected = (
            (output.detach(), given.grad, layer.weight.grad, layer.bias.grad, layer.running_mean, layer.running_var)
            for output, given, layer in ((y, x, norm), (exact_y, exact_x, exact))
        )
        for own, right in zip(actual, expected, strict=True):
            yield float((own - right).norm().nan_to_num(1) / (right.norm() + 1e-9))


@pytest.mark.skipif(not find_spec("triton"), reason="torch brings Triton only on Linux")
def test_the_fused_norm_equals_torchs():
    command = [sys.executable, "-m", "tests.detectors.test_norm_kernels"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=Path(__file__).parents[2])
    assert float(output) < 1e-5


if __name__ == "__main__":
    print(max(fused_norm_errors("cpu", torch.float32, SHAPES)))
