"""The `data.*` settings, and the folders of the bundled configurations and of the cache."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

# Not found by import: a `configs` folder of the user's own would come first.
CONFIGS = Path(__file__).parents[1] / "configs"

LabelFormat = Literal["yolo", "voc", "coco", "dota", "xview"]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "satdet"
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("SATDET_CACHE") or default)))


class DataSettings(BaseModel):
    """None means that the value is taken from the data."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    labels: LabelFormat | None = None
    label_frame: Literal["image", "stated"] | None = None
    sixth_column: Literal["confidence"] | None = None
    variable: str | None = None
    alpha: Literal["mask", "band"] | None = None
    pixel_size: PositiveFloat | Literal["native"] | None = None
    classes: dict[str, tuple[str, ...]] | None = Field(None, min_length=1)
    max_side: PositiveFloat | None = None
    tile: int | None = Field(None, ge=64, le=4096)
    overlap: float = Field(0.1, ge=0, le=0.5)
    stretch: Literal["linear", "viirs"] | None = None
    split_seed: int = Field(0, ge=0)
    resize: int | None = Field(None, ge=64, le=4096)

    @model_validator(mode="after")
    def _refuse_double_grouping(self) -> Self:
        members = [member.casefold() for group in (self.classes or {}).values() for member in set(group)]
        if repeated := sorted({member for member in members if members.count(member) > 1}):
            raise ValueError(f"data.classes puts {repeated[0]} in two classes")
        return self

    def given(self) -> dict[str, Any]:
        """The settings that shape the shards and differ from the defaults.

        `resize` acts when they are loaded.
        """
        return self.model_dump(exclude_defaults=True, exclude={"resize"})
