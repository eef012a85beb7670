"""Brings each step's input to the device, while the device works on earlier ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Protocol

import torch
from torch import Tensor
from torch.profiler import record_function

from detectors.hardware import staged, staging
from detectors.heads.base import Head
from detectors.samples import Samples, Views
from detectors.structures import Array, HeldOutBatch, Window
from detectors.threads import ahead
from detectors.training.atlas import Atlas
from detectors.training.drawing import Step
from detectors.training.ranks import Ranks
from detectors.training.tables import own_views, step_tables

WAITING = "waiting for data"
STEPS_IN_FLIGHT = 4
"""The host stays within this many steps of a GPU,
which bounds the memory that their inputs take.
"""


class Source(Protocol):
    """A data set. Every rank plans the same training samples,
    and has its own share of the held-out batches.
    """

    threads: int
    chip_sizes: Array
    """The width and height of each training chip."""

    @property
    def classes(self) -> Sequence[str]: ...

    def steps(self, epoch: int) -> int: ...

    def follows_crops(self, epoch: int) -> bool: ...

    def training(self, epoch: int, streamed: bool, first_step: int) -> Iterable[Samples]: ...

    def blank_pixel(self) -> Array: ...

    def chip(self, number: int) -> Array: ...

    def chips(self) -> Iterable[tuple[int, Array]]: ...

    def held_out(self, split: str) -> Iterable[HeldOutBatch]: ...


class Feed:
    """Chips stay on the device if they fit.

    Otherwise each step's windows stream to it, with the same pixels.
    """

    def __init__(self, source: Source, head: Head, tiny_boxes: bool, ranks: Ranks, device: torch.device) -> None:
        self._source, self._head, self._tiny_boxes, self._ranks, self._device = source, head, tiny_boxes, ranks, device
        self._pixel = source.blank_pixel()

    @cached_property
    def atlas(self) -> Atlas | None:
        sizes = self._source.chip_sizes
        if not Atlas.fits(int(sizes.prod(axis=1).sum()) * self._pixel.nbytes, self._device):
            return None
        return Atlas(self._source.chips(), sizes, self._pixel, self._device)

    def steps(self, epoch: int, first: int = 0) -> Generator[Step]:
        """The epoch's steps, from the one numbered `first`."""
        steps = _traced(ahead(self._makers(epoch, first), 0 if self.atlas else self._source.threads))
        return self._paced(steps) if self._device.type == "cuda" else steps

    def _makers(self, epoch: int, first: int) -> Iterator[Callable[[], Step]]:
        planned = iter(self._source.training(epoch, not self.atlas, first))
        # Steps are padded in the groups in which they were planned, so the groups must not shift.
        for group in planned if first else ():
            if first < len(group.views.gain):
                planned = chain([group], planned)
                break
            first -= len(group.views.gain)
        for samples, tables in ahead((partial(self._tables, each) for each in planned), min(self._source.threads, 1)):
            columns = [table.to(self._device, non_blocking=True).unbind() for table in tables.values()]
            views = own_views(samples, self._ranks)
            for number, row in islice(enumerate(zip(*columns, strict=True)), first, None):
                yield partial(self._step, samples, views, number, dict(zip(tables, row, strict=True)))
            first = 0

    def _tables(self, samples: Samples) -> tuple[Samples, dict[str, Tensor]]:
        tables = step_tables(samples, self._head, self._tiny_boxes, self._ranks)
        if self.atlas:
            tables |= self.atlas.locate(own_views(samples, self._ranks))
        return samples, {name: staged(table, self._device) for name, table in tables.items()}

    def _step(self, samples: Samples, views: Views, number: int, tensors: dict[str, Tensor]) -> Step:
        canvas, batch = samples.canvas, samples.views.gain.shape[1]
        if self.atlas:
            return Step(canvas, batch, tensors, self.atlas.pixels)
        chips, corners, shown = (column[number].tolist() for column in (views.chips, views.corners, views.shown))
        windows = staging((len(chips), len(self._pixel), canvas.window, canvas.window), self._pixel.dtype, self._device)
        for window, *parts in zip(windows.numpy(), chips, corners, shown, strict=True):
            window.fill(0)
            for chip, (x, y), (left, top, right, bottom) in zip(*parts, strict=True):
                if left < right and top < bottom:
                    part = Window(left - x, top - y, right - x, bottom - y).of(self._source.chip(chip))
                    Window(left, top, right, bottom).of(window)[:] = part
        return Step(canvas, batch, tensors | {"windows": windows})

    def _paced(self, steps: Iterator[Step]) -> Generator[Step]:
        """Copies streamed windows on a stream of their own,
        and keeps the host from running far ahead.
        """
        computing, copying = torch.cuda.current_stream(), torch.cuda.Stream()
        in_flight: deque[torch.cuda.Event] = deque()
        for step in steps:
            if step.atlas is None:
                with torch.cuda.stream(copying):
                    windows = step.tensors["windows"].to(self._device, non_blocking=True)
                computing.wait_stream(copying)
                windows.record_stream(computing)
                step = step._replace(tensors={**step.tensors, "windows": windows})
            yield step
            in_flight.append(computing.record_event())
            if len(in_flight) > STEPS_IN_FLIGHT:
                in_flight.popleft().synchronize()


def _traced(steps: Iterator[Step]) -> Generator[Step]:
    """Marks the wait for each step in a profile."""
    while True:
        with record_function(WAITING):
            step = next(steps, None)
        if step is None:
            return
        yield step
