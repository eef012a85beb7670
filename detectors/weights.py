"""Trained weights, with everything that prediction needs."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import BaseModel, Field, PositiveInt

from detectors import tensor_file
from detectors.build import build_model
from detectors.errors import InputError, validating
from detectors.model import Detector
from detectors.registry import all_parts
from detectors.spec import ModelSpec
from detectors.structures import Array
from detectors.user_parts import UserParts

FORMAT = 2
SCENES = "satdet.scenes"


class WeightsHeader(BaseModel):
    """The JSON header of a weights file.

    `preprocessing` is the data side's record of how raw pixels became the network's input.

    `data` are the settings that its training data was prepared with.
    """

    spec: ModelSpec
    bands: PositiveInt
    classes: list[str] = Field(min_length=1)
    preprocessing: dict[str, Any]
    largest_object: float
    confidence: float
    nms_iou: float
    data: dict[str, Any] = {}
    files: list[str] = []
    """The names of the user's files that registered its parts."""


@dataclass(frozen=True)
class Weights:
    """A trained model with its header.

    `scenes` are thumbnails of its training scenes, or None if they aren't known.
    """

    model: Detector
    header: WeightsHeader
    scenes: Array | None = None

    def to_bytes(self) -> bytes:
        scenes = {} if self.scenes is None else {SCENES: torch.tensor(self.scenes)}
        return tensor_file.pack(
            "weights", FORMAT, self.model.state_dict() | scenes, self.header.model_dump(mode="json")
        )

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles the user's parts first, since another process needs them to build the model."""
        return _unpickled, (UserParts(self.header.spec.parts()), self.to_bytes())

    @staticmethod
    def from_bytes(data: bytes, source: str) -> Weights:
        tensors, fields = tensor_file.unpack("weights", FORMAT, data, source)
        with validating(source):
            header = WeightsHeader(**fields)
        if lacking := [str(part) for part in header.spec.parts() if part not in all_parts()]:
            raise InputError(
                f"{source} needs {' and '.join(lacking)}, and weights never run code. Import what registers that "
                f"first, or pass {shlex.quote('imports=[' + ','.join(header.files or ['FILE.py']) + ']')}."
            )
        scenes = tensors.pop(SCENES, None)
        model = build_model(header.spec, header.bands, len(header.classes))
        try:
            model.load_state_dict(tensors)
        except RuntimeError:
            raise InputError(f"{source}: its tensors don't fit the model that its header describes.") from None
        return Weights(model.eval(), header, None if scenes is None else scenes.numpy())


def _unpickled(_: UserParts, data: bytes) -> Weights:
    return Weights.from_bytes(data, "The weights")
