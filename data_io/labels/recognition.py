"""Works out how a source is laid out, and reads its labels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from data_io import storage
from data_io.labels import rows, voc
from data_io.labels.data_yaml import read_data_yaml
from data_io.labels.finder import PATCH_LIST, ImageFinder, folded
from data_io.labels.source import Source, read_all
from data_io.scenes.opening import is_imagery
from data_io.settings import LabelFormat
from data_io.storage import File
from detectors.errors import InputError

YAML, JSON = (".yaml", ".yml"), (".json", ".geojson")
CLASS_LISTS = ("classes.txt", "obj.names", "classes.names")
_EXPECTED = "a data.yaml, a COCO or xView JSON file, or a folder with VOC, YOLO or DOTA labels"


def read_source(uri: str, wanted: LabelFormat | None, skipped: Sequence[str] = ()) -> tuple[Source, LabelFormat]:
    """`skipped` are folders of satdet's own output, in case they lie inside the source."""
    folder = storage.is_folder(uri)
    description = _data_yaml_in(uri) if folder else uri if storage.suffix(uri) in YAML else None
    if description and wanted in (None, "yolo"):
        return read_data_yaml(description), "yolo"
    if not folder and storage.suffix(uri) not in JSON:
        raise InputError(f"{uri} is not a source of {wanted or 'any'} labels. Pass {_EXPECTED}.")

    root = uri if folder else storage.parent(uri)
    if not folder and storage.name(root).lower() in ("annotations", "labels", "train_labels"):
        root = storage.parent(root)
    outputs = tuple(f"{output}/" for output in skipped if not f"{root}/".startswith(f"{output}/"))
    files = [file for file in storage.list_files(root) if not file.uri.startswith(outputs)]
    found = _label_files(files, wanted) if folder else _label_files([storage.describe(uri)], wanted)
    if not found:
        raise InputError(f"{uri} has no {wanted + ' ' if wanted else ''}labels that satdet knows. Pass {_EXPECTED}.")
    if len(found) > 1:
        kinds = "; ".join(f"data.labels={kind} for {storage.name(uris[0])}" for kind, uris in found.items())
        raise InputError(f"{uri} has labels in several formats. Choose: {kinds}.")
    [(kind, labels)] = found.items()
    source = Source(root)
    finder = ImageFinder(source, files)
    _READERS[kind](labels, files, source, finder)
    finder.count_unlabelled()
    if not source.images:
        raise InputError(f"No label matches an image under {root}. The first label file is {labels[0]}.")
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
    """Label files by format. A text or XML file that shares no stem with an image may be anything else."""
    stems = {folded(storage.stem(file.uri)) for file in files if is_imagery(file.uri)}
    by_suffix: defaultdict[str, list[str]] = defaultdict(list)
    for file in files:
        if storage.name(file.uri).lower() not in (*CLASS_LISTS, PATCH_LIST) and not file.uri.endswith(".aux.xml"):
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
    for uri in uris:
        head = storage.read_bytes(uri, first=4096).decode("utf-8-sig", "replace")
        for _, fields in rows.numbered_rows(head)[:5]:
            for kind, parse in _ROW_PARSERS.items():
                try:
                    parse(fields)
                except ValueError:
                    continue
                return kind
    return None


def _read_voc(labels: Sequence[str], files: Sequence[File], source: Source, finder: ImageFinder) -> None:
    for uri, annotation in zip(labels, read_all(voc.parse_xml, labels), strict=True):
        if annotation.tag == "annotation":
            # People rename both files and leave <filename> as it was, so the label's own name comes first.
            names = [storage.name(uri), annotation.findtext("filename", "").strip()]
            finder.add(uri, names, voc.read_voc(uri, annotation, source.dropped))


def _read_yolo(labels: Sequence[str], files: Sequence[File], source: Source, finder: ImageFinder) -> None:
    """Each label file uses the nearest class list. Names with no box, such as LabelImg's stock ones, are left out."""
    lists = {
        storage.parent(file.uri): [line.strip() for line in storage.read_text(file.uri).splitlines() if line.strip()]
        for file in files
        if storage.name(file.uri).lower() in CLASS_LISTS
    }
    for uri, text in _texts_with_images(labels, source, finder):
        above = [folder for folder in lists if uri.startswith(f"{folder}/")]
        if not above and len(set(map(tuple, lists.values()))) > 1:
            raise InputError(f"{uri} could use any of several class lists. Put the right classes.txt beside it.")
        classes = lists[max(above or lists, key=len)] if lists else None
        finder.add(uri, [storage.name(uri)], rows.read_yolo(uri, text, classes, source.dropped))
    used = {name for image in source.images for name in image.objects.names}
    listed = dict.fromkeys(name for names in lists.values() for name in names)
    source.classes = [name for name in listed if name in used] if lists else sorted(used, key=int)


def _read_dota(labels: Sequence[str], files: Sequence[File], source: Source, finder: ImageFinder) -> None:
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


def _read_json(labels: Sequence[str], files: Sequence[File], source: Source, finder: ImageFinder) -> None:
    from data_io.labels.json_labels import json_format, read_coco, read_xview

    for uri in labels:
        (read_coco if json_format(uri) == "coco" else read_xview)(uri, source, finder)


_ROW_PARSERS: dict[LabelFormat, rows.RowParser] = {"dota": rows.dota_row, "yolo": rows.yolo_row}
_READERS = {"voc": _read_voc, "yolo": _read_yolo, "dota": _read_dota, "coco": _read_json, "xview": _read_json}
