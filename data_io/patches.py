"""Exports granules as stretched 1000 x 1000 PNG patches, for labelling."""

from __future__ import annotations

import json
from collections.abc import Iterable

from data_io import pictures, storage
from data_io.labels.finder import PATCH_LIST, patch_stem, read_patch_list
from data_io.labels.source import Tally
from data_io.scenes.opening import open_scene
from data_io.stretch import Stretch
from data_io.tiling import granule_patches
from detectors.errors import InputError

STRETCH = Stretch(kind="viirs")


def export_patches(granules: Iterable[str], out: str) -> tuple[int, Tally]:
    """Returns the number of patches.

    Their names, and a list beside them, lead labels back to the granules.
    """
    listing = storage.join(out, PATCH_LIST)
    known = read_patch_list(listing) if storage.exists(listing) else {}
    count, dropped = 0, Tally()
    for uri in granules:
        with open_scene(uri) as scene:
            if not scene.night_band:
                raise InputError(f"{uri} is not a VIIRS Day/Night Band file. Other imagery is labelled as it is.")
            windows = granule_patches(scene.extent)
            places = [storage.join(out, f"{patch_stem(uri, window.left, window.top)}.png") for window in windows]
            if storage.stem(uri) not in known and (taken := storage.existing(places)):
                raise InputError(f"{next(iter(taken))} exists, and {listing} doesn't list it. Choose another --out.")
            known[storage.stem(uri)] = uri
            storage.write_bytes(listing, json.dumps({"granules": sorted(known.values())}, indent=1).encode())
            for window, place in zip(windows, places, strict=True):
                pixels = scene.read(window)
                if not pixels.count():
                    dropped.add("patches with no valid pixel", uri)
                    continue
                image = pictures.as_image(STRETCH.apply(pixels), STRETCH)
                storage.write_bytes(place, pictures.png(image))
                count += 1
    if not count:
        raise InputError(
            f"Every pixel of {', '.join(dropped.examples.values())} is fill, so there is nothing to label."
        )
    return count, dropped
