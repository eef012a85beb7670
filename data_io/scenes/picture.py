"""PNG, JPEG and other ordinary images. These formats have no windows, so they are decoded whole."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from data_io import storage
from data_io.scenes.base import RawPixels, Scene
from detectors.errors import InputError
from detectors.structures import Window

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")


class PictureScene(Scene):
    """Turned as its EXIF tag says, which is how labelling tools show it. Transparent pixels are invalid."""

    def __init__(self, uri: str, image: Image.Image) -> None:
        ImageOps.exif_transpose(image, in_place=True)
        hidden = np.asarray(image.convert("RGBA").getchannel("A")) == 0 if image.has_transparency_data else None
        if image.mode not in ("L", "RGB", "I;16", "I", "F"):
            image = image.convert("L" if image.mode in ("1", "LA") else "RGBA" if hidden is not None else "RGB")
        values = np.atleast_3d(np.asarray(image))[..., :3].transpose(2, 0, 1)
        self._pixels = np.ma.array(
            values, mask=np.ma.nomask if hidden is None else np.broadcast_to(hidden, values.shape)
        )
        super().__init__(uri, *values.shape)

    def read(self, window: Window) -> RawPixels:
        return np.ma.asarray(window.of(self._pixels))


def is_deep_colour_png(uri: str) -> bool:
    """Pillow would cut these to 8 bits. Bytes 24 and 25 of a PNG are its bit depth and colour type."""
    header = storage.read_bytes(uri, first=26) if storage.suffix(uri) == ".png" else b""
    return header.startswith(b"\x89PNG") and header[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")


@contextmanager
def open_picture(uri: str) -> Iterator[Scene]:
    with storage.open_binary(uri) as stream:
        try:
            scene = PictureScene(uri, Image.open(stream))
        except Image.DecompressionBombError as error:
            raise InputError(f"{uri} is too large to decode whole. Save it as a tiled GeoTIFF. {error}") from None
        except (OSError, SyntaxError, ValueError) as error:
            cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
            raise InputError(f"Cannot read {uri}: {cause}. Replace or remove it.") from None
    yield scene
