"""Pascal VOC XML, and the variants of CVAT, roLabelImg and FAIR1M."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from xml.etree import ElementTree

from data_io import storage
from data_io.labels.source import Collected, Objects, Tally, hull, is_set, rotated_hull
from detectors.errors import InputError


def parse_xml(uri: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(storage.read_whole(uri).strip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{uri} is not valid XML: {error}. Save it again from the labelling tool.") from None


def read_voc(uri: str, annotation: ElementTree.Element, dropped: Tally) -> Objects:
    found, items = Collected(dropped), [*annotation.findall("object"), *annotation.findall("objects/object")]
    boxes = list(map(_box, items))
    if items and not any(boxes):
        raise InputError(f"{uri}: no <object> has a <bndbox> with four numbers, a <robndbox>, or a polygon.")
    for item, box in zip(items, boxes, strict=True):
        name = (item.findtext("name") or item.findtext("possibleresult/name") or "").strip()
        if box is None:
            found.lose("objects with no box", uri)
        elif not name:
            found.add(name, box, uri, "boxes of an unknown class")
        else:
            found.add(name, box, uri, "difficult objects" if is_set(item.findtext("difficult")) else None)
    width, height = _numbers(annotation, "size", "width height") or (0, 0)
    return found.objects((width, height) if width > 0 and height > 0 else None)


def image_name(annotation: ElementTree.Element) -> str:
    return (annotation.findtext("filename") or annotation.findtext("source/filename") or "").strip()


def _box(item: ElementTree.Element) -> list[float] | None:
    """An object's upright box: from a bndbox and CVAT's rotation,
    roLabelImg's robndbox, or a polygon.
    """
    with suppress(ValueError):
        if box := _numbers(item, "bndbox", "xmin ymin xmax ymax"):
            return rotated_hull(
                box, math.radians(float(item.findtext("attributes/attribute[name='rotation']/value") or 0))
            )
        if turned := _numbers(item, "robndbox", "cx cy w h angle"):
            x, y, width, height, angle = turned
            return rotated_hull((x - width / 2, y - height / 2, x + width / 2, y + height / 2), angle)
        points = [value for point in item.findall("points/point") for value in (point.text or "").split(",")]
        corners = (each for path in ("polygon//*", "robndbox/*", "bndbox/*") for each in item.findall(path))
        return hull(
            list(map(float, points or [each.text or "" for each in corners if re.fullmatch(r"[xy]\d*", each.tag)]))
        )
    return None


def _numbers(element: ElementTree.Element, parent: str, names: str) -> list[float] | None:
    try:
        return [float(element.findtext(f"{parent}/{name}", "")) for name in names.split()]
    except ValueError:
        return None
