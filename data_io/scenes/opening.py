"""Opens imagery of any supported kind."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from data_io import storage
from data_io.ownership import without_own_files
from data_io.scenes import hdf5, picture, viirs
from data_io.scenes.base import Scene
from data_io.scenes.side_files import side_files
from detectors.errors import InputError

RASTER_SUFFIXES = (".tif", ".tiff", ".jp2")
SUFFIXES = (*hdf5.SUFFIXES, *RASTER_SUFFIXES, *picture.SUFFIXES)


def is_imagery(uri: str) -> bool:
    return storage.suffix(uri) in SUFFIXES and not viirs.is_geolocation_only(uri)


def find_imagery(locations: Iterable[str | os.PathLike[str]]) -> list[str]:
    """The files themselves, and the imagery under the folders
    or among what the patterns match, each once.
    """
    found = []
    for uri in map(storage.locate, locations):
        if re.search(r"[*?\[]", uri) and not storage.exists(uri):
            inside = list(filter(is_imagery, storage.matching(uri)))
        elif storage.is_folder(uri):
            inside = [file.uri for file in without_own_files(storage.list_files(uri), uri) if is_imagery(file.uri)]
        else:
            inside = [uri]
        if not inside:
            raise InputError(f"{uri} holds no imagery ({', '.join(SUFFIXES)}).")
        found += inside
    # A shell pattern over a folder of granules brings their geolocation files along.
    return list(dict.fromkeys([uri for uri in found if not viirs.is_geolocation_only(uri)] or found))


@contextmanager
def open_scene(location: str | os.PathLike[str], variable: str | None = None) -> Iterator[Scene]:
    """Opens an imagery file, on disk or in object storage.

    `variable` names the dataset in an HDF5 file that holds several images.
    """
    uri = storage.locate(location)
    suffix = storage.suffix(uri)
    if suffix in hdf5.SUFFIXES:
        if viirs.is_geolocation_only(uri):
            raise InputError(f"{uri} holds only geolocation. Pass the radiance file of the same granule.")
        with hdf5.open_hdf5(uri) as file:
            radiances = [file[path] for path in viirs.RADIANCES if path in file]
            dataset = radiances[0] if radiances and variable is None else hdf5.image_dataset(uri, file, variable)
            yield viirs.ViirsScene(uri, dataset) if dataset in radiances else hdf5.Hdf5Scene(uri, dataset)
    elif suffix not in SUFFIXES:
        raise InputError(f"{uri} is not a kind of imagery that satdet reads ({', '.join(SUFFIXES)}).")
    elif (beside := side_files([uri])[0]) or suffix in RASTER_SUFFIXES or picture.is_deep_colour_png(uri):
        from data_io.scenes.raster import open_raster  # a host without rasterio can still train on the rest

        with open_raster(uri, beside) as scene:
            yield scene
    else:
        with picture.open_picture(uri) as scene:
            yield scene
