"""The splits that a source gives by its lists of images, its folders or its label files' names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from data_io import storage
from data_io.files import File
from data_io.labels.folders import parse_name
from data_io.labels.source import LabelledImage, Source, folded


def is_split_list(uri: str) -> bool:
    """Whether a file lists images,
    as `train.txt` and the files under Pascal VOC's `ImageSets` do.
    """
    name = parse_name(storage.stem(uri))
    return storage.suffix(uri) == ".txt" and (bool(name.split and not name.rest) or "/imagesets/" in folded(uri))


def apply_given_splits(source: Source, files: Sequence[File]) -> None:
    paths = [_telling_names(source, image) for image in source.images]
    siblings = defaultdict(set)
    for name in map(parse_name, {name for own in paths for name in own}):
        siblings[name.rest].add(name.split)
    for image, own in zip(source.images, paths, strict=True):
        # `ships_train` is a split beside `ships_val`, and `train_station` by itself is a place.
        names = (name for name in map(parse_name, own) if not name.rest or len(siblings[name.rest] - {None}) > 1)
        image.split = next((name.split for name in names if name.split), None)
    _apply_lists(source, files)


def _telling_names(source: Source, image: LabelledImage) -> list[str]:
    """A JSON file's own name, then the label's folders and the image's, each from the innermost."""
    is_json = storage.suffix(image.label) in (".json", ".geojson")
    uris = [image.label] if image.patch else [image.label, image.file.uri]
    folders = [name for uri in uris for name in reversed(source.relative(uri).split("/")[:-1])]
    return [storage.stem(image.label)] * is_json + folders


def _apply_lists(source: Source, files: Sequence[File]) -> None:
    """An image that two lists hold goes to the more held-out split."""
    labels, by_stem = {image.label for image in source.images}, defaultdict(list)
    for image in source.images:
        by_stem[folded(storage.stem(image.file.uri))].append(image)
    named = [(parse_name(storage.stem(file.uri)), file.uri) for file in files if is_split_list(file.uri)]
    lists = [(name.split, uri) for name, uri in named if name.split and not name.rest and uri not in labels]
    # VOC's other folders split the same images another way, for other tasks.
    tasks = {storage.parent(storage.parent(uri)) for _, uri in lists if "/imagesets/main/" in folded(uri)}
    for split, uri in sorted(lists, key=lambda each: ("train", "val", "test").index(each[0])):
        if storage.parent(storage.parent(uri)) in tasks and "/imagesets/main/" not in folded(uri):
            continue
        for line in filter(None, map(str.strip, folded(storage.read_text(uri)).replace("\\", "/").splitlines())):
            entries = (entry for text in (line, line.split()[0]) for entry in (storage.name(text), storage.stem(text)))
            images = next((by_stem[entry] for entry in entries if entry in by_stem), [])
            for image in _nearest(images, f"{folded(storage.parent(uri))}/{storage.parent(line)}"):
                image.split = split


def _nearest(images: Sequence[LabelledImage], folder: str) -> list[LabelledImage]:
    """Picks, from images with one name, those whose paths have the most in common with `folder`."""
    shared = [len(set(folded(image.file.uri).split("/")) & set(folder.split("/"))) for image in images]
    most = max(shared, default=0)
    return [image for image, count in zip(images, shared, strict=True) if count == most]
