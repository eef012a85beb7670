"""What `evaluate` draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from data_io import charts, pictures, storage
from data_io.preprocessing import Preprocessing
from data_io.scenes.opening import open_scene
from data_io.tiling import tiles
from detectors import boxes as box_ops
from detectors.evaluation import matching
from detectors.evaluation.metrics import Metrics
from detectors.structures import Array, Detections, Truth, Window

FILES = ("curves.png", "confusion.png", "boxes.png")
OUTCOMES = {"true": "#2bff4f", "false": "#3d8bff", "missed": "#ff2b2b"}
PICTURED_SCENES, MAX_PANELS = 6, 12


@dataclass(frozen=True)
class LabelledScene:
    uri: str
    area: Window
    truth: Truth


@dataclass(frozen=True)
class Scored:
    """One set of weights.

    `confident` holds each scene's detections at the weights' own confidence.
    """

    name: str
    weights: str
    metrics: Metrics
    curves: dict[str, Array]
    confident: list[Detections]


def write_pictures(
    folder: str,
    scored: Sequence[Scored],
    scenes: Sequence[LabelledScene],
    classes: Sequence[str],
    preprocessing: Preprocessing,
) -> None:
    drawn = _curves(scored), _confusion(scored, scenes, classes), _boxes(scored, scenes, preprocessing)
    for name, data in zip(FILES, drawn, strict=True):
        storage.write_bytes(storage.join(folder, name), data)


def _curves(scored: Sequence[Scored]) -> bytes:
    """Precision against recall at IoU 0.5, a panel for each class.

    The dot is the weights' own confidence.
    """
    names = list(scored[0].curves)[:MAX_PANELS]
    columns = min(len(names), 4)
    rows = -(-len(names) // columns)
    with charts.chart(4.5 * columns, 4.2 * rows) as figure:
        for place, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, place)
            for number, each in enumerate(scored):
                own, precision, colour = each.metrics.per_class[name], each.curves[name], charts.colour(number)
                axes.plot(
                    np.linspace(0, 1, len(precision)),
                    precision,
                    color=colour,
                    label=f" {each.name}: AP50 {own.map50:.3f}",
                )
                axes.plot(own.recall, own.precision, "o", color=colour)
            axes.set(title=name, xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
            axes.legend(loc="lower left", fontsize=8)
        return charts.png(figure)


def _confusion(scored: Sequence[Scored], scenes: Sequence[LabelledScene], classes: Sequence[str]) -> bytes:
    """Counts, shaded by their share of the row."""
    names, side = [*classes, "(background)"], min(3.2 + 0.45 * len(classes), 30)
    with charts.chart(side * len(scored), side) as figure:
        for axes, each in zip(figure.subplots(1, len(scored), squeeze=False)[0], scored, strict=True):
            pairs = zip(scenes, each.confident, strict=True)
            counts = np.sum([matching.confusion(scene.truth, found, len(classes)) for scene, found in pairs], axis=0)
            shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
            axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
            for row, column in np.argwhere(counts):
                shade = "white" if shares[row, column] > 0.5 else "black"
                axes.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=shade)
            axes.set(title=each.name, xlabel="detected", ylabel="labelled")
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
            axes.set_yticks(range(len(names)), names)
        return charts.png(figure)


def _boxes(scored: Sequence[Scored], scenes: Sequence[LabelledScene], preprocessing: Preprocessing) -> bytes:
    """A row for each scene and a column for each set of weights.

    A large scene shows its busiest window.
    """
    labelled = np.flatnonzero([len(scene.truth) for scene in scenes])
    panels: list[Image.Image] = []
    for number in pictures.spread(labelled, PICTURED_SCENES):
        labels = scenes[number]
        windows = tiles(labels.area, max(preprocessing.window, pictures.PANEL_SIDE), 0)
        window = max(windows, key=lambda window: len(box_ops.visible_in(labels.truth, window)))
        with open_scene(labels.uri, preprocessing.variable) as scene:
            view = preprocessing.comparable(scene)[0]
            pixels = view.read(box_ops.move_window(window, scene.extent, view.extent))
            image = pictures.as_image(preprocessing.stretched(pixels, scene.uri), preprocessing.stretch)
        for each in scored:
            shown = box_ops.visible_in(matching.outcomes(labels.truth, each.confident[number]), window)
            shown = Truth(box_ops.move(shown.boxes, window, Window(0, 0, *image.size)), shown.labels)
            counts = ", ".join(f"{(shown.labels == label).sum()} {name}" for label, name in enumerate(OUTCOMES))
            title = f"{each.name}: {counts}\n{storage.name(labels.uri)}"
            panels.append(pictures.panel(image, shown, title, colours=list(OUTCOMES.values())))
    return pictures.sheet(panels, list(OUTCOMES), list(OUTCOMES.values()), len(scored) if len(scored) > 1 else None)
