"""Which split each scene belongs to."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from data_io.dataset import Dataset
from data_io.labels.source import LabelledImage, Source
from data_io.preparation.inspection import Facts
from data_io.preparation.origins import groups, origins
from detectors.errors import InputError

SHARES = {"train": 7, "val": 2, "test": 1}


@dataclass(eq=False)
class _Group:
    """Scenes that stay together.

    `draw` is from 0 to 1, and `settled` says that the split is not ours to choose.
    """

    images: list[LabelledImage]
    draw: float
    split: str
    settled: bool

    @property
    def has_objects(self) -> bool:
        return any(not image.objects.ignored.all() for image in self.images)


def are_given(source: Source) -> bool:
    given = {image.split for image in source.images}
    return "val" in given and bool(given & {"train", None})


def earlier_splits(dataset: Dataset | None) -> dict[bytes, str]:
    """The split of each scene of an earlier data set, by its name in the index."""
    found: dict[bytes, str] = {}
    for split in dataset.manifest.splits if dataset else ():
        with suppress(InputError):  # a damaged index is about to be made again
            found |= dict.fromkeys(dataset.index(split).scene.tolist(), split) if dataset else {}
    return found


def assign_splits(source: Source, facts: Sequence[Facts], seed: int, earlier: Mapping[bytes, str]) -> None:
    """Keeps the given splits, then the `earlier` ones, and draws the rest.

    A scene that fits none gets None.

    Where only a test split is given, validation scenes are drawn from the rest.
    """
    images = source.images
    uris = [image.file.uri for image in images]
    related = groups(uris, [each.footprint for each in facts])
    if are_given(source):
        if seed:
            raise InputError(f"data.split_seed has no effect: {source.root} comes with its own splits.")
        for image in images:
            image.split = image.split or "train"
    else:
        given = {image.split for image in images}
        has_test = "test" in given and bool(given & {"train", None})
        shares = {split: share for split, share in SHARES.items() if not (has_test and split == "test")}
        free = [not (has_test and image.split == "test") for image in images]
        for image in (image for image, is_free in zip(images, free, strict=True) if is_free):
            image.split = split if (split := earlier.get(source.name(image))) in shares else None
        # An orbit or a larger scene draws the same whichever of its parts are there.
        keys = [
            origin or each.content or source.relative(uri)
            for origin, each, uri in zip(origins(uris), facts, uris, strict=True)
        ]
        drawn = [
            _group([images[number] for number in own], [keys[number] for number in own], seed, shares, source)
            for members in related
            if (own := [number for number in members if free[number]])
        ]
        _provide_for_small_sets(drawn)
        for group in drawn:
            for image in group.images:
                image.split = image.split or group.split
    _note_mixed_groups(source, related)


def _group(
    images: list[LabelledImage], keys: Sequence[str], seed: int, shares: Mapping[str, int], source: Source
) -> _Group:
    old = {image.split for image in images if image.split}
    if len(old) > 1:
        for image in images:
            if not image.split:
                source.dropped.add("new scenes that share ground or a pass with two splits", image.file.uri)
        images = [image for image in images if image.split]
    # The first orbit of a pass, since the next one may join it later.
    draw = int.from_bytes(hashlib.sha256(f"{seed}/{min(keys)}".encode(errors="replace")).digest()[:6]) / 2**48
    tickets = [split for split, share in shares.items() for _ in range(share)]
    return _Group(images, draw, min(old) if old else tickets[int(draw * len(tickets))], bool(old))


def _provide_for_small_sets(drawn: Sequence[_Group]) -> None:
    """Moves one group into training or validation, if chance left that split with no object."""
    labelled = sorted((group for group in drawn if group.has_objects), key=lambda group: group.draw)
    for split, candidates in (("train", labelled), ("val", labelled[::-1])):
        taken = [image.split or group.split for group in labelled for image in group.images]
        training = [group for group in labelled if group.split == "train"]
        movable = [group for group in candidates if not group.settled and [group] != training]
        if split not in taken and movable:
            movable[0].split = split


def _note_mixed_groups(source: Source, related: Sequence[Sequence[int]]) -> None:
    """Splits that the user gave, or that an earlier data set had, are kept even so."""
    for members in related:
        placed = [image for number in members if (image := source.images[number]).split]
        first = min(placed, key=lambda image: list(SHARES).index(str(image.split)), default=None)
        for image in placed:
            if first and image.split != first.split:
                pair = " and ".join(source.relative(each.file.uri) for each in (image, first))
                source.notes.add("held-out scenes that share ground, a pass or an original with another split", pair)
