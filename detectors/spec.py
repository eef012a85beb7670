"""A model as field values: the YAML file, the sweep axis, the MLflow parameters and the header of the weights."""

from __future__ import annotations

from collections.abc import Container
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator, model_validator


class ModelSpec(BaseModel):
    """The architecture. The numbers of bands and classes come from the data."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    family: Literal["yolov5", "yolov8"]
    scale: Literal["n", "s", "m", "l"] = "s"
    anchors: Annotated[tuple[tuple[PositiveFloat, PositiveFloat], ...], Field(min_length=9, max_length=9)] | None = None

    mdrc: Literal["none", "conv", "after_conv", "c3"] = "none"
    dilations: tuple[Annotated[int, Field(ge=1, le=32)], ...] = Field((2, 3), min_length=1, max_length=8)
    attention: Literal["none", "ssca", "cbam"] = "none"
    attention_site: Literal["conv", "c3"] = "conv"

    context: Literal["none", "bottlenecks", "backbone"] = "none"
    context_fusion: Literal["add", "gate"] = "add"
    upsample: Literal["nearest", "dysample"] = "nearest"
    neck_attention: Literal["none", "ssca", "cbam"] = "none"

    @field_validator("dilations", mode="before")
    @classmethod
    def _accept_bare_rates(cls, value: object) -> object:
        return str(value).split(",") if isinstance(value, int | str) else value

    def refuse_idle(self, names: Container[str]) -> None:
        """Raises ValueError if one of these fields has no effect on this model."""
        needs = {
            "anchors": (self.family == "yolov5", "family=yolov5"),
            "dilations": (self.mdrc != "none", "mdrc"),
            "attention_site": (self.attention != "none", "attention"),
            "context": (self.family == "yolov8", "family=yolov8"),
            "context_fusion": (self.context != "none", "context"),
        }
        for name, (met, needed) in needs.items():
            if not met and name in names:
                raise ValueError(f"model.{name} has no effect without model.{needed}")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self.refuse_idle(self.model_dump(exclude_defaults=True))
        if self.family != "yolov5" and "c3" in (self.mdrc, self.attention_site):
            raise ValueError("the site c3 needs model.family=yolov5")
        return self
