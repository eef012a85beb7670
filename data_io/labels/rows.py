"""Label files with one object a line: YOLO's and DOTA's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

from data_io.labels.source import FRACTIONS, Collected, Objects, Tally, hull
from detectors.errors import InputError

MAX_FRACTION = 2.0
"""A YOLO coordinate beyond this is in pixels by mistake, not just over the edge."""
DIFFICULTIES = ("0", "1", "2")


class Row(NamedTuple):
    """One line of a label file. `extra` is YOLO's sixth column, or DOTA's difficulty."""

    name: str
    box: list[float]
    extra: float = 0


class Columns(NamedTuple):
    """What follows a YOLO box: this many numbers of keypoints, or a confidence."""

    keypoint_values: int = 0
    confidence: bool = False


def yolo_row(fields: Sequence[str], keypoint_values: int = 0) -> Row:
    """Parses `class x y width height`, with any keypoints or sixth column,
    or `class` and a polygon.
    """
    label, *values = map(float, fields)
    # Where nothing declares keypoints, the flag after each of them tells: it is 0, 1 or 2.
    flagged = len(values) >= 7 and len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}
    flagged = flagged and (len(values) % 2 == 1 or 2 in values[6::3])  # a polygon's corner may be at 0 or 1
    if keypoint_values and len(values) not in (4, 4 + keypoint_values):
        raise ValueError
    is_box = bool(keypoint_values) or flagged or len(values) in (4, 5)
    if not label.is_integer() or max(map(abs, values[: 4 if is_box else None]), default=0) > MAX_FRACTION:
        raise ValueError
    if not is_box:
        return Row(str(int(label)), hull(values))
    x, y, width, height = values[:4]
    box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return Row(str(int(label)), box, values[4] if len(values) == 5 else 0)


def dota_row(fields: Sequence[str]) -> Row:
    """Four corners, a class name that may hold spaces, and perhaps a difficulty."""
    words = fields[8:]
    has_difficulty = len(words) > 1 and words[-1] in DIFFICULTIES
    # Numbers alone are a YOLO polygon, unless they are one class and a difficulty.
    if all(re.fullmatch(r"[-+.\de]+", word) for word in words) and not (
        has_difficulty and len(words) == 2 and words[0].isdecimal()
    ):
        raise ValueError
    name = " ".join(words[:-1] if has_difficulty else words)
    return Row(name, hull([float(value) for value in fields[:8]]), int(words[-1]) if has_difficulty else 0)


def text_format(text: str) -> Literal["dota", "yolo"] | None:
    for _, fields in _numbered_rows(text)[:5]:
        with suppress(ValueError):
            dota_row(fields)
            return "dota"
        with suppress(ValueError):
            yolo_row(fields)
            return "yolo"
    return None


def _numbered_rows(text: str) -> list[tuple[int, list[str]]]:
    """The fields of each line that is not blank, a comment or a DOTA header."""
    lines = ((number, line.split()) for number, line in enumerate(text.splitlines(), 1))
    return [row for row in lines if row[1] and not row[1][0].lower().startswith(("#", "imagesource:", "gsd:"))]


def read_yolo(uri: str, text: str, classes: Sequence[str] | None, dropped: Tally, columns: Columns) -> Objects:
    """Reads a YOLO label file.

    Without `classes`, a class is named by its number.
    """
    found, parse = Collected(dropped), partial(yolo_row, keypoint_values=columns.keypoint_values)
    keypoints = f" and {columns.keypoint_values} numbers of keypoints" if columns.keypoint_values else ""
    for where, row in _rows(uri, text, parse, f"`class x y width height`{keypoints}, in fractions of the image", found):
        if row.extra and not columns.confidence:
            raise InputError(
                f"{where} has a sixth column, {row.extra:g}, which could be a confidence or an angle. "
                "For a confidence, pass data.sixth_column=confidence. Give a turned box as its four corners."
            )
        if int(row.name) < 0 or (classes is not None and int(row.name) >= len(classes)):
            found.add("", row.box, f"{uri} (class {row.name})", "boxes of an unknown class")
        elif name := row.name if classes is None else classes[int(row.name)]:
            found.add(name, row.box, where)
        else:
            raise InputError(
                f"{where} has class {row.name}, but line {int(row.name) + 1} of the class list is blank. "
                "Name that class, or remove the blank line."
            )
    return found.objects(FRACTIONS)


def read_dota(uri: str, text: str, dropped: Tally, classes: Sequence[str] | None = None) -> Objects:
    """Reads a DOTA label file.

    With `classes`, a name must be one of them. Roboflow writes their spaces as hyphens.
    """
    found, known = Collected(dropped), {name.replace(" ", "-"): name for name in classes or ()}
    for where, row in _rows(uri, text, dota_row, "`x1 y1 x2 y2 x3 y3 x4 y4 class difficulty`", found):
        if name := known.get(row.name.replace(" ", "-"), "") if classes else row.name:
            found.add(name, row.box, where, "difficult objects" if row.extra else None)
        else:
            found.add(name, row.box, f"{uri} (class {row.name})", "boxes of an unknown class")
    return found.objects()


def _rows(
    uri: str, text: str, parse: Callable[[Sequence[str]], Row], expected: str, found: Collected
) -> Iterator[tuple[str, Row]]:
    """Each readable row, with its place. A line of words alone, such as a header, is no label."""
    lines, readable = _numbered_rows(text), False
    for number, fields in lines:
        try:
            row = parse(fields)
        except ValueError:
            if any(re.match(r"[-+.,]*\d", field) for field in fields):
                found.lose("unreadable rows", f"{uri}, line {number}")
            continue
        readable = True
        yield f"{uri}, line {number}", row
    if lines and not readable:
        number, fields = lines[0]
        raise InputError(f"{uri}, line {number}: expected {expected}, but found {' '.join(fields)[:80]!r}.")
