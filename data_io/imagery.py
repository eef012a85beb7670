"""The kind of imagery that a model learns, and how another scene is brought to it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from data_io.scenes.base import Alpha, Scene
from detectors.errors import InputError

SIZE_TOLERANCE = 1.1
"""Pixels within this factor of the training's are left as they are."""
MOST_ENLARGEMENT, MOST_REDUCTION = 4.0, 64.0

_KNOWN_BANDS = {
    r"red ?edge ?(\d?)": r"rededge\1",
    r"nir|near ?infra ?red": "nir",
    r"red|^r$": "red",
    r"green|^g$": "green",
    r"blue|^b$": "blue",
    r"b0?(\d{1,2}a?)": r"b\1",
    r"([vh]{2})": r"\1",
}
_UNIT_WORDS = {
    r"(deg(rees?)?)?k(elvins?)?": "k",
    r"(deg(rees?)?|°)?c(elsius)?": "c",
    r"met(er|re)s?": "m",
    r"1|none|unitless|dimensionless|unknown": "",
}


class Layout(NamedTuple):
    """What a scene's header says: its bands, its width and height, and a pixel's in metres."""

    names: tuple[str | None, ...]
    units: tuple[str | None, ...]
    size: tuple[int, int]
    pixel_size: tuple[float, float] | None

    @staticmethod
    def of(scene: Scene) -> Layout:
        return Layout(scene.names, scene.units, scene.extent[2:], scene.pixel_size)


class Adjustment(NamedTuple):
    """The bands to take from a scene, in order, and the width and height to resample it to."""

    order: tuple[int, ...]
    size: tuple[int, int]

    def changes(self, layout: Layout) -> list[str]:
        """Describes what this changes in a scene, for the notices that count such scenes."""
        reordered, resampled = self.order != tuple(range(len(layout.names))), self.size != layout.size
        return ["bands chosen by name"] * reordered + ["pixels resampled"] * resampled


class Imagery(BaseModel):
    """The bands, units and pixel size of a data set.

    `finest` and `coarsest` bound a pixel's width and height in metres. `alpha` is how a band so
    tagged was read.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    names: tuple[str | None, ...]
    units: tuple[str | None, ...]
    alpha: Alpha | None = None
    finest: tuple[float, float] | None = None
    coarsest: tuple[float, float] | None = None

    def adjustment(self, uri: str, layout: Layout, model: str = "the model") -> Adjustment:
        """Refuses what cannot be made comparable.

        `model` is what the messages call this imagery.
        """
        order = self._order(uri, layout.names, model)
        for wanted, band in zip(self.units, order, strict=False):
            found = layout.units[band]
            if wanted and found and len({_plain_unit(wanted), _plain_unit(found)} - {""}) > 1:
                raise InputError(f"{uri} is in {found}, but {model} has {wanted}. Convert it to those units.")
        return Adjustment(order, self._size(uri, layout, model))

    def _order(self, uri: str, names: Sequence[str | None], model: str) -> tuple[int, ...]:
        """Matches bands by name where both sides have names.

        Unnamed bands take the places that are left, in order.
        """
        wanted, found = band_keys(self.names), band_keys(names)
        as_stored = tuple(range(len(found)))
        comparable = set(wanted) & set(found) - {None} or (any(map(_known, wanted)) and any(map(_known, found)))
        if wanted == found or not comparable:
            return as_stored
        if len(found) == len(wanted):
            rest = [band for band, key in enumerate(found) if key is None or key not in wanted]
            order = [found.index(key) if key and key in found else rest.pop(0) for key in wanted]
            if all(None in (key, found[band]) or key == found[band] for key, band in zip(wanted, order, strict=True)):
                return tuple(order)
        elif all(key and key in found for key in wanted):
            return tuple(map(found.index, wanted))
        own, theirs = (", ".join(name or "(unnamed)" for name in each) for each in (names, self.names))
        raise InputError(
            f"{uri} has the bands {own}, but {model} has {theirs}. "
            "If they are the same, name them alike, as `rio edit-info --bidx N --description NAME` does."
        )

    def _size(self, uri: str, layout: Layout, model: str) -> tuple[int, int]:
        if layout.pixel_size is None or self.finest is None or self.coarsest is None:
            return layout.size
        nearest = np.clip(layout.pixel_size, self.finest, self.coarsest)
        zoom = layout.pixel_size / nearest
        if max(zoom.max(), 1 / zoom.min()) <= SIZE_TOLERANCE:
            return layout.size
        if zoom.max() > 1.01 * MOST_ENLARGEMENT or 1 / zoom.min() > MOST_REDUCTION:
            raise InputError(
                f"{uri} has pixels of {max(layout.pixel_size):.3g} m, but {model} has {nearest.max():.3g} m. "
                f"satdet enlarges a scene up to {MOST_ENLARGEMENT:g} times, and reduces it up to {MOST_REDUCTION:g}."
            )
        width, height = np.maximum(np.round(layout.size * zoom), 1).astype(int).tolist()
        return width, height


def band_keys(names: Sequence[str | None]) -> list[str | None]:
    """One spelling for each band, so that `SR_B04` is `B4`.

    `Band 1` is no name, and neither is a repeated one.
    """
    plain = [" ".join(re.findall(r"[^\W_]+", (name or "").casefold())) for name in names]
    plain = ["" if re.fullmatch(r"(band|layer|channel)? ?\d*", name) else name for name in plain]
    keys = [_known(name) or name for name in plain]
    keys = [key if keys.count(key) == 1 else name for key, name in zip(keys, plain, strict=True)]
    return [key if key and keys.count(key) == 1 else None for key in keys]


def _known(name: str | None) -> str | None:
    for pattern, key in _KNOWN_BANDS.items():
        if match := re.search(rf"\b(?:{pattern})\b", name or ""):
            return match.expand(key)
    return None


def _plain_unit(unit: str) -> str:
    """One spelling for each unit, so that `m/s` equals `m s**-1`."""
    text = re.sub(r"/\s*([^\W\d]+)\^?(\d?)", lambda match: f"{match[1]}-{match[2] or 1}", unit.casefold())
    text = re.sub(r"[\s*^._]", "", text)
    return next((plain for pattern, plain in _UNIT_WORDS.items() if re.fullmatch(pattern, text)), text)
