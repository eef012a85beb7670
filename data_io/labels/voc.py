"""Pascal VOC XML, as LabelImg writes it."""

from __future__ import annotations

from xml.etree import ElementTree

from data_io import storage
from data_io.labels.source import Dropped, Objects
from detectors.errors import InputError


def parse_xml(uri: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(storage.read_whole(uri).strip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{uri} is not valid XML: {error}. Save it again from the labelling tool.") from None


def read_voc(uri: str, annotation: ElementTree.Element, dropped: Dropped) -> Objects:
    names, boxes = [], []
    for item in annotation.findall("object"):
        name = item.findtext("name", "").strip()
        box = _numbers(item, "bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
        if name and box:
            names.append(name)
            boxes.append(box)
        else:
            dropped.add("objects with no name or box", uri)
    if annotation.find("object") is not None and not names:
        raise InputError(f"{uri}: no <object> has a <name> and a <bndbox> with four numbers.")
    width, height = _numbers(annotation, "size/width", "size/height") or (0, 0)
    return Objects.of(names, boxes, (width, height) if width > 0 and height > 0 else None)


def _numbers(element: ElementTree.Element, *paths: str) -> list[float] | None:
    try:
        return [float(element.findtext(path, "")) for path in paths]
    except ValueError:
        return None
