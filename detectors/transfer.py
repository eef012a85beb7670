"""Starts a network from earlier weights of the same architecture,
whose bands or classes may differ.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from detectors.build import build_model
from detectors.model import Detector
from detectors.weights import Weights


def transfer(earlier: Weights, model: Detector, classes: Sequence[str], bands: int) -> None:
    """Copies earlier weights into a new model.

    With other classes, the layers that output them keep their fresh values.
    """
    header, state = earlier.header, earlier.model.state_dict()
    with torch.device("meta"):
        grown = build_model(header.spec, header.bands, len(header.classes) + 1).state_dict()
    fresh = model.state_dict()
    for name, tensor in state.items():
        if list(classes) != header.classes and grown[name].shape != tensor.shape:
            continue
        if tensor.shape == fresh[name].shape:
            fresh[name].copy_(tensor)
        elif name.startswith("backbone."):  # in a head, very many classes widen the hidden layers too
            fresh[name].copy_(_for_bands(tensor, header.bands, bands))


def _for_bands(kernel: Tensor, before: int, after: int) -> Tensor:
    """Every band gets an equal part of the earlier bands' sum,
    so a grey image gives the same response.
    """
    total = torch.unflatten(kernel, 1, (before, -1)).sum(1, keepdim=True)
    return (total / after).repeat_interleave(after, 1).flatten(1, 2)
