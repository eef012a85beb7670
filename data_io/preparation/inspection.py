"""A first look at each scene,
for what must be decided about the whole data set before any of it is cut.
"""

from __future__ import annotations

import hashlib
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from data_io.digests import DATA_CODE, code_digest, digest
from data_io.footprints import footprint
from data_io.geo import Ring
from data_io.imagery import Adjustment, Imagery, Layout, band_keys
from data_io.labels.source import LabelledImage, Source
from data_io.preparation.records import JobRunner, Records, in_jobs
from data_io.scenes.base import Alpha, Scene
from data_io.scenes.opening import open_scene
from data_io.settings import DataSettings
from detectors.errors import InputError
from detectors.structures import Window

SAMPLE_SIDE = 256


class Facts(BaseModel):
    """What inspection finds out about one scene.

    `layouts` are with an alpha band as a mask and as a band. `alpha` is how the scene by itself
    suggests.

    `content` is a hash of some of its pixels. It is empty if they are blank or were not asked for.
    """

    layouts: dict[Alpha, Layout]
    alpha: Alpha | None
    eight_bit: bool
    night_band: bool
    footprint: Ring | None
    content: str

    def layout(self, alpha: Alpha | None = None) -> Layout:
        return self.layouts[alpha or "mask"]


@dataclass(frozen=True)
class Inspection:
    """A job."""

    images: Sequence[LabelledImage]
    keys: Sequence[str]
    variable: str | None
    with_content: bool
    out: str

    def run(self) -> None:
        Records(self.out, Facts).write(dict(zip(self.keys, map(self._facts, self.images), strict=True)))

    def _facts(self, image: LabelledImage) -> Facts:
        with open_scene(image.file.uri, self.variable) as scene:
            ways: tuple[Alpha, Alpha] = "mask", "band"
            return Facts(
                layouts={alpha: Layout.of(scene.reinterpreted(alpha) if scene.alpha else scene) for alpha in ways},
                alpha=scene.alpha,
                eight_bit=scene.eight_bit,
                night_band=scene.night_band,
                footprint=footprint(scene),
                content=_content(scene) if self.with_content else "",
            )


def _content(scene: Scene) -> str:
    """A hash of the pixels in the middle of a scene, or empty text if they are blank."""
    left, top = (max(length - SAMPLE_SIDE, 0) // 2 for length in scene.extent[2:])
    right, bottom = np.minimum((left + SAMPLE_SIDE, top + SAMPLE_SIDE), scene.extent[2:]).tolist()
    values = scene.read(Window(left, top, right, bottom)).filled(0)
    return hashlib.sha256(values.tobytes()).hexdigest()[:16] if (values != values[:, :1, :1]).any() else ""


def inspect(source: Source, variable: str | None, with_content: bool, out: str, runner: JobRunner) -> list[Facts]:
    """Returns the facts of each image, reading only those that have no record yet."""
    images, records = source.images, Records(out, Facts)
    keys = [digest(code_digest(*DATA_CODE), image.file, image.beside, variable, with_content) for image in images]
    found = records.read(set(keys))
    if missing := {key: number for number, key in enumerate(keys) if key not in found}:
        jobs = [
            Inspection([images[each] for each in group], [keys[each] for each in group], variable, with_content, out)
            for group in in_jobs(missing.values(), images)
        ]
        list(runner(jobs))
        found = records.read(set(keys))
    return [found[key] for key in keys]


class Agreement(NamedTuple):
    """The data set's imagery, and what brings each scene to it."""

    imagery: Imagery
    adjustments: list[Adjustment]


def agree_on_imagery(source: Source, facts: Sequence[Facts], settings: DataSettings) -> Agreement:
    """The bands are those that most scenes have, and the pixel size is the median."""
    alpha = _alpha(facts, settings)
    layouts = [each.layout(alpha) for each in facts]
    spellings = [tuple(band_keys(layout.names)) for layout in layouts]
    counts = Counter(spellings)
    usual = max(range(len(facts)), key=lambda number: (any(spellings[number]), counts[spellings[number]]))
    alike = [layout for layout, keys in zip(layouts, spellings, strict=True) if keys == spellings[usual]]
    target = _pixel_size(layouts, settings)
    imagery = Imagery(
        names=layouts[usual].names,
        units=Counter(layout.units for layout in alike if any(layout.units)).most_common(1)[0][0]
        if any(any(layout.units) for layout in alike)
        else layouts[usual].units,
        alpha=alpha,
        finest=target,
        coarsest=target,
    )
    names = [source.relative(image.file.uri) for image in source.images]

    def kind(number: int, bands: int) -> str:
        if facts[number].night_band:
            return "VIIRS radiance"
        if facts[number].eight_bit and bands in (1, 3) and not settings.stretch:
            return "an 8-bit picture"
        return f"{bands}-band {'8-bit' if facts[number].eight_bit else 'deep'} imagery"

    adjustments, sizes, usual_kind = [], [], kind(usual, len(imagery.names))
    for number, layout in enumerate(layouts):
        adjustment = imagery.adjustment(names[number], layout, f"the rest of the data set, such as {names[usual]},")
        if (own_kind := kind(number, len(adjustment.order))) != usual_kind:
            raise InputError(
                f"A data set needs one kind of imagery: {names[usual]} is {usual_kind}, {names[number]} is {own_kind}."
            )
        adjustments.append(adjustment)
        for change in adjustment.changes(layout):
            source.notes.add(f"scenes with their {change} to match the rest", names[number])
        if layout.pixel_size:
            sizes.append(np.multiply(layout.pixel_size, layout.size) / adjustment.size)
    finest, coarsest = (_rounded(end(sizes, axis=0)) if sizes else target for end in (np.min, np.max))
    return Agreement(imagery.model_copy(update={"finest": finest, "coarsest": coarsest}), adjustments)


def _alpha(facts: Sequence[Facts], settings: DataSettings) -> Alpha | None:
    """Decides how to read a band that is tagged as alpha.

    It is imagery if any scene shows imagery in it, or has as many bands with no such tag.
    """
    tagged = {len(each.layout("band").names) for each in facts if each.alpha}
    if not tagged:
        return None
    evident = any(each.alpha == "band" or (not each.alpha and len(each.layout().names) in tagged) for each in facts)
    return settings.alpha or ("band" if evident else "mask")


def _pixel_size(layouts: Sequence[Layout], settings: DataSettings) -> tuple[float, float] | None:
    if isinstance(settings.pixel_size, float):
        return settings.pixel_size, settings.pixel_size
    known = [layout.pixel_size for layout in layouts if layout.pixel_size]
    if settings.pixel_size == "native" or not known:
        return None
    return _rounded([statistics.median_low(axis) for axis in zip(*known, strict=True)])


def _rounded(size: Sequence[float]) -> tuple[float, float]:
    return float(f"{size[0]:.3g}"), float(f"{size[1]:.3g}")
