"""Which split each scene belongs to."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from data_io import storage
from data_io.labels.source import LabelledImage, Source
from data_io.scenes.viirs import granule_of
from detectors.errors import InputError

SHARES = {"train": 7, "val": 2, "test": 1}


def origin(source: Source, image: LabelledImage) -> str:
    """What copies and parts of one scene have in common: a granule, or the name before Roboflow's `.rf.`."""
    name = storage.name(image.file.uri)
    return granule_of(name) or (name.partition(".rf.")[0] if ".rf." in name else source.relative(image.file.uri))


def assign_splits(source: Source, seed: int) -> bool:
    """Keeps given splits, and otherwise draws them by scene. Returns whether any were drawn.

    Where only a test split is given, validation scenes are drawn from the rest.
    """
    given = {image.split for image in source.images}
    has_rest = bool(given & {"train", None})
    if "val" in given and has_rest:
        if seed:
            raise InputError(f"data.split_seed has no effect: {source.root} comes with its own splits.")
        for image in source.images:
            image.split = image.split or "train"
        return False
    if "test" in given and has_rest:
        rest = [image for image in source.images if image.split != "test"]
        _draw(source, rest, {split: SHARES[split] for split in ("train", "val")}, seed)
    else:
        _draw(source, source.images, SHARES, seed)
    return True


def _draw(source: Source, images: Sequence[LabelledImage], shares: Mapping[str, int], seed: int) -> None:
    """Deals the scenes out in a shuffled order, those with rare classes first, so each split gets some of each."""
    groups = defaultdict(list)
    for image in images:
        groups[origin(source, image)].append(image)
    present = {name: {label for image in group for label in image.objects.names} for name, group in groups.items()}
    frequency = Counter(label for labels in present.values() for label in labels)

    def order(name: str) -> tuple[int, bytes]:
        rarest = min((frequency[label] for label in present[name]), default=len(groups) + 1)
        return rarest, hashlib.sha256(f"{seed}/{name}".encode()).digest()

    dealt, total = Counter[str](), sum(shares.values())
    for count, name in enumerate(sorted(groups, key=order), 1):
        split = "val" if count == 2 else max(shares, key=lambda split: shares[split] * count - dealt[split] * total)
        dealt[split] += 1
        for image in groups[name]:
            image.split = split
