"""Reads windows from a file that is stored in whole rows,
decoding each row once however wide it is.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from data_io.scenes.base import RawPixels
from detectors.structures import Array, Window

PIECE_PIXELS = 2**20


class RowSpool:
    """Keeps the latest band of whole rows in a temporary file,
    for the other windows of that row of tiles.
    """

    def __init__(self, read: Callable[[Window], RawPixels], width: int, closing: ExitStack) -> None:
        self._read, self._width = read, width
        self._files = [closing.enter_context(tempfile.TemporaryFile()) for _ in ("values", "mask")]  # noqa: SIM115
        self._rows, self._bands = range(0), 0
        self._dtype: np.dtype[np.generic] = np.dtype(np.uint8)

    def read(self, window: Window) -> RawPixels:
        if window.top not in self._rows or window.bottom - 1 not in self._rows:
            self._fill(window.top, window.bottom)
        return np.ma.array(self._part(0, self._dtype, window), mask=self._part(1, np.dtype(bool), window))

    def _fill(self, top: int, bottom: int) -> None:
        self._rows, step = range(0), max(PIECE_PIXELS // self._width, 1)
        values, mask = self._files
        values.seek(0)  # overwriting reuses its pages, which is faster than starting it empty
        mask.truncate(mask.seek(0))
        for start in range(top, bottom, step):
            piece = self._read(Window(0, start, self._width, min(start + step, bottom)))
            values.write(np.ascontiguousarray(piece.data.swapaxes(0, 1)).data)
            if np.ma.is_masked(piece):
                mask.write(np.ascontiguousarray(np.ma.getmaskarray(piece).swapaxes(0, 1)).data)
            else:  # a hole in a file reads as zeros, and costs no writing
                mask.truncate(mask.seek(piece.size, os.SEEK_CUR))
        values.flush()
        mask.flush()
        self._rows, self._bands, self._dtype = range(top, bottom), len(piece), piece.dtype

    def _part(self, file: int, dtype: np.dtype[np.generic], window: Window) -> Array:
        rows = np.memmap(self._files[file], dtype, "r", shape=(len(self._rows), self._bands, self._width))
        top = window.top - self._rows.start
        return np.array(rows[top : top + window.height, :, window.left : window.right].swapaxes(0, 1), order="C")
