"""Works out how a source is laid out, and reads its labels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from data_io import storage
from data_io.files import File
from data_io.labels import rows, voc
from data_io.labels.data_yaml import read_data_yaml
from data_io.labels.finder import PATCH_LIST, ImageFinder
from data_io.labels.given_splits import apply_given_splits, is_split_list
from data_io.labels.source import Source, folded, read_all
from data_io.ownership import without_own_files
from data_io.scenes.opening import is_imagery
from data_io.settings import DataSettings, LabelFormat
from detectors.errors import InputError

YAML, JSON = (".yaml", ".yml"), (".json", ".geojson")
CLASS_LISTS = ("classes.txt", "obj.names", "classes.names")
_EXPECTED = "a data.yaml, a COCO or xView JSON file, or a folder with VOC, YOLO or DOTA labels"
MOST_LOST_IMAGES, MOST_LOST_SHARE = 3, 0.1


def read_source(uri: str, settings: DataSettings) -> tuple[Source, LabelFormat]:
    """Refuses a source where so many images have an unreadable label
    that too little background would be left.
    """
    source, kind = _read(uri, settings)
    lost = [image for image in source.images if len(image.objects.labelled()) < len(image.objects.boxes)]
    if len(lost) > max(MOST_LOST_IMAGES, MOST_LOST_SHARE * len(source.images)):
        reasons = "; ".join(f"{reason}, first {where}" for reason, where in source.dropped.examples.items())
        raise InputError(f"{len(lost):,} images of {uri} have a label that cannot be read. Correct them: {reasons}.")
    return source, kind


def _read(uri: str, settings: DataSettings) -> tuple[Source, LabelFormat]:
    folder, wanted = storage.is_folder(uri), settings.labels
    description = _data_yaml_in(uri) if folder else uri if storage.suffix(uri) in YAML else None
    if description and wanted in (None, "yolo"):
        return read_data_yaml(description, settings), "yolo"
    if not folder and storage.suffix(uri) not in JSON:
        raise InputError(f"{uri} is not a source of {wanted or 'any'} labels. Pass {_EXPECTED}.")

    root = uri if folder else storage.parent(uri)
    if not folder and storage.name(root).lower() in ("annotations", "labels", "train_labels"):
        root = storage.parent(root)
    files = without_own_files(storage.list_files(root), root)
    found = _label_files(files, wanted) if folder else _label_files([storage.describe(uri)], wanted)
    if not found:
        raise InputError(f"{uri} has no {wanted + ' ' if wanted else ''}labels that satdet knows. Pass {_EXPECTED}.")
    if len(found) > 1:
        kinds = "; ".join(f"data.labels={kind} for {storage.name(uris[0])}" for kind, uris in found.items())
        raise InputError(f"{uri} has labels in several formats. Choose: {kinds}.")
    [(kind, labels)] = found.items()
    source = Source(root)
    finder = ImageFinder(source, files)
    if kind == "yolo":
        _read_yolo(labels, files, source, finder, rows.Columns(0, settings.sixth_column == "confidence"))
    else:
        _READERS[kind](labels, source, finder)
    finder.match()
    if not source.images:
        first = source.dropped.examples.get("labels whose image is missing", labels[0])
        raise InputError(f"No label matches an image under {root}. The first whose image is missing is {first}.")
    apply_given_splits(source, files)
    return source, kind


def _data_yaml_in(folder: str) -> str | None:
    candidates = [uri for uri in storage.children(folder) if storage.suffix(uri) in YAML]
    candidates = [uri for uri in candidates if not storage.name(uri).startswith(".")]
    described = [uri for uri in candidates if storage.stem(uri).lower() == "data"] or [
        uri for uri in candidates if "train:" in storage.read_text(uri) and "names:" in storage.read_text(uri)
    ]
    if len(described) > 1:
        raise InputError(f"{folder} has several descriptions. Pass one of them: {', '.join(described)}.")
    return next(iter(described), None)


def _label_files(files: Sequence[File], wanted: LabelFormat | None) -> dict[LabelFormat, list[str]]:
    """Label files by format.

    A text or XML file that shares no stem with an image may be anything else.
    """
    stems = {folded(storage.stem(file.uri)) for file in files if is_imagery(file.uri)}
    by_suffix: defaultdict[str, list[str]] = defaultdict(list)
    for file in files:
        is_list = is_split_list(file.uri) and folded(storage.stem(file.uri)) not in stems
        if (
            not is_list
            and storage.name(file.uri).lower() not in (*CLASS_LISTS, PATCH_LIST)
            and not file.uri.endswith(".aux.xml")
        ):
            by_suffix[storage.suffix(file.uri)].append(file.uri)

    def matched_first(suffix: str) -> list[str]:
        return sorted(by_suffix[suffix], key=lambda uri: folded(storage.stem(uri)) not in stems)

    found: defaultdict[LabelFormat, list[str]] = defaultdict(list)
    if wanted in (None, "voc") and any(voc.parse_xml(uri).tag == "annotation" for uri in matched_first(".xml")[:20]):
        found["voc"] = by_suffix[".xml"]
    if wanted in (None, "yolo", "dota"):
        kind = _text_format(matched_first(".txt"))
        if kind is None and any(folded(storage.stem(uri)) in stems for uri in by_suffix[".txt"]):
            kind = wanted or (None if found else "yolo")  # so that the reader says what is wrong with them
        if kind and wanted in (None, kind):
            found[kind] = by_suffix[".txt"]
    if wanted in (None, "coco", "xview"):
        for uri in (uri for suffix in JSON for uri in by_suffix[suffix]):
            from data_io.labels.json_labels import json_format  # ijson is not needed for the other layouts

            if (kind := json_format(uri)) and wanted in (None, kind):
                found[kind].append(uri)
    return found


def _text_format(uris: Sequence[str]) -> LabelFormat | None:
    heads = (storage.read_bytes(uri, first=4096).decode("utf-8-sig", "replace") for uri in uris)
    return next(filter(None, map(rows.text_format, heads)), None)


def _read_voc(labels: Sequence[str], source: Source, finder: ImageFinder) -> None:
    for uri, annotation in zip(labels, read_all(voc.parse_xml, labels), strict=True):
        if annotation.tag == "annotation":
            # People rename both files and leave <filename> as it was, so the label's own name comes
            # first.
            named = storage.name(voc.image_name(annotation).replace("\\", "/"))
            names = [storage.stem(uri) + (storage.suffix(named) or ".xml"), named]
            finder.add(uri, names, voc.read_voc(uri, annotation, source.dropped))


def _read_yolo(
    labels: Sequence[str], files: Sequence[File], source: Source, finder: ImageFinder, columns: rows.Columns
) -> None:
    """Each label file uses the nearest class list.

    Names with no box, such as LabelImg's stock ones, are left out.
    """
    lists = {
        storage.parent(file.uri): _class_list(storage.read_text(file.uri))
        for file in files
        if storage.name(file.uri).lower() in CLASS_LISTS
    }
    distinct, used = set(map(tuple, lists.values())), set[str]()
    for uri, text in _texts_with_images(labels, source, finder):
        above = (uri.rsplit("/", levels)[0] for levels in range(1, uri.count("/") + 1))
        nearest = next((lists[folder] for folder in above if folder in lists), None)
        if nearest is None and len(distinct) > 1:
            raise InputError(f"{uri} could use any of several class lists. Put the right classes.txt beside it.")
        objects = rows.read_yolo(uri, text, nearest or next(iter(distinct), None), source.dropped, columns)
        finder.add(uri, [storage.name(uri)], objects)
        used |= set(objects.names) - {""}
    listed = dict.fromkeys(name for names in lists.values() for name in names)
    source.classes = [name for name in listed if name in used] if lists else sorted(used, key=int)


def _class_list(text: str) -> list[str]:
    """A blank line keeps its number, unless one follows every name,
    which is how some editors double line ends.
    """
    lines = [line.strip() for line in text.strip().splitlines()]
    if len(lines) > 3 and not any(lines[1::2]):
        return lines[::2]
    return [line.strip() for line in text.rstrip().splitlines()]


def _read_dota(labels: Sequence[str], source: Source, finder: ImageFinder) -> None:
    for uri, text in _texts_with_images(labels, source, finder):
        finder.add(uri, [storage.name(uri)], rows.read_dota(uri, text, source.dropped))


def _texts_with_images(uris: Sequence[str], source: Source, finder: ImageFinder) -> list[tuple[str, str]]:
    matched = []
    for uri in uris:
        if finder.knows(uri):
            matched.append(uri)
        else:
            source.dropped.add("text files that match no image", uri)
    return list(zip(matched, read_all(storage.read_text, matched), strict=True))


def _read_json(labels: Sequence[str], source: Source, finder: ImageFinder) -> None:
    from data_io.labels.json_labels import json_format, read_coco, read_xview

    for uri in labels:
        (read_coco if json_format(uri) == "coco" else read_xview)(uri, source, finder)


_READERS = {"voc": _read_voc, "dota": _read_dota, "coco": _read_json, "xview": _read_json}
