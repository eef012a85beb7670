"""How a network is optimised."""

from __future__ import annotations

import math
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat

STANDARD_RATE = 0.01

Auto = BeforeValidator(lambda value: None if value == "auto" else value)
"""Reads `auto` as None: a value that is chosen once the data and the workers are known."""


class Optimisation(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    epochs: int = Field(ge=1, le=100_000)
    optimiser: Literal["sgd", "adamw", "muon"]
    lr: Annotated[PositiveFloat | None, Auto]
    momentum: float = Field(gt=0, lt=1)
    weight_decay: float = Field(ge=0)
    warmup_epochs: float = Field(ge=0)
    hold: float = Field(ge=0, lt=1)
    decay: Literal["linear", "cosine"]
    final_lr_ratio: float = Field(ge=0, le=1)
    ema: float = Field(ge=0, le=1)
    tiny_boxes: bool
    nms_iou: float = Field(gt=0, le=1)
    loss: Annotated[str | None, Auto] = None

    def lr_for(self, start: float, end: float) -> float:
        """The learning rate of the step that runs from epoch `start`
        to epoch `end`, both fractional.
        """
        warmed = min(end / self.warmup_epochs, 1.0) if self.warmup_epochs else 1.0
        decayed = max(start / self.epochs - self.hold, 0.0) / (1 - self.hold)
        left = 1 - decayed if self.decay == "linear" else (1 + math.cos(math.pi * decayed)) / 2
        return (self.lr or STANDARD_RATE) * warmed * (self.final_lr_ratio + (1 - self.final_lr_ratio) * left)


def recent_weight(start: float, end: float, span: float) -> float:
    """The weight of the step from `start` to `end`
    in an average over the last `span` share of all steps so far.
    """
    return min((end - start) / (span * end), 1.0) if span else 1.0
