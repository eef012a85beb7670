"""What a folder's name says: whether it holds images or labels,
which split it is, and what else.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from data_io.labels.source import folded

IMAGE_WORDS = r"(jpe?g|png|all)?images?|imgs?|imagery|pictures?|photos?"
LABEL_WORDS = (
    r"labels?|labeltxt|labelxmls?|annotations?|anns?|annots?|masks?|segmentation(class|object)?(png|aug|visualization)?"
    r"|gt|groundtruth|previews?|overlays?|xmls?|txts?|jsons?"
)
OTHER_WORDS = (
    r"data|dataset|set|split|default|instances|coco|voc|yolo|dota|png|jpe?g|tiff?|h5|hdf5?|nc|granules|patches"
)
_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?(?:set)?(?:(?:19|20)\d\d)?")


class Name(NamedTuple):
    """The meaning of one folder's or file's name.

    `rest` is the name without its split and without the words that only say what kind of file it
    holds.
    """

    split: str | None
    rest: str
    holds_images: bool
    holds_labels: bool


@lru_cache(maxsize=2**16)
def parse_name(name: str) -> Name:
    words = re.findall(r"[^\W_]+", re.sub(r"ground.truth", "groundtruth", folded(name)))
    splits = {match[1] for word in words if (match := _SPLIT.fullmatch(word))}
    split = splits.pop() if len(splits) == 1 else None
    rest = [
        word
        for word in words
        if not (split and _SPLIT.fullmatch(word))
        and not re.fullmatch(f"{IMAGE_WORDS}|{LABEL_WORDS}|{OTHER_WORDS}", word)
    ]
    kinds = (any(re.fullmatch(pattern, word) for word in words) for pattern in (IMAGE_WORDS, LABEL_WORDS))
    return Name(split, " ".join(rest), *kinds)


def subject(folder: str) -> tuple[str, ...]:
    """What a path is about.

    `siteA/images/train` and `siteA/train_labels` are both ("sitea", "train").
    """
    names = map(parse_name, folder.split("/"))
    return tuple(part for name in names for part in (name.rest, name.split) if part)


def role(folder: str) -> int:
    """1 for a folder of images, -1 for one of labels or masks,
    and 0 where no part of the path says.
    """
    for name in map(parse_name, reversed(folder.split("/"))):
        if name.holds_labels or name.holds_images:
            return -1 if name.holds_labels else 1
    return 0
