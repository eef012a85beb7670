"""PNG, JPEG and other ordinary images. These formats have no windows, so they are decoded whole."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from PIL import Image, UnidentifiedImageError

from data_io import storage
from data_io.scenes.base import RawPixels, Scene
from data_io.scenes.orientation import picture_orientation, upright
from detectors.errors import InputError
from detectors.structures import Window

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
COLOURS = ("red", "green", "blue")
DEEP_MODES = ("I;16", "I", "F")


class PictureScene(Scene):
    """Decoded when it is first read. Transparent pixels are invalid."""

    def __init__(self, uri: str, image: Image.Image) -> None:
        self._image = image
        super().__init__(uri, 1 if image.mode in ("1", "L", "LA", *DEEP_MODES) else 3, image.height, image.width)
        if self.bands == 3:
            self.names = COLOURS

    @property
    def eight_bit(self) -> bool:
        return self._image.mode not in DEEP_MODES

    def read(self, window: Window) -> RawPixels:
        return np.ma.asarray(window.of(self._pixels))

    @cached_property
    def _pixels(self) -> RawPixels:
        with _decoding(self.uri):
            image = self._image
            hidden = np.asarray(image.convert("RGBA").getchannel("A")) == 0 if image.has_transparency_data else None
            if image.mode not in ("L", "RGB", *DEEP_MODES):
                image = image.convert("L" if self.bands == 1 else "RGBA" if hidden is not None else "RGB")
            values = np.atleast_3d(np.asarray(image))[..., :3].transpose(2, 0, 1)
        return np.ma.array(values, mask=np.ma.nomask if hidden is None else np.broadcast_to(hidden, values.shape))


def is_deep_colour_png(uri: str) -> bool:
    """Pillow would cut these to 8 bits.

    Bytes 24 and 25 of a PNG are its bit depth and colour type.
    """
    header = storage.read_bytes(uri, first=26) if storage.suffix(uri) == ".png" else b""
    return header.startswith(b"\x89PNG") and header[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")


@contextmanager
def open_picture(uri: str) -> Iterator[Scene]:
    with storage.open_binary(uri) as stream:
        with _decoding(uri):
            image = Image.open(stream)
            orientation = picture_orientation(image)
        yield upright(PictureScene(uri, image), orientation)


@contextmanager
def _decoding(uri: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputError(f"{uri} is too large to decode whole. Save it as a tiled GeoTIFF. {error}") from None
    except (OSError, SyntaxError, ValueError) as error:
        cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read {uri}: {cause}. Replace or remove it.") from None
