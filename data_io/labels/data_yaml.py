"""The `data.yaml` layout of ultralytics and Roboflow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from data_io import storage
from data_io.files import File
from data_io.labels import rows
from data_io.labels.source import Collected, LabelledImage, Source, folded, read_all
from data_io.ownership import without_own_files
from data_io.scenes import hdf5
from data_io.scenes.opening import is_imagery
from data_io.settings import DataSettings
from data_io.yaml_text import read_mapping
from detectors.errors import InputError

SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
UNLABELLED = "images with no label file, kept as background"
MAX_CLASSES = 10_000


def read_data_yaml(uri: str, settings: DataSettings) -> Source:
    fields: dict[str, Any] = {}
    for key, value in read_mapping(uri).items():
        name = SPLITS.get(key.strip().lower(), key.strip().lower())
        if value and fields.setdefault(name, value) != value:
            raise InputError(f"{uri} gives `{name}` twice, the second time as `{key}`. Keep one.")
    if "train" not in fields:
        raise InputError(f"{uri} has no `train:` line, which names the folder of training images.")
    source = Source(storage.parent(uri), _class_names(uri, fields))
    folders = _Folders(source.root, str(fields.get("path", ".")))
    columns = rows.Columns(_keypoint_values(uri, fields), settings.sixth_column == "confidence")
    for split in ("train", "val", "test"):
        entries = fields.get(split, [])
        for entry in map(str, entries if isinstance(entries, list) else [entries]):
            if images := folders.images(entry):
                _add(source, folders, images, split, columns)
            elif split == "test":  # Roboflow declares one even when it exports none
                source.notes.add("declared test splits with no images", f"{uri} ({entry})")
            else:
                raise InputError(f"{uri}: `{split}: {entry}` leads to no images. Paths are relative to that file.")
    if source.notes.counts.get(UNLABELLED) == len(source.images):
        raise InputError(f"No label matches an image of {uri}. Those for images/X/a.png go in labels/X/a.txt.")
    return source


def _class_names(uri: str, fields: dict[str, Any]) -> list[str]:
    names, count = fields.get("names"), str(fields.get("nc", ""))
    if isinstance(names, dict):
        if set(names) != {str(number) for number in range(len(names))}:
            raise InputError(f"{uri}: the keys of `names:` must be 0, 1, 2 and so on, with no gaps.")
        names = [names[str(number)] for number in range(len(names))]
    if names is None and count.isdecimal() and int(count) <= MAX_CLASSES:
        names = [str(number) for number in range(int(count))]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"{uri} needs a list of classes, such as `names: [vehicle, ship]`.")
    if count and count != str(len(names)):
        raise InputError(f"{uri} says `nc: {count}` but lists {len(names)} name(s). Correct one of them.")
    if len(set(names)) < len(names):
        raise InputError(f"{uri} lists a class name twice. Give each class its own.")
    return names


def _keypoint_values(uri: str, fields: dict[str, Any]) -> int:
    try:
        points, values = map(int, fields.get("kpt_shape", (0, 0)))
    except (TypeError, ValueError):
        raise InputError(f"{uri}: `kpt_shape` must be two numbers, such as [17, 3].") from None
    return points * values


def _add(source: Source, folders: _Folders, images: list[File], split: str, columns: rows.Columns) -> None:
    if split == "test":  # a result must not come from the images that chose its epoch
        validation = {image.file for image in source.images if image.split == "val"}
        for image in validation.intersection(images):
            source.dropped.add("test images that are the validation split's", storage.parent(image.uri))
        if not (images := [image for image in images if image not in validation]):
            return
    labels = {image: label for image in images if (label := folders.label_of(image))}
    if not labels and split == "test":
        source.dropped.add("test images in a folder with no labels", images[0].uri, len(images))
        return
    texts = dict(zip(labels, read_all(storage.read_text, list(labels.values())), strict=True))
    for image in images:
        if rows.text_format(texts.get(image, "")) == "dota":  # Roboflow's export of oriented boxes
            objects = rows.read_dota(labels[image], texts[image], source.dropped, source.classes)
        elif image in labels:
            objects = rows.read_yolo(labels[image], texts[image], source.classes, source.dropped, columns)
        else:
            objects = Collected(source.dropped).objects()
            source.notes.add(UNLABELLED, image.uri)
        source.images.append(LabelledImage(image, objects, split))


class _Folders:
    """Follows the file's paths, which may be another machine's,
    in another letter case, or one `../` too high.
    """

    def __init__(self, root: str, path: str) -> None:
        self._root, self._path = root, path.replace("\\", "/")
        self._children = cache(lambda folder: {folded(storage.name(uri)): uri for uri in storage.children(folder)})
        self._labels = cache(self._list_labels)

    def images(self, entry: str) -> list[File]:
        """The images in a folder, or named in a text file."""
        uri = self._resolve(self._root, entry)
        if uri is None:
            return []
        if storage.is_folder(uri):
            return _without_stand_ins(
                file for file in without_own_files(storage.list_files(uri), uri) if is_imagery(file.uri)
            )
        listed = []
        for line in filter(None, map(str.strip, storage.read_text(uri).splitlines())):
            if (image := self._resolve(storage.parent(uri), line)) is None:
                raise InputError(f"{uri} lists {line}, which does not exist.")
            listed.append(storage.describe(image))
        return listed

    def label_of(self, image: File) -> str | None:
        return self._labels(storage.parent(image.uri)).get(folded(storage.stem(image.uri)))

    def _list_labels(self, folder: str) -> dict[str, str]:
        """A folder's label files by stem.

        They lie beside the images, or in its twin named `labels` or `labelTxt`.
        """
        parts, folders = folder.split("/"), [folder]
        if places := [place for place, part in enumerate(parts) if part.lower() == "images"]:
            above, below = "/".join(parts[: places[-1]]) or "/", parts[places[-1] + 1 :]
            folders += filter(None, (self._descend(above, [name, *below]) for name in ("labelTxt", "labels")))
        uris = (uri for folder in folders for uri in self._children(folder).values() if storage.suffix(uri) == ".txt")
        return {folded(storage.stem(uri)): uri for uri in uris}

    def _resolve(self, base: str, entry: str) -> str | None:
        return next(filter(None, self._readings(base, entry.replace("\\", "/"))), None)

    def _readings(self, base: str, entry: str) -> Iterator[str | None]:
        for top in (self._path, "."):
            literal = _follow(_follow(base, top), entry)
            yield literal if literal and storage.exists(literal) else None
        parts = [part for part in f"{self._path}/{entry}".split("/") if part not in ("", ".", "..")]
        # Of a foreign path, two parts must be left: `images` alone would take in every split.
        own = [part for part in entry.split("/") if part not in ("", ".", "..")]
        for skipped in range(len(parts) - max(min(len(own), 2), 1) + 1):
            yield self._descend(base, parts[skipped:])

    def _descend(self, folder: str, parts: list[str]) -> str | None:
        for part in parts:
            if (child := self._children(folder).get(folded(part))) is None:
                return None
            folder = child
        return folder


def _follow(base: str | None, path: str) -> str | None:
    """None where `..` or a leading slash would leave a bucket, and so name somebody else's."""
    if not storage.is_local(path):
        return path
    if base is None:
        return None
    target = storage.join(base, path)
    return target if storage.is_local(base) or target.split("/")[2] == base.split("/")[2] else None


def _without_stand_ins(files: Iterable[File]) -> list[File]:
    """A picture beside an HDF5 file of the same stem was made for labelling it."""
    images = list(files)
    deep = {file.uri.rpartition(".")[0] for file in images if storage.suffix(file.uri) in hdf5.SUFFIXES}
    return [
        file for file in images if storage.suffix(file.uri) in hdf5.SUFFIXES or file.uri.rpartition(".")[0] not in deep
    ]
