"""Weights as an ONNX graph, checked against the network that they came from."""

from __future__ import annotations

import logging
import os
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from detectors.errors import InputError, RunError
from detectors.model import Detector
from detectors.structures import Array
from detectors.weights import Weights

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import

import onnxruntime

BOX_TOLERANCE, SCORE_TOLERANCE = 0.1, 1e-3


class Exported(NamedTuple):
    """The largest differences from torch over all outputs: in pixels, and in score."""

    graph: bytes
    box_error: float
    score_error: float


class _Decoding(nn.Module):
    def __init__(self, model: Detector, divisor: float) -> None:
        super().__init__()
        self.model, self.divisor = model, divisor

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.head.decode(self.model(images / self.divisor))


def to_onnx(weights: Weights, images: Array) -> Exported:
    """Exports weights, and checks the graph against torch.

    `images` are real input, stretched and framed. The graph takes any number of them, as float32.
    """
    if weights.header.spec.family == "rcnn":
        raise InputError("Mask R-CNN cannot be exported: the number of its proposals depends on the image.")
    network = _Decoding(weights.model.folded(), 255.0 if images.dtype == np.uint8 else 1.0).eval()
    pixels = torch.from_numpy(images).float()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            network,
            (pixels[[0, 0]],),  # torch would take a batch of one for a constant
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_shapes=({0: "count"},),
            verbose=False,
        )
        expected = [output.numpy() for output in network(pixels)]
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    onnx.helper.set_model_props(model, {"satdet": weights.header.model_dump_json()})
    graph = model.SerializeToString()
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    found = session.run(None, {"images": pixels.numpy()})
    boxes, scores = (float(np.abs(own - other).max()) for own, other in zip(found, expected, strict=True))
    if not (boxes <= BOX_TOLERANCE and scores <= SCORE_TOLERANCE):
        raise RunError(
            f"ONNX Runtime differs from torch by {boxes:.3g} px and {scores:.3g} in score. Nothing was written."
        )
    return Exported(graph, boxes, scores)
