"""Turns planned samples into tables of a few fixed shapes, with a row for each step."""

from __future__ import annotations

import numpy as np

from detectors.heads.base import Head, Objects, Rows, square_grids
from detectors.heads.task_aligned import candidate_pairs
from detectors.samples import Samples, Views
from detectors.structures import Array, enumerate_groups
from detectors.training.ranks import Ranks

SMALLEST_CLASS, CLASS_RATIO = 1024, 4


def size_class(rows: int) -> int:
    """The length that a table is padded to.

    Each new length costs a GPU one more capture, so they are far apart.
    """
    size = SMALLEST_CLASS
    while size < rows:
        size *= CLASS_RATIO
    return size


def own_views(samples: Samples, ranks: Ranks) -> Views:
    return Views(*(column[:, ranks.rank :: ranks.size] for column in samples.views))


def step_tables(samples: Samples, head: Head, tiny_boxes: bool, ranks: Ranks) -> dict[str, Array]:
    """This rank's share.

    Each rank lists the others' candidates too, so all choose one size class with no exchange.
    """
    views, (steps, batch) = own_views(samples, ranks), samples.views.gain.shape
    step, place = np.divmod(samples.owners, batch)
    image, rank = np.divmod(place, ranks.size)
    share = step * ranks.size + rank
    order = share.argsort(kind="stable")
    truth = samples.truth[order]
    objects = Objects(samples.canvas.side, truth.boxes, truth.labels, share[order], image[order])
    tables = {name: getattr(views, name).astype(np.float32) for name in ("first", "pitch", "gain")}
    tables["turned"], tables["taught"] = views.turned, _taught_cells(samples, head.levels, ranks)
    for rows in head.candidates(objects, tiny_boxes):
        tables |= _padded(rows, steps, ranks)
    return tables


def _taught_cells(samples: Samples, levels: int, ranks: Ranks) -> Array:
    """(steps, images, cells):
    0 for the cells that might answer for something in an ignored region.
    """
    grids, (steps, batch) = square_grids(samples.canvas.side, levels), samples.views.gain.shape
    step, place = np.divmod(samples.truth.ignored[:, 4].astype(np.int64), batch)
    image, rank = np.divmod(place, ranks.size)
    own = np.flatnonzero(rank == ranks.rank)
    pairs = candidate_pairs(samples.truth.ignored[own, :4], grids, tiny_boxes=True)
    cells = sum(grid.height * grid.width for grid in grids)
    taught = np.ones((steps, len(range(ranks.rank, batch, ranks.size)), cells), np.float32)
    taught[step[own][pairs.box], image[own][pairs.box], pairs.cell] = 0
    return taught


def _padded(rows: Rows, steps: int, ranks: Ranks) -> dict[str, Array]:
    counts = np.bincount(rows.batch, minlength=1)
    size, (_, place) = size_class(int(counts.max())), enumerate_groups(counts)
    step, rank = np.divmod(rows.batch, ranks.size)
    own = np.flatnonzero(rank == ranks.rank)
    targets, padded = (step * size + place)[own], {}
    for name, column in rows.columns.items():
        table = np.zeros((steps * size, *column.shape[1:]), column.dtype)
        table[targets] = column.take(own, axis=0)
        padded[name] = table.reshape(steps, size, *column.shape[1:])
    return padded
