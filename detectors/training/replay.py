"""Replays a training step as one CUDA graph,
once that graph has given the same result as the step run eagerly.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from detectors.hardware import generator
from detectors.training.drawing import Step
from detectors.training.ranks import Ranks

TOLERANCE, NOISE_MARGIN = 0.05, 3
"""A replay may be off by this share of the step's change,
plus this many times what two eager runs differ by.
"""

Losses = Mapping[str, Tensor]


class Graphs(Protocol):
    """A way to record a call's tensor operations, and to repeat them on the same memory."""

    def rehearsal(self) -> AbstractContextManager[None]:
        """A context for running a call eagerly before it is captured."""

    def capture(self, call: Callable[[], Losses]) -> Callable[[], Losses]:
        """A function that repeats the call. Capturing may or may not run it."""

    def forget(self) -> None:
        """Follows the dropping of every such function."""


class CudaGraphs:
    """Graphs that never run at the same time, and so share one pool of memory."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        # cuBLAS and cuDNN set themselves up for each stream on first use, which a capture must not
        # include.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, call: Callable[[], Losses]) -> Callable[[], Losses]:
        graph, stream, mode = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()
        try:
            # Other threads go on pinning memory, which only "thread_local" allows.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                # torch then refuses to wait for the device. If CUDA refused, the capture could not
                # end cleanly.
                with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                    torch.cuda.set_sync_debug_mode("error")
                try:
                    losses = call()
                finally:
                    torch.cuda.set_sync_debug_mode(mode)
        except RuntimeError:
            # A capture that CUDA broke off leaves its stream current, and the random generator set
            # for capturing.
            torch.cuda.set_stream(stream)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                torch.zeros(1, device="cuda")
            raise

        def replay() -> Losses:
            graph.replay()
            return losses

        return replay

    def forget(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()


class _Snapshot(NamedTuple):
    tensors: list[Tensor]
    random: Tensor


class _Captured(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], Losses]

    def __call__(self, step: Step) -> Losses:
        torch._foreach_copy_(self.inputs, list(step.tensors.values()))
        return self.replay()


class Replayer:
    """Runs `learn`, which changes `state` in place and nothing else.

    The first step of each kind runs eagerly. The second runs both ways from the same state, on a
    graph that was captured from the first step's input, so a value that got frozen into the graph
    shows. Later ones only replay. After a failure on any rank, every rank goes on eagerly, and
    `failure` says why.
    """

    def __init__(self, learn: Callable[[Step], Losses], state: Sequence[Tensor], graphs: Graphs, ranks: Ranks) -> None:
        self._learn, self._state, self._graphs, self._ranks = learn, list(state), graphs, ranks
        self._generator = generator(state[0].device)
        self._examples: dict[Hashable, Step] = {}
        self._checked: set[Hashable] = set()
        self._captured: dict[Hashable, _Captured] = {}
        self.failure: str | None = None
        self.replays = 0

    def __call__(self, step: Step, mode: Hashable) -> Losses:
        """Takes a step, by replaying its graph if there is one.

        `mode` is whatever else decides which operations `learn` runs. The losses last until the
        next call.
        """
        kind = mode, step.canvas, step.batch, *(tensor.shape for tensor in step.tensors.values())
        if kind in self._checked and kind not in self._captured and not self.failure:
            before = self._snapshot()
            self._capture(kind, step)
            self._rewind(before)
        if self.failure:
            return self._learn(step)
        if kind in self._checked:
            self.replays += 1
            return self._captured[kind](step)
        self.release()  # an eager step needs as much memory again as the graphs hold
        if kind in self._examples:
            return self._check(kind, step)
        self._examples[kind] = step
        with self._graphs.rehearsal():
            return self._learn(step)

    def release(self) -> None:
        """Frees the graphs. One that is needed again is captured again."""
        if self._captured:
            self._captured.clear()
            self._graphs.forget()

    def _check(self, kind: Hashable, step: Step) -> Losses:
        """Leaves the state of the eager step, whatever the graph does."""
        before = self._snapshot()
        with self._graphs.rehearsal():
            again = self._learn(step), self._snapshot()
            self._rewind(before)
            losses, after = self._learn(step), self._snapshot()
        if self._capture(kind, self._examples.pop(kind)):
            self._rewind(before)
            replayed = self._captured[kind](step)
            same = all(map(_agree, self._state, after.tensors, again[1].tensors, before.tensors)) and all(
                _agree(replayed[name], loss, again[0][name], 0) for name, loss in losses.items()
            )
            self._settle(None if same else "its replay gave another result")
        self._rewind(after)
        self._checked.add(kind)
        return losses

    def _capture(self, kind: Hashable, example: Step) -> bool:
        static = example._replace(tensors={name: tensor.clone() for name, tensor in example.tensors.items()})
        try:
            replay = self._graphs.capture(lambda: self._learn(static))
        except RuntimeError as error:
            return self._settle(str(error).strip().partition("\n")[0] or type(error).__name__)
        self._captured[kind] = _Captured(list(static.tensors.values()), replay)
        return self._settle(None)

    def _settle(self, failure: str | None) -> bool:
        self.failure = next(filter(None, self._ranks.gather(failure)), None)
        if self.failure:
            self.release()
        return not self.failure

    def _snapshot(self) -> _Snapshot:
        return _Snapshot([tensor.clone() for tensor in self._state], self._generator.get_state())

    def _rewind(self, snapshot: _Snapshot) -> None:
        torch._foreach_copy_(self._state, snapshot.tensors)
        self._generator.set_state(snapshot.random)


def _agree(replayed: Tensor, eager: Tensor, eager_again: Tensor, before: Tensor | float) -> bool:
    """A GPU adds in no fixed order, so two eager runs of one step differ too,
    and by as much is allowed.

    A training that has diverged is no fault of the graph's, and is reported at the end of its
    epoch.
    """
    error, noise, change = ((eager - other).double().norm() for other in (replayed, eager_again, before))
    return bool(error <= TOLERANCE * change + NOISE_MARGIN * noise) or not change.isfinite()
