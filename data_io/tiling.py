"""Where a scene is cut."""

from __future__ import annotations

import math

import numpy as np

from detectors.structures import Window

PATCH_SIDE = 1000
PATCH_FIRST_ROW, PATCH_FIRST_COLUMN = 160, 32


def tiles(area: Window, side: int, overlap: int) -> list[Window]:
    """The fewest windows of `side` px that cover the area and overlap
    by at least `overlap`, evenly spread.
    """

    def starts(first: int, length: int) -> list[int]:
        return [first + round(start) for start in np.linspace(0, max(length - side, 0), _count(length, side, overlap))]

    return _grid(area, side, starts(area.top, area.height), starts(area.left, area.width))


def snug_side(area: Window, side: int, overlap: int) -> int:
    """The smallest side that covers the area with no more tiles than `side` does."""
    counts = {length: _count(length, side, overlap) for length in (area.width, area.height)}
    return max(math.ceil((length + (count - 1) * overlap) / count) for length, count in counts.items())


def _count(length: int, side: int, overlap: int) -> int:
    return 1 + math.ceil(max(length - side, 0) / (side - overlap))


def granule_patches(granule: Window) -> list[Window]:
    """The YOLO-DCAT authors' twelve patches of a 6-minute granule.

    A shorter one's are centred, or cut short.
    """

    def starts(preferred: int, length: int) -> list[int]:
        count, spare = divmod(max(length, PATCH_SIDE), PATCH_SIDE)
        first = preferred if preferred <= spare else spare // 2
        return [first + index * PATCH_SIDE for index in range(count)]

    return _grid(
        granule, PATCH_SIDE, starts(PATCH_FIRST_ROW, granule.height), starts(PATCH_FIRST_COLUMN, granule.width)
    )


def _grid(area: Window, side: int, tops: list[int], lefts: list[int]) -> list[Window]:
    return [
        Window(left, top, min(left + side, area.right), min(top + side, area.bottom)) for top in tops for left in lefts
    ]
