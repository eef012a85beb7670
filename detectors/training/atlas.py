"""The training chips on the device, when they fit there."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from detectors.hardware import upload
from detectors.samples import Views
from detectors.structures import Array

GPU_MEMORY_SHARE = 0.25
"""Of the memory that is free. The rest is the network's."""
CPU_BYTES = 2**30


class Atlas:
    """Every chip's (bands, height, width) pixels, end to end.

    `sizes` are their widths and heights.
    """

    def __init__(self, chips: Iterable[tuple[int, Array]], sizes: Array, like: Array, device: torch.device) -> None:
        self._widths, self._planes, self._bands = sizes[:, 0], sizes.prod(axis=1), np.arange(len(like))
        # A window is at most two chips wide, and its rows may overhang the first chip or the last.
        margin, lengths = 2 * int(sizes.max()), self._planes * len(like)
        self._starts = margin + lengths.cumsum() - lengths
        self.pixels = torch.from_numpy(like).new_zeros(int(lengths.sum()) + 2 * margin, device=device)
        for chip, pixels in chips:
            self.pixels[self._starts[chip] : self._starts[chip] + lengths[chip]] = upload(pixels.flatten(), device)

    @staticmethod
    def fits(size: int, device: torch.device) -> bool:
        """Whether this many bytes should stay on the device."""
        if device.type != "cuda":
            return size <= CPU_BYTES
        free, _ = torch.cuda.mem_get_info(device)
        return size <= GPU_MEMORY_SHARE * free

    def locate(self, views: Views) -> dict[str, Array]:
        """The columns that drawing needs to find the views' pixels."""
        widths = self._widths[views.chips]
        first = self._starts[views.chips] - views.corners[..., 1] * widths - views.corners[..., 0]
        addresses = first[..., None] + self._planes[views.chips, None] * self._bands
        return {"addresses": addresses, "widths": widths, "shown": views.shown}
