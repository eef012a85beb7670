"""A model as field values: the YAML file, the sweep axis,
the MLflow parameters and the header of the weights.
"""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator, model_validator

from detectors.registry import Kind, Part

TOKEN_BLOCKS = ("transformer", "vit")
FAMILY_HEADS = {"yolov5": "anchor", "yolov8": "distribution", "yolox": "decoupled", "rcnn": "two-stage"}
PART_FIELDS: dict[str, Kind] = {
    "backbone": "backbone",
    "neck": "neck",
    "head": "head",
    "block": "block",
    "attention": "attention",
    "neck_attention": "attention",
    "upsample": "upsampler",
}
"""The fields that name a registered part, with its kind."""


class ModelSpec(BaseModel):
    """The architecture. The numbers of bands and classes come from the data."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    family: Literal["yolov5", "yolov8", "yolox", "rcnn"]
    scale: Literal["n", "s", "m", "l"] = "s"
    anchors: Annotated[tuple[tuple[PositiveFloat, PositiveFloat], ...], Field(min_length=9, max_length=9)] | None = None

    backbone: str = "csp"
    pooling: Literal["sppf", "lska"] = "sppf"
    neck: str = "pan"
    head: str | None = None
    block: str | None = None
    p2: bool = False

    mdrc: Literal["none", "conv", "after_conv", "c3"] = "none"
    dilations: tuple[Annotated[int, Field(ge=1, le=32)], ...] = Field((2, 3), min_length=1, max_length=8)
    attention: str = "none"
    attention_site: Literal["conv", "c3"] = "conv"
    token_stages: int = Field(2, ge=1, le=3)

    context: Literal["none", "bottlenecks", "backbone"] = "none"
    context_fusion: Literal["add", "gate"] = "add"
    upsample: str = "nearest"
    neck_attention: str = "none"

    @field_validator("dilations", mode="before")
    @classmethod
    def _accept_bare_rates(cls, value: object) -> object:
        return str(value).split(",") if isinstance(value, int | str) else value

    @property
    def head_name(self) -> str:
        return self.head or FAMILY_HEADS.get(self.family, "")

    def parts(self) -> list[Part]:
        """The registered parts that the model is built from."""
        named = [(kind, getattr(self, field)) for field, kind in PART_FIELDS.items()]
        return list(dict.fromkeys(Part(kind, name) for kind, name in named if name not in (None, "none")))

    def idle_fields(self) -> dict[str, str]:
        """The fields that have no effect on this model, each with what it would need."""
        needs = [
            (self.family != "rcnn", "a YOLO family", "backbone pooling neck mdrc attention upsample neck_attention"),
            (self.family != "rcnn", "a YOLO family", "head block"),
            (self.head_name == "anchor", "model.family=yolov5", "anchors"),
            (self.family == "yolov8", "model.family=yolov8", "context"),
            (self.family in ("yolov8", "yolox"), "model.family=yolov8 or yolox", "p2"),
            (self.backbone == "csp", "model.backbone=csp", "mdrc attention context"),
            (self.neck == "pan", "model.neck=pan", "upsample"),
            (self.neck != "asf", "another model.neck", "p2"),
            (self.neck != "afpn", "another model.neck", "neck_attention"),
            (self.mdrc != "none", "model.mdrc", "dilations"),
            (self.attention not in ("none", *TOKEN_BLOCKS), "a model.attention such as ssca", "attention_site"),
            (self.attention in TOKEN_BLOCKS, "model.attention=transformer or vit", "token_stages"),
            (self.context != "none" or self.block == "context", "model.context", "context_fusion"),
            (self.context != "bottlenecks", "another model.context", "block"),
        ]
        return {name: needed for met, needed, names in needs if not met for name in names.split()}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        for name, needed in self.idle_fields().items():
            if name in changed:
                raise ValueError(f"model.{name} has no effect without {needed}")
        if self.family != "yolov5" and "c3" in (self.mdrc, self.attention_site):
            raise ValueError("the site c3 needs model.family=yolov5")
        if self.neck_attention in TOKEN_BLOCKS:
            raise ValueError(f"model.neck_attention cannot be {self.neck_attention}")
        if self.head_name == "anchor" and self.p2:
            raise ValueError("the anchor head has three levels, and model.p2 makes four")
        if self.block and "c3" in (self.mdrc, self.attention_site):
            raise ValueError("model.block replaces the site c3")
        return self
