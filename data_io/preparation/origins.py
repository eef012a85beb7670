"""Which scenes belong together, because an object or a wave in one may be in the other."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import pairwise

from data_io import storage
from data_io.footprints import by_footprint, overlaps
from data_io.geo import Ring
from data_io.scenes.viirs import observed

ORBIT, PASS_GAP = timedelta(minutes=101.44), timedelta(minutes=20)
SHARED_GROUND = 0.01
LEAST_OFFSET = 32

_ROBOFLOW_COPY = re.compile(r"(.+?)(?:_(?:png|jpe?g|tiff?|bmp))?\.rf\..*", re.I)
_TILES = (
    re.compile(r"(.+)__[\d.]+__\d+___\d+"),  # DOTA's devkit and MMRotate
    re.compile(r"(.+?)[_-](?:x\d+[_-]?y|y\d+[_-]?x|row_?\d+[_-]?col_?|col_?\d+[_-]?row_?)\d+", re.I),
)
_OFFSETS = re.compile(r"(.+?)((?:[_-]\d{1,5}){4}|(?:[_-]\d{1,5}){2})")  # SAHI's four corners, or a left and a top


def origins(uris: Sequence[str]) -> list[str | None]:
    """What each scene was made from, by its name:
    an orbit, a larger scene or Roboflow's original.
    """
    copied = [_ROBOFLOW_COPY.fullmatch(storage.name(uri)) for uri in uris]
    stems = [match[1] if match else storage.stem(uri) for match, uri in zip(copied, uris, strict=True)]
    sliced = _sliced_scenes(stems)

    def origin(uri: str, stem: str, is_copy: object) -> str | None:
        if when := observed(uri):
            return f"{when[0]} orbit {(when[1] - datetime(2000, 1, 1)) // ORBIT}"
        tile = next(filter(None, (pattern.fullmatch(stem) for pattern in _TILES)), None)
        return tile[1] if tile else sliced.get(stem) or (stem if is_copy else None)

    return list(map(origin, uris, stems, copied))


def _sliced_scenes(stems: Sequence[str]) -> dict[str, str]:
    """Numbers at the end of names are offsets in pixels, and not dates or counts,
    if they start at 0 and then leap.
    """
    families = defaultdict[str, dict[str, list[int]]](dict)
    for stem in stems:
        if match := _OFFSETS.fullmatch(stem):
            families[match[1]][stem] = list(map(int, re.findall(r"\d+", match[2])))
    sliced: dict[str, str] = {}
    for scene, offsets in families.items():
        values = {value for own in offsets.values() for value in own}
        if 0 in values and min(values - {0}, default=LEAST_OFFSET) >= LEAST_OFFSET:
            sliced |= dict.fromkeys(offsets, scene)
    return sliced


def links(uris: Sequence[str], footprints: Sequence[Ring | None]) -> Iterator[tuple[int, int]]:
    """Pairs of scenes of one origin, one pass or overlapping ground.

    There are enough to connect each group.
    """
    named = defaultdict(list)
    for number, origin in enumerate(origins(uris)):
        named[origin or uris[number]].append(number)
    grounds = by_footprint(footprints)
    for members in (*named.values(), *grounds.values()):
        yield from pairwise(members)
    firsts = [members[0] for members in grounds.values()]
    yield from ((firsts[one], firsts[other]) for one, other, _ in overlaps(list(grounds), SHARED_GROUND))
    granules = sorted((*when, number) for number, uri in enumerate(uris) if (when := observed(uri)))
    for (satellite, start, one), (next_satellite, next_start, other) in pairwise(granules):
        if satellite == next_satellite and next_start - start <= PASS_GAP:
            yield one, other


def groups(uris: Sequence[str], footprints: Sequence[Ring | None]) -> list[list[int]]:
    """The scenes that links connect."""
    group = [[number] for number in range(len(uris))]
    for one, other in links(uris, footprints):
        smaller, larger = sorted((group[one], group[other]), key=len)
        if smaller is not larger:
            larger += smaller
            for number in smaller:
                group[number] = larger
    return [sorted(members) for number, members in enumerate(group) if members[0] == number]
