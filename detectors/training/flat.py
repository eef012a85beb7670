"""Many tensors in one buffer, so that one call changes them all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

ALIGNMENT = 8
"""Each tensor starts at a multiple of this many elements.
cuDNN and cuBLAS are slower on any other address.
"""


class Flat:
    """Moves the tensors into `values`, in their order.

    Each keeps its identity, its shape and its memory layout.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors, self._spans, end = dict(tensors), {}, 0
        for name, tensor in tensors.items():
            start, end = end, end + -(-tensor.numel() // ALIGNMENT) * ALIGNMENT
            self._spans[name] = slice(start, end)
        self.values = next(iter(tensors.values())).detach().new_zeros(end)
        with torch.no_grad():
            for name, view in self.views(self.values, list(tensors)).items():
                tensors[name].data = view.copy_(tensors[name])

    def span(self, names: Sequence[str]) -> slice:
        """The part of the buffer that holds these tensors, which are neighbours."""
        return slice(self._spans[names[0]].start, self._spans[names[-1]].stop) if names else slice(0, 0)

    def views(self, buffer: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        """Another buffer as these tensors. It is laid out like their span."""
        offset = self.span(names).start
        return {
            name: buffer[self._spans[name].start - offset :].as_strided(like.shape, like.stride())
            for name in names
            for like in [self.tensors[name]]
        }
