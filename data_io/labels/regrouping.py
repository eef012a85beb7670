"""From the names in the label files to the classes that a model learns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress

from data_io.labels.source import Objects, Source
from detectors.errors import InputError


def regroup(source: Source, groups: Mapping[str, Sequence[str]] | None) -> None:
    """Renames every object in place and settles `source.classes`.

    With `groups`, what none of them names is dropped.

    Where no class list is declared, names that differ only in letter case are one class.
    """
    used = Counter(name for image in source.images for name in compress(image.objects.names, ~image.objects.ignored))
    if groups is not None:
        renamed = {member.casefold(): name for name, members in groups.items() for member in members}
        if used and not any(name.casefold() in renamed for name in used):
            raise InputError(f"data.classes names none of the labels' classes: {', '.join(sorted(used)[:20])}.")
        source.classes = list(groups)
    elif source.classes:
        return
    else:
        renamed = {name.casefold(): name for name, _ in reversed(used.most_common())}
        source.classes = sorted(renamed.values())
    for image in source.images:
        objects = image.objects
        names = [renamed.get(name.casefold(), "") for name in objects.names]
        kept = [row for row, name in enumerate(names) if name or groups is None or not objects.names[row]]
        source.dropped.add("boxes of classes outside data.classes", image.file.uri, len(names) - len(kept))
        image.objects = Objects([names[row] for row in kept], objects.boxes[kept], objects.ignored[kept], objects.frame)
