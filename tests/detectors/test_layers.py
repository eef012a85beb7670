"""Each layer against its paper's equations, written out in NumPy."""

import numpy as np
import pytest
import torch

from detectors.layers.attention import CBAM, SSCA
from detectors.layers.context import ContextBlock
from detectors.layers.csp import SPPF, C2f
from detectors.layers.dysample import DySample
from detectors.layers.mdrc import MDRC


def prepared(layer, channels=32, height=6, width=8):
    """The layer with random weights and statistics, its weights by name, and an input."""
    torch.manual_seed(0)
    layer = layer.double().eval()
    for name, tensor in layer.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "running_var" in name else tensor.normal_(0, 0.4)
    weights = {name: tensor.numpy() for name, tensor in layer.state_dict().items()}
    return layer, weights, np.random.default_rng(0).standard_normal((channels, height, width))


def run(layer, x):
    """The layer's output, which prediction's faster paths must give too,
    also for a later image of a batch.
    """
    output = layer(torch.from_numpy(x)[None])[0].detach().numpy()
    if not layer.training:
        with torch.inference_mode():
            np.testing.assert_allclose(layer(torch.from_numpy(np.stack([-x, x])))[1].numpy(), output, atol=1e-5)
    return output


def convolve(x, kernel, rate=1, stride=1):
    size, (_, height, width) = kernel.shape[-1], x.shape
    reach = rate * (size // 2)
    padded = np.pad(x, ((0, 0), (reach, reach), (reach, reach)))
    total = 0
    for i in range(size):
        for j in range(size):
            shifted = padded[:, i * rate : i * rate + height : stride, j * rate : j * rate + width : stride]
            total = total + np.einsum("oc,chw->ohw", kernel[:, :, i, j], shifted)
    return total


def depthwise(x, kernel, rate):
    return np.concatenate([convolve(x[[c]], kernel[[c]], rate) for c in range(len(x))])


def normalise(x, w, name):
    mean, variance, gain, bias = (
        w[f"{name}.{key}"][:, None, None] for key in ("running_mean", "running_var", "weight", "bias")
    )
    return (x - mean) / np.sqrt(variance + 1e-3) * gain + bias


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def relu(x):
    return np.maximum(x, 0)


def unit(x, w, name):
    y = normalise(convolve(x, w[f"{name}.conv.weight"]), w, f"{name}.norm")
    return y * sigmoid(y)


def mlp(vector, w):
    return (w["mlp.2.weight"] @ relu(w["mlp.0.weight"] @ vector))[:, None, None]


def spatial_attention(x, w):
    return sigmoid(convolve(np.stack([x.max(0), x.mean(0)]), w["spatial.weight"]))


@pytest.mark.parametrize("rates", [(2, 3), (4,)])
def test_mdrc_is_equations_1_to_4(rates):
    layer, w, x = prepared(MDRC(32, 32, rates))
    joined = np.concatenate([convolve(x, w[f"branches.{i}.weight"], rate) for i, rate in enumerate(rates)])
    assert len(joined) == 32 * len(rates)
    expected = x + relu(normalise(convolve(joined, w["reduce.conv.weight"]), w, "reduce.norm"))
    np.testing.assert_allclose(run(layer, x), expected, atol=1e-9)


def test_strided_mdrc_has_half_width_branches_and_a_pooled_shortcut():
    layer, w, x = prepared(MDRC(32, 48, (2, 3), stride=2))
    joined = np.concatenate([convolve(x, w[f"branches.{i}.weight"], rate, 2) for i, rate in enumerate((2, 3))])
    assert joined.shape == (48, 3, 4)
    shortcut = convolve(x.reshape(32, 3, 2, 4, 2).mean((2, 4)), w["shortcut.1.weight"])
    expected = shortcut + relu(normalise(convolve(joined, w["reduce.conv.weight"]), w, "reduce.norm"))
    np.testing.assert_allclose(run(layer, x), expected, atol=1e-9)


@pytest.mark.parametrize("rates", [(2,), (3,), (4,), (2, 3), (2, 4), (3, 4)])
def test_every_pixel_reaches_a_strided_mdrc(rates):
    x = torch.randn(2, 1, 16, 16, requires_grad=True)
    MDRC(1, 8, rates, stride=2)(x).square().sum().backward()
    assert (x.grad != 0).all()


def test_ssca_is_equations_9_to_12():
    layer, w, x = prepared(SSCA(32))
    assert w["mlp.0.weight"].shape == (2, 32) and not any("bias" in name for name in w)
    expected = x * spatial_attention(x, w) * sigmoid(mlp(x.mean((1, 2)), w))
    np.testing.assert_allclose(run(layer, x), expected, atol=1e-9)


def test_cbam_is_equations_6_and_7():
    layer, w, x = prepared(CBAM(32))
    refined = x * sigmoid(mlp(x.mean((1, 2)), w) + mlp(x.max((1, 2)), w))
    np.testing.assert_allclose(run(layer, x), refined * spatial_attention(refined, w), atol=1e-9)


@pytest.mark.parametrize("fusion", ["add", "gate"])
@pytest.mark.parametrize("height", [6, 5])
@pytest.mark.parametrize("training", [False, True])
def test_context_block_is_equations_1_to_3(fusion, height, training):
    layer, w, x = prepared(ContextBlock(32, fusion), height=height)
    layer.training = training  # its own fast path, with the batch norms still frozen
    reduced = unit(x, w, "reduce")
    branches = [depthwise(reduced, w["local.weight"], 1), depthwise(reduced, w["surrounding.weight"], 2)]
    joint = relu(normalise(np.concatenate(branches), w, "norm"))
    weighted = mlp(joint.mean((1, 2)), w)
    expected = x + (joint + weighted if fusion == "add" else joint * sigmoid(weighted))
    np.testing.assert_allclose(run(layer, x), expected, atol=1e-9)


def test_dysample_samples_each_group_at_its_own_points():
    layer, w, x = prepared(DySample(8), channels=8, height=3, width=4)
    offsets = (convolve(x, w["offsets.weight"]) + w["offsets.bias"][:, None, None]).reshape(4, 2, 2, 2, 3, 4)
    expected = np.zeros((8, 6, 8))
    for channel, row, column in np.ndindex(expected.shape):
        dx, dy = 0.25 * offsets[channel // 2, :, row % 2, column % 2, row // 2, column // 2]
        u, v = np.clip(column / 2 - 0.25 + dx, 0, 3), np.clip(row / 2 - 0.25 + dy, 0, 2)
        expected[channel, row, column] = relu(1 - abs(np.arange(3) - v)) @ x[channel] @ relu(1 - abs(np.arange(4) - u))
    np.testing.assert_allclose(run(layer, x), expected, atol=1e-5)


def test_dysample_predicts_on_a_single_cell_and_passes_nan_on():
    with torch.inference_mode():
        np.testing.assert_allclose(DySample(8)(torch.ones(2, 8, 1, 1)), np.ones((2, 8, 2, 2)), rtol=1e-6)
        assert DySample(8)(torch.full((1, 8, 3, 3), torch.nan)).isnan().all()


def test_sppf_pools_over_5_9_and_13_cells():
    layer, w, x = prepared(SPPF(32), height=15, width=15)
    entered = unit(x, w, "enter")
    pooled = np.zeros((4, *entered.shape))
    for level, row, column in np.ndindex(4, 15, 15):
        reach = 2 * level
        around = entered[:, max(row - reach, 0) : row + reach + 1, max(column - reach, 0) : column + reach + 1]
        pooled[level, :, row, column] = around.max((1, 2))
    np.testing.assert_allclose(run(layer, x), unit(pooled.reshape(64, 15, 15), w, "mix"), atol=1e-9)


@pytest.mark.parametrize(
    "make", [lambda: MDRC(4, 4, (2, 3, 4), stride=2), lambda: SSCA(4), lambda: C2f(4, 4, 2, lambda _: torch.nn.Tanh())]
)
def test_the_paths_that_only_training_takes_give_the_same_values_and_true_gradients(make):
    layer, _, x = prepared(make(), channels=4)
    inputs = torch.from_numpy(x)[None].contiguous(memory_format=torch.channels_last).requires_grad_()
    np.testing.assert_allclose(layer(inputs)[0].detach().numpy(), run(layer, x), atol=1e-9)
    assert torch.autograd.gradcheck(layer, inputs, fast_mode=True)
