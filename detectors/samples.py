"""Training images as the host plans them, before any pixel is read.

An image is drawn in two stages. Its chips are laid into a square window at their own resolution,
and that window is then resampled to the canvas.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from detectors.structures import Array, Truth


class Canvas(NamedTuple):
    """The sides of the images and of their windows.

    A pixel is a weighted mean of `taps` others along each axis.
    """

    side: int
    window: int
    taps: int
    turns: bool


class Views(NamedTuple):
    """What each image shows. Every array starts with (steps, batch), and pairs are (x, y)."""

    chips: Array
    """(parts,): one chip, or four for a mosaic."""
    corners: Array
    """(parts, 2): where the chip's top left corner lies in the window. It may be far outside."""
    shown: Array
    """(parts, 4): the box of the window that the chip fills. It may be empty."""
    first: Array
    """(2,): the place in the window of the image's first pixel,
    where the window's own first pixel is at 0.
    """
    pitch: Array
    """(2,): the distance in the window from one of the image's pixels to the next.

    It is negative for a flip.
    """
    gain: Array
    turned: Array
    """Whether rows and columns change places, after all else."""


@dataclass(frozen=True)
class Samples:
    """The whole batches of several steps.

    `owners` is each box's image, counted through all the steps, in order.

    In place of a class, each of the truth's ignored regions has its image. The loss ignores them
    for every class.
    """

    canvas: Canvas
    views: Views
    truth: Truth
    owners: Array
