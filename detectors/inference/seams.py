"""Joins the detections of overlapping tiles, in near-linear time.

Two tiles that see one object agree about the part of it in their overlap, whether it is a car or a
wave larger than a tile. So boxes are paired by that part, and each connected group becomes one box.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched

import numpy as np

from detectors import boxes as box_ops
from detectors.structures import Array, Detections, Window

EDGE_PIXELS = 4
AGREEMENT = 0.5
SEAMS_AT_ONCE = 256
FAR = 1e7
"""Further than any two boxes of one overlap lie apart."""


def merge_tiles(found: Mapping[Window, Detections], overlap: int) -> Detections:
    """Joins the detections of a scene's tiles, so that each object is one box.

    `found` holds the boxes of each tile of a grid, in its own pixels. The result is in the scene's,
    best first.
    """
    if not any(map(len, found.values())):
        return Detections.join([])
    tiles = np.array(list(found))
    outline = [*tiles[:, :2].min(axis=0), *tiles[:, 2:].max(axis=0)]
    placed, wholes, narrows = [], [], []
    for tile, own in zip(tiles.astype(np.float32), found.values(), strict=True):  # one by one, to save memory
        placed.append(Detections(own.boxes + np.tile(tile[:2], 2), own.scores, own.labels))
        cut = (np.abs(placed[-1].boxes - tile) <= EDGE_PIXELS) & (tile != outline)
        wholes.append(~cut.any(axis=1))
        # The next tile sees all of a narrow piece, and what lies beyond it, so that tile decides.
        narrows.append((cut & (np.tile(box_ops.sides(own.boxes), 2) < overlap - 2 * EDGE_PIXELS)).any(axis=1))
    every, whole, starts = Detections.join(placed), np.concatenate(wholes), np.cumsum([0, *map(len, placed)])
    del placed
    group = _groups(list(found), starts, every.boxes, every.labels, whole) if len(found) > 1 else np.arange(len(every))

    members = np.lexsort((-every.scores, ~whole, group))
    members = members[~np.concatenate(narrows)[members]]
    firsts = np.flatnonzero(np.diff(group[members], prepend=-1))
    merged, pieced = every[members[firsts]], ~whole[members[firsts]]
    for side, extreme in enumerate((np.minimum, np.minimum, np.maximum, np.maximum)):
        merged.boxes[pieced, side] = extreme.reduceat(every.boxes[members, side], firsts)[pieced]
    del every
    return merged[np.argsort(-merged.scores, kind="stable")]


def _groups(tiles: Sequence[Window], starts: Array, boxes: Array, labels: Array, whole: Array) -> Array:
    """Numbers the boxes so that all the tiles' views of one object share a number."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and one tile doesn't need it

    pairs = [np.zeros((2, 0), np.int64)]
    for seams in batched(_seams(tiles), SEAMS_AT_ONCE):
        sides: tuple[list[Array], list[Array]] = [], []
        for seam, (pair, shared, _) in enumerate(seams):
            for tile, side in zip(pair, sides, strict=True):
                own = np.arange(starts[tile], starts[tile + 1])
                parts = np.clip(boxes[own], shared[:2] * 2, shared[2:] * 2)
                seen = box_ops.has_area(parts)
                own = own[seen]
                side.append(np.column_stack([parts[seen], labels[own] * FAR, np.full(len(own), seam * FAR), own]))
        first, second = (np.concatenate(side) for side in sides)
        left, right = pair_off(first[:, :6], second[:, :6])
        links = np.stack([first[left, 6], second[right, 6]]).astype(np.int64)
        # Every large object that covers a corner's small square looks the same there.
        at_corner = np.array([corner for *_, corner in seams])[(first[left, 5] / FAR).astype(int)]
        pairs.append(links[:, ~at_corner | whole[links].all(axis=0)])
    links = np.concatenate(pairs, axis=1)
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(len(boxes), len(boxes)))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def pair_off(first: Array, second: Array) -> tuple[Array, Array]:
    """The rows of each that show one object.

    A row is a box, and then columns that are FAR apart for other kinds.

    Rows that are each other's nearest pair off first, and the rest try again. So two objects that
    look the same in an overlap both get a partner.
    """
    from scipy.spatial import KDTree

    pairs, left, right = [np.zeros((2, 0), np.int64)], np.arange(len(first)), np.arange(len(second))
    while len(left) and len(right):
        distance, forth = KDTree(second[right]).query(first[left], p=1, distance_upper_bound=FAR / 2)
        near = np.flatnonzero(np.isfinite(distance))
        mutual = near[KDTree(first[left]).query(second[right[forth[near]]], p=1)[1] == near]
        same = mutual[box_ops.paired_iou(first[left[mutual], :4], second[right[forth[mutual]], :4]) >= AGREEMENT]
        if not len(same):
            break
        pairs.append(np.stack([left[same], right[forth[same]]]))
        left, right = np.delete(left, same), np.delete(right, forth[same])
    left, right = np.concatenate(pairs, axis=1)
    return left, right


def _seams(tiles: Sequence[Window]) -> Iterator[tuple[tuple[int, int], Window, bool]]:
    """Each pair of neighbours in the grid, their shared part,
    and whether they meet only at a corner.
    """
    columns, rows = (np.unique([tile[axis] for tile in tiles], return_inverse=True)[1].tolist() for axis in (0, 1))
    numbers = {place: number for number, place in enumerate(zip(columns, rows, strict=True))}
    for (column, row), number in numbers.items():
        for right, down in ((1, 0), (0, 1), (1, 1), (-1, 1)):
            if (other := numbers.get((column + right, row + down))) is not None:
                own, next_door = tiles[number], tiles[other]
                shared = Window(*map(max, own[:2], next_door[:2]), *map(min, own[2:], next_door[2:]))
                if min(shared.width, shared.height) > 0:  # the tiles between them may have been left out
                    yield (number, other), shared, bool(right and down)
